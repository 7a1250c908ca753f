"""What passes between a data source and the model."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rnn_layer.training.objectives import Labels, RunningText
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.vocabulary import TextVocabulary, Vocabulary, WordParts

Encoder = Vocabulary | Scaler


class Batch(NamedTuple):
    """Time-major. Targets are (T, B) or (B,), and IGNORED where there is none.

    x holds ids or raw features. Those of a file are a NumPy array, which Lightning does not round
    to the run's precision before the model has scaled it.
    """

    x: Tensor | np.ndarray
    targets: Tensor
    lengths: Tensor | None = None
    continues: bool = False  # each row goes on from the same row of the batch before


@dataclasses.dataclass(frozen=True)
class Task:
    """All that a model must know of its data, learnt from the training split alone."""

    source: str  # the name of the data source that reads more such data
    inputs: Encoder
    objective: Labels

    @property
    def input_size(self) -> int:
        return len(self.inputs)

    @property
    def labels(self) -> list[Any]:
        return self.objective.vocabulary.tokens


@dataclasses.dataclass(frozen=True)
class Origin:
    """The file that a model was trained on."""

    path: str | None
    fingerprint: str | None  # of its content; format 1 has none
    held_out: bool | None  # a part of it was kept for validation; format 1 may not say


_KINDS = {
    kind.__name__: kind
    for kind in (Task, Origin, Scaler, Vocabulary, TextVocabulary, WordParts, Labels, RunningText)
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
