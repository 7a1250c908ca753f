"""What a model is asked for. An objective owns its head, targets, metrics and decoding.

Outputs and targets are time-major. A forecast's have a step for each row ahead.
"""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor, nn

from rnn_layer import SoftmaxHead
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.scores import IGNORED, LabelScores, NumberScores, label_figures
from rnn_layer.training.vocabulary import Vocabulary
from rnn_layer.training.wording import listed

if TYPE_CHECKING:
    from rnn_layer.training.task import Batch

_log = logging.getLogger(__name__)

NO_LABEL = (None, IGNORED, str(IGNORED))  # the ways in which a source may say so

Target = Literal["next token", "each step", "sequence", "forecast"]
TargetType = Literal["labels", "numbers"]
Baseline = tuple[str, dict[str, float]]  # the name and the figures of a model that learns nothing


def distinct(labels: np.ndarray) -> list[Any]:
    found = set(labels.tolist()).difference(NO_LABEL)
    return sorted(found, key=lambda label: (isinstance(label, str), label))


def blanked(targets: Tensor, where: Tensor) -> Tensor:
    """With no target `where`, which has the axes of steps and rows."""
    if targets.is_floating_point():
        return targets.masked_fill(where[..., None], math.nan)
    return targets.masked_fill(where, IGNORED)


class _Objective:
    """What follows from the place of the targets."""

    target: Target
    horizon: int  # the rows that a forecast looks ahead; otherwise 0

    @property
    def per_step(self) -> bool:
        return self.target in ("next token", "each step")

    @property
    def predicts_input(self) -> bool:
        return self.target == "next token"

    @property
    def place(self) -> str:
        if self.horizon:
            return "the next row" if self.horizon == 1 else f"each of the next {self.horizon} rows"
        return "each step" if self.per_step else "each sequence"

    def rows(self, values: Tensor, lengths: Tensor | None) -> list[list[Any]]:
        """For each sequence, a list of what `values` has for each of its targets."""
        rows = (values[None] if self.target == "sequence" else values).transpose(0, 1).tolist()
        if lengths is None or not self.per_step:
            return rows
        return [row[:stop] for row, stop in zip(rows, lengths.tolist(), strict=True)]

    def metadata(self) -> dict[str, Any]:
        return {"target": self.target} | ({"horizon": self.horizon} if self.horizon else {})


