"""The figures of one evaluation, over the targets of all processes."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassConfusionMatrix

IGNORED = -100  # the label of a step or a sequence that has no target; of numbers, NaN says so
MOST_SHOWN = 20  # classes in a confusion matrix, or numeric targets with figures of their own


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    targets: int
    confusion: Tensor | None = None  # counts by true and predicted label


class Totals(Metric):
    """Sums that keep their shape: one for each class, or for each numeric target.

    The stock F1 makes a table of classes by classes at each batch, and the stock errors cannot
    leave out a missing target.
    """

    sum_value: Tensor

    def __init__(self, shape: tuple[int, ...], device: torch.device, distributed: bool) -> None:
        super().__init__(sync_on_compute=distributed)
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.add_state("sum_value", torch.zeros(shape, dtype=dtype), "sum")
        self.to(device)

    def update(self, *values: Tensor) -> None:
        self.sum_value += torch.stack([value.to(self.sum_value.dtype) for value in values])

    def compute(self) -> Tensor:
        return self.sum_value


def label_figures(loss: Tensor, counts: Tensor, with_f1: bool) -> dict[str, float]:
    """`counts` (3, V) says how often each class was right, was the target, and was predicted."""
    right, wanted, predicted = counts
    figures = {"loss": loss, "perplexity": loss.exp(), "accuracy": right.sum() / wanted.sum()}
    if with_f1:  # a class that is neither a target nor predicted gives 0 / 0
        figures["macro_f1"] = (2 * right / (wanted + predicted)).nanmean()
    return {name: value.item() for name, value in figures.items()}


class LabelScores:
    """The id after the last class is a label that training lacks.

    It is always wrong, and it stays out of the loss, which it would make infinite.
    """

    def __init__(
        self, classes: int, device: torch.device, distributed: bool, with_f1: bool = True
    ) -> None:
        self.classes, self.with_f1 = classes, with_f1
        self.loss = Totals((1,), device, distributed)
        self.counts = Totals((3, classes + 1), device, distributed)
        self.confusion = None
        if classes <= MOST_SHOWN:
            options: dict[str, Any] = {"validate_args": False, "sync_on_compute": distributed}
            self.confusion = MulticlassConfusionMatrix(classes + 1, ignore_index=IGNORED, **options)
            self.confusion.to(device)

    def update(self, logits: Tensor, targets: Tensor) -> None:
        logits, targets = logits.flatten(0, -2), targets.flatten()
        known, predicted = targets.masked_fill(targets == self.classes, IGNORED), logits.argmax(1)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        self.loss.update(F.cross_entropy(wide, known, reduction="sum"))
        real = targets != IGNORED
        kinds = targets[targets == predicted], targets[real], predicted[real]
        self.counts.update(*(ids.bincount(minlength=self.classes + 1) for ids in kinds))
        if self.confusion is not None:
            self.confusion.update(predicted, targets)

    def compute(self) -> Evaluation:
        confusion = None if self.confusion is None else self.confusion.compute()[:-1, :-1].cpu()
        counts = self.counts.compute()
        figures = label_figures(self.loss.compute() / counts[1, :-1].sum(), counts, self.with_f1)
        return Evaluation(figures, int(counts[1].sum()), confusion)


class NumberScores:
    """From scaled outputs and targets. The loss stays scaled, and the errors get their units."""

    def __init__(
        self, names: list[str], units: list[float], device: torch.device, distributed: bool
    ) -> None:
        self.names, self.units = names, torch.tensor(units, dtype=torch.float64)
        self.totals = Totals((3, len(names)), device, distributed)

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        real = ~targets.flatten(0, -2).isnan()
        errors = (outputs.to(self.totals.sum_value.dtype) - targets).flatten(0, -2).where(real, 0)
        self.totals.update(real.sum(0), errors.abs().sum(0), errors.square().sum(0))

    def compute(self) -> Evaluation:
        counts, absolute, squared = self.totals.compute().cpu().double()
        loss = squared.sum() / counts.sum()
        absolute, squared = absolute * self.units, squared * self.units**2
        figures = {"loss": loss}
        parts: dict[str, Any] = {"": slice(None)}
        if 1 < len(self.names) <= MOST_SHOWN:  # whose units may differ
            parts |= {f"/{name}": i for i, name in enumerate(self.names) if counts[i]}
        for suffix, part in parts.items():
            figures[f"mae{suffix}"] = absolute[part].sum() / counts[part].sum()
            figures[f"rmse{suffix}"] = (squared[part].sum() / counts[part].sum()).sqrt()
        return Evaluation({name: x.item() for name, x in figures.items()}, int(counts.sum()))
