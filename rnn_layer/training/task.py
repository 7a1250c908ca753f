"""What passes between a data source and the model."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

IGNORED = -100


class Task(NamedTuple):
    """All that a model must know of its data. It travels in the checkpoint, as plain values."""

    source: str  # the name of the data source that can encode more such data
    target: Literal["next token", "each step", "sequence"]
    inputs: Literal["floats", "ids", "sums of ids"]  # (T, B, I), (T, B) or (T, B, K)
    input_size: int
    labels: list[Any]
    coding: dict[str, Any]  # the source's vocabulary or scaling, from the training split alone


class Batch(NamedTuple):
    """Time-major. Targets are (T, B) or (B,), and IGNORED where there is none."""

    x: Tensor
    targets: Tensor
    lengths: Tensor | None = None
    continues: bool = False  # each row goes on from the same row of the batch before
