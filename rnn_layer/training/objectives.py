"""What a model is asked for. An objective owns its head, targets, metrics and decoding."""

import logging
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor
from torchmetrics import SumMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassConfusionMatrix

from rnn_layer import ElmanNetwork, SoftmaxHead
from rnn_layer.training.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

IGNORED = -100  # a step or a sequence that has no target
NO_LABEL = (None, IGNORED, str(IGNORED))  # the ways in which a source may say so
MOST_CONFUSED_CLASSES = 20


def distinct(labels: np.ndarray) -> list[Any]:
    return sorted(set(labels.tolist()).difference(NO_LABEL))


def listed(labels: list[Any]) -> str:
    shown = ", ".join(map(reprlib.repr, labels[:10]))
    return shown if len(labels) <= 10 else f"{shown} and {len(labels) - 10:,} more"


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    targets: int
    confusion: Tensor | None  # counts by true and predicted label


def _figures(loss: Tensor, accuracy: Tensor) -> dict[str, float]:
    return {"loss": loss.item(), "perplexity": loss.exp().item(), "accuracy": accuracy.item()}


class LabelScores:
    """The figures of one evaluation, over the targets of all processes.

    The id after the last class is a label that training lacks. It is always wrong, and it stays
    out of the loss, which it would make infinite.
    """

    def __init__(self, classes: int, device: torch.device, distributed: bool) -> None:
        self.classes = classes
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.loss, self.known, self.targets = (
            SumMetric("disable", sync_on_compute=distributed).set_dtype(dtype) for _ in range(3)
        )
        options: dict[str, Any] = {"ignore_index": IGNORED, "validate_args": False}
        options["sync_on_compute"] = distributed
        self.accuracy = MulticlassAccuracy(classes + 1, average="micro", **options)
        few = classes <= MOST_CONFUSED_CLASSES
        self.confusion = MulticlassConfusionMatrix(classes + 1, **options) if few else None
        for metric in self.loss, self.known, self.targets, self.accuracy, self.confusion:
            if metric is not None:
                metric.to(device)

    def update(self, logits: Tensor, targets: Tensor) -> None:
        logits, targets = logits.flatten(0, -2), targets.flatten()
        known, predicted = targets.masked_fill(targets == self.classes, IGNORED), logits.argmax(1)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        self.loss.update(F.cross_entropy(wide, known, reduction="sum"))
        self.known.update((known != IGNORED).sum())
        self.targets.update((targets != IGNORED).sum())
        self.accuracy.update(predicted, targets)
        if self.confusion is not None:
            self.confusion.update(predicted, targets)

    def compute(self) -> Evaluation:
        confusion = None if self.confusion is None else self.confusion.compute()[:-1, :-1].cpu()
        figures = _figures(self.loss.compute() / self.known.compute(), self.accuracy.compute())
        return Evaluation(figures, int(self.targets.compute()), confusion)


@dataclass(frozen=True)
class Labels:
    """Choose one of the vocabulary's labels, by a softmax."""

    vocabulary: Vocabulary
    target: Literal["next token", "each step", "sequence"]

    @property
    def per_step(self) -> bool:
        return self.target != "sequence"

    @property
    def predicts_input(self) -> bool:
        return self.target == "next token"

    def __len__(self) -> int:
        return len(self.vocabulary)

    def head(self, features: int) -> SoftmaxHead:
        """Called with features and targets, it gives the summed loss."""
        return SoftmaxHead(features, len(self), reduction="sum")

    def fused_network(self, input_size: int, hidden_size: int, **options: Any) -> ElmanNetwork:
        """One layer and the head in one."""
        return ElmanNetwork(input_size, hidden_size, len(self), reduction="sum", **options)

    def encode(self, labels: np.ndarray, name: str) -> np.ndarray:
        """The targets for the labels of the file called `name`."""
        found = distinct(labels)
        if unseen := [label for label in found if label not in self.vocabulary.ids]:
            if unseen == found:
                raise ValueError(
                    f"{name} has only the labels {listed(unseen)}, but the training data has "
                    f"{listed(self.vocabulary.tokens)}"
                )
            rank_zero_only(_log.warning)(
                "%s has labels that the training data lacks, which count as wrong: %s",
                name,
                listed(unseen),
            )
        ids = self.vocabulary.ids | dict.fromkeys(NO_LABEL, IGNORED)
        return np.fromiter((ids.get(label, len(self)) for label in labels.tolist()), np.int64)

    def count(self, targets: Tensor) -> int:
        return int((targets != IGNORED).sum())

    def scores(self, device: torch.device, distributed: bool) -> LabelScores:
        return LabelScores(len(self), device, distributed)

    def baseline(
        self, train: Iterable[Tensor], val: Iterable[Tensor]
    ) -> tuple[str, dict[str, float]]:
        """The name and the figures of a model that knows only how common each target is."""

        def tally(batches: Iterable[Tensor]) -> Tensor:
            counts = torch.zeros(len(self) + 1, dtype=torch.float64)
            for targets in batches:
                counts += targets[targets != IGNORED].bincount(minlength=len(counts))
            return counts

        seen, wanted = tally(train)[:-1] + 1, tally(val)  # one more of each, so that none is 0
        loss = -(wanted[:-1] @ (seen / seen.sum()).log()) / wanted[:-1].sum()
        name = "unigram frequencies" if self.predicts_input else "the commonest label"
        return name, _figures(loss, wanted[seen.argmax()] / wanted.sum())

    def choose(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def decode(self, chosen: Tensor, lengths: Tensor | None) -> list[list[Any]]:
        """A row of labels for each sequence."""
        rows = chosen.T.tolist() if self.per_step else chosen[:, None].tolist()
        stops = [None] * len(rows) if lengths is None else lengths.tolist()
        return [self.vocabulary.decode(row[:stop]) for row, stop in zip(rows, stops, strict=True)]

    def metadata(self) -> dict[str, Any]:
        return {"labels": self.vocabulary.tokens, "target": self.target}

    def __str__(self) -> str:
        if self.predicts_input:
            return "the next token"
        place = "each step" if self.per_step else "each sequence"
        return f"one of {len(self):,} labels for {place}: {listed(self.vocabulary.tokens)}"


@dataclass(frozen=True)
class RunningText(Labels):
    """The next token of one endless sequence, which is what `generate` can write."""

    def decode(self, chosen: Tensor, lengths: Tensor | None) -> list[list[Any]]:
        """A row for each token."""
        return [[token] for token in self.vocabulary.decode(chosen.flatten().tolist())]
