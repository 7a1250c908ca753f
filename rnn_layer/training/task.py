"""What passes between a data source and the model."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rnn_layer.training.objectives import Labels, Numbers, Objective, RunningText
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.vocabulary import (
    RowVocabulary,
    SpelledWordParts,
    TextVocabulary,
    Vocabulary,
    WordParts,
)

Encoder = Vocabulary | Scaler


class Batch(NamedTuple):
    """Time-major. Labels are (T, B) or (B,), and IGNORED where there is none. Numeric targets are
    scaled, have a last axis of their own, and are NaN where there is none.

    x holds ids or raw features. Those of a file are a NumPy array, which Lightning does not round
    to the run's precision before the model has scaled it.
    """

    x: Tensor | np.ndarray
    targets: Tensor
    lengths: Tensor | None = None
    continues: bool = False  # each row goes on from the same row of the batch before


class Amount(NamedTuple):
    """Of the training data, roughly. Generated data has no end."""

    targets: float = math.inf
    batches: float = math.inf  # in an epoch


@dataclasses.dataclass(frozen=True)
class Columns:
    """What a model reads of a table."""

    targets: list[str]
    features: list[str]  # a forecast reads its targets' past after these
    text: str | None
    sequence: str | None
    time: str | None
    window: int | None  # of a series

    @property
    def names(self) -> list[str]:
        return [*self.targets, *self.features, *filter(None, (self.text, self.sequence, self.time))]

    @property
    def is_series(self) -> bool:
        return not (self.text or self.sequence)


@dataclasses.dataclass(frozen=True)
class Task:
    """All that a model must know of its data, learnt from the training split alone."""

    source: str  # the name of the data source that reads more such data
    inputs: Encoder
    objective: Objective
    columns: Columns | None = None

    @property
    def input_size(self) -> int:
        return len(self.inputs)

    @property
    def labels(self) -> list[Any]:
        return self.objective.vocabulary.tokens if isinstance(self.objective, Labels) else []

    @property
    def feature_count(self) -> int:
        """Of the inputs, without the past of a forecast's target."""
        return self.input_size - bool(self.objective.horizon) * len(self.objective)

    def extended(self, new: "Task") -> "Task":
        """The task of a model that was trained for this one, and goes on to a `new` one."""
        if (ours := self._kind_of_inputs()) != (theirs := new._kind_of_inputs()):
            raise ValueError(f"the saved weights read {ours}, but the new data has {theirs}")
        objective = self.objective.extended(new.objective)
        inputs: Encoder
        if isinstance(self.inputs, Scaler):  # in whose units the weights have learnt
            inputs = self.inputs.first(self.feature_count)
            inputs = inputs.joined(objective.scaler) if objective.horizon else inputs
        else:
            assert isinstance(new.inputs, Vocabulary)
            inputs = self.inputs.extended(new.inputs)
        return dataclasses.replace(new, inputs=inputs, objective=objective)

    def _kind_of_inputs(self) -> str:
        if not isinstance(self.inputs, Scaler):
            return getattr(self.inputs, "unit", "ids")
        past = "labels" if isinstance(self.objective, Labels) else f"{len(self.objective)} series"
        return f"{self.feature_count} features" + bool(self.objective.horizon) * f" and past {past}"


@dataclasses.dataclass(frozen=True)
class Origin:
    """The file that a model was trained on."""

    path: str | None
    fingerprint: str | None  # of its content; format 1 has none
    held_out: bool | None  # a part of it was kept for validation; format 1 may not say
    # Four bytes for each example, so that fine-tuning holds out none that the weights have seen.
    trained: bytes | None = None  # in this run
    inherited: bytes | None = None  # in the runs that it started from


_VOCABULARIES = Vocabulary, TextVocabulary, RowVocabulary, WordParts, SpelledWordParts
_KINDS = {
    kind.__name__: kind
    for kind in (Task, Origin, Columns, Scaler, *_VOCABULARIES, Labels, RunningText, Numbers)
}


def to_plain(value: Any) -> Any:
    """One of the records above as dicts and lists, which load without running code."""
    if not dataclasses.is_dataclass(value):
        return value
    fields = {each.name: to_plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return {"kind": type(value).__name__, **fields}


def from_plain(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fields = {name: from_plain(field) for name, field in value.items()}
    return _KINDS[fields.pop("kind")](**fields)
