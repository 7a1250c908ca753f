"""What a back end provides. Kernels know nothing of autograd and check no arguments.

T steps, B rows, H units, V classes, N rows of the head. Sequences and weights have the working
dtype. Carries and sums have `sum_dtype` of it.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Protocol

from torch import Tensor

from rnn_layer.programs.builder import Named
from rnn_layer.records import Axes


class Loop(NamedTuple):
    """A program, and what to run it on.

    Past its length a row keeps its carries, outputs zeros and adds nothing to a total. What its
    sequences hold there is never read. In reverse, it starts at its last real step.
    """

    program: str
    backend: str
    frame: Annotated[Tensor, Axes("TB")]  # (T, B, 0): the sizes, the device and the working dtype
    initial: Annotated[tuple[Tensor, ...], Axes("B")]  # each carry; with none, zeros
    sequences: Annotated[tuple[Tensor, ...], Axes("TB")]
    constants: Annotated[tuple[Tensor, ...], Axes("b")]
    matrices: Annotated[tuple[Tensor, ...], Axes("")]
    keys: Annotated[Tensor | None, Axes("TB")]  # int32 (T, B, 2) for noise, or (T, B, 1) for ids
    lengths: Annotated[Tensor | None, Axes("B")]
    reverse: bool
    pools_rows: bool = False  # totals are summed over the rows too
    needs_finals: bool = True
    spare: Annotated[Tensor | None, Axes("TB")] = None  # may be overwritten, even if a sequence

    @classmethod
    def of(
        cls,
        named: Named,
        given: Mapping[Any, Any],
        backend: str,
        frame: Tensor,
        initial: Sequence[Tensor],
        *rest: Any,
    ) -> "Loop":
        """Look a program's inputs up by their names. `rest` are the fields from `keys` on."""
        read = given.__getitem__
        return cls(
            named.program.text,
            backend,
            frame,
            tuple(initial),
            tuple(map(read, named.sequences)),
            tuple(map(read, named.constants)),
            tuple(map(read, named.matrices)),
            *rest,
        )


class Results(NamedTuple):
    finals: Sequence[Tensor]  # (B, units); there may be none if they are not needed
    outputs: Sequence[Tensor]  # (T, B, units)
    totals: Sequence[Tensor]  # (B, units), or pooled (units,)


class Kernels(Protocol):
    """A back end. `reference` states the meaning of each function in plain torch."""

    CHUNK_BYTES: int  # the most logits that the head holds at once

    def empty(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """`like.new_empty(shape)`, for a large buffer."""

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        spare: Tensor | None = None,
    ) -> Tensor:
        """x Wᵀ + b, with zeros in the rows that `mask` leaves out. It may overwrite `spare`."""

    def outer(
        self, left: Tensor, right: Tensor, mask: Tensor | None = None, total: Tensor | None = None
    ) -> Tensor:
        """total + Σ left_n right_nᵀ over the rows n in `mask`. It may overwrite `total`."""

    def look_up(self, ids: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`linear` for the one-hot rows that `ids` stand for."""

    def sum_by_id(self, left: Tensor, ids: Tensor, count: int) -> Tensor:
        """`outer` for the one-hot rows, of length `count`, that `ids` stand for."""

    def time_loop(self, loop: Loop) -> Results:
        """Run a program through every step. Each result is new and no view, or lies in `spare`."""