@dataclass(frozen=True)
class Labels(_Objective):
    """Choose one of the vocabulary's labels, by a softmax."""

    vocabulary: Vocabulary
    target: Target
    horizon: int = 0
    relative: ClassVar = False

    def __len__(self) -> int:
        return len(self.vocabulary)

    @property
    def outputs(self) -> list[Any]:
        """A key for each output, by which a fine-tuned model finds those that it keeps."""
        return [("label", label) for label in self.vocabulary.tokens]

    def extended(self, new: "Objective") -> "Objective":
        """The objective of a model that was trained for this one, and goes on to a `new` one."""
        if not isinstance(new, Labels):
            return new
        return replace(new, vocabulary=self.vocabulary.extended(new.vocabulary))

    @property
    def head_has_loss(self) -> bool:
        """Whether the head, called with features and targets, gives the summed loss."""
        return not self.horizon

    def head(self, features: int, outputs: int) -> nn.Module:
        return SoftmaxHead(features, outputs, reduction="sum")

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")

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
        return self._ids(labels)

    def _ids(self, labels: np.ndarray) -> np.ndarray:
        ids, unseen = self.vocabulary.ids | dict.fromkeys(NO_LABEL, IGNORED), len(self)
        return np.fromiter((ids.get(label, unseen) for label in labels.tolist()), np.int64)

    def as_features(self, labels: np.ndarray) -> np.ndarray:
        """What a forecast reads of its target's past: a one-hot row, or zeros."""
        return self._ids(labels)[:, None] == np.arange(len(self))

    @property
    def scaler(self) -> Scaler:
        """Of `as_features`."""
        return Scaler([0.0] * len(self), [1.0] * len(self))

    def count(self, targets: Tensor) -> int:
        return int((targets != IGNORED).sum())

    def scores(self, device: torch.device, distributed: bool) -> LabelScores:
        return LabelScores(len(self), device, distributed, not self.predicts_input)

    def baseline(self, train: Iterable["Batch"] | None, val: Iterable["Batch"]) -> Baseline | None:
        """Knows only how common each target is in training."""
        if train is None:
            return None

        def tally(batches: Iterable["Batch"]) -> Tensor:
            counts = torch.zeros(len(self) + 1, dtype=torch.float64)
            for _, targets, *_ in batches:
                counts += targets[targets != IGNORED].bincount(minlength=len(counts))
            return counts

        seen, wanted = tally(train)[:-1] + 1, tally(val)  # one more of each, so that none is 0
        loss = -(wanted[:-1] @ (seen / seen.sum()).log()) / wanted[:-1].sum()
        guess = F.one_hot(seen.argmax(), len(wanted))
        counts = torch.stack([guess * wanted, wanted, guess * wanted.sum()])
        name = "unigram frequencies" if self.predicts_input else "the commonest label"
        return name, label_figures(loss, counts, not self.predicts_input)

    def unscaled(self, logits: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return logits

    def choose(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def decode(self, chosen: Tensor, lengths: Tensor | None) -> list[list[Any]]:
        """A row of labels for each sequence."""
        return [self.vocabulary.decode(row) for row in self.rows(chosen, lengths)]

    def probabilities(self, logits: Tensor, of_all: bool) -> Tensor:
        """That of the chosen label, and then perhaps each label's."""
        each = logits.float().softmax(-1)
        best = each.amax(-1, keepdim=True)
        return torch.cat([best, each], -1) if of_all else best

    def headings(self, of_all: bool) -> list[str]:
        """Of an answer and its `probabilities`."""
        each = [f"probability_{label}" for label in self.vocabulary.tokens if of_all]
        return ["prediction", "probability", *each]

    def metadata(self) -> dict[str, Any]:
        return {"labels": self.vocabulary.tokens} | super().metadata()

    def __str__(self) -> str:
        if self.predicts_input:
            return "the next token"
        return f"one of {len(self):,} labels for {self.place}: {listed(self.vocabulary.tokens)}"


@dataclass(frozen=True)
class RunningText(Labels):
    """The next token of one endless sequence, which is what `generate` can write."""

    def rows(self, values: Tensor, lengths: Tensor | None) -> list[list[Any]]:
        """A row for each token."""
        return values.flatten(0, 1)[:, None].tolist()


@dataclass(frozen=True)
class Numbers(_Objective):
    """Give one or several numbers, by a linear head and the squared error of scaled targets."""

    names: list[str]
    scaler: Scaler
    target: Target
    horizon: int = 0
    relative: bool = False  # a forecast scales each window of its past by that window alone
    head_has_loss: ClassVar = False

    @classmethod
    def learn(cls, values: np.ndarray, names: list[str], target: Target) -> Self:
        return cls(names, Scaler.learn_despite_gaps(values, names), target)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def outputs(self) -> list[Any]:
        if self.relative:  # which has no units, and so suits any series
            return [("relative", place) for place in range(len(self))]
        return list(enumerate(zip(self.scaler.mean, self.scaler.std, strict=True)))

    def has_names(self, names: list[str]) -> bool:
        return list(map(str.casefold, names)) == list(map(str.casefold, self.names))

    def extended(self, new: "Objective") -> "Objective":
        if isinstance(new, Numbers) and self.has_names(new.names) and not new.relative:
            return replace(new, scaler=self.scaler)  # in whose units the head has learnt
        return new

    def head(self, features: int, outputs: int) -> nn.Module:
        return nn.Linear(features, outputs)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).where(~targets.isnan(), 0).square().sum()

    def encode(self, values: np.ndarray, name: str) -> np.ndarray:
        if values.shape[1:] != (len(self),):
            raise ValueError(f"{name} must have {len(self)} numeric targets, as in training")
        return ((values - self.scaler.mean) / self.scaler.std).astype(np.float32)

    def as_features(self, values: np.ndarray) -> np.ndarray:
        return values

    def count(self, targets: Tensor) -> int:
        return int((~targets.isnan()).sum())

    def scores(self, device: torch.device, distributed: bool) -> NumberScores:
        return NumberScores(self.names, self.scaler.std, device, distributed)

    def baseline(self, train: Iterable["Batch"] | None, val: Iterable["Batch"]) -> Baseline:
        """Repeats the last value in a forecast, and otherwise gives the mean of training."""
        scores = self.scores(torch.device("cpu"), False)
        for x, targets, *_ in val:
            guess = self.scaler.scale(x[-1:, :, -len(self) :]) if self.horizon else torch.zeros(1)
            scores.update(guess, targets)
        return "the last value" if self.horizon else "the mean", scores.compute().figures

    def unscaled(self, outputs: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.scaler.unscale(outputs, dtype)

    choose = unscaled

    def decode(self, chosen: Tensor, lengths: Tensor | None) -> list[list[Any]]:
        """For each sequence, a row of numbers, or of lists of them if there are several."""
        return self.rows(chosen.squeeze(-1), lengths)

    def probabilities(self, outputs: Tensor, of_all: bool) -> Tensor:
        return outputs[..., :0]

    def headings(self, of_all: bool) -> list[str]:
        if of_all:
            raise ValueError("this model predicts numbers, which have no probabilities")
        return [f"prediction_{name}" for name in self.names] if len(self) > 1 else ["prediction"]

    def metadata(self) -> dict[str, Any]:
        return {"names": self.names} | super().metadata()

    def __str__(self) -> str:
        amount = "a number" if len(self) == 1 else f"{len(self):,} numbers"
        return f"{amount} for {self.place}: {listed(self.names)}"


Objective = Labels | Numbers
