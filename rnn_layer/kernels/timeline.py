"""Which steps of a batch are real, and which of them pass a state on."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer.records import Axes


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the rows where `mask` is False. It selects, so a NaN in such a row is gone."""
    return values if mask is None else torch.where(mask.unsqueeze(-1), values, 0)


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Intersect two masks, where None stands for all True."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


class Timeline(NamedTuple):
    """The order in which a loop visits the T steps of B rows. A mask of None is all True."""

    lengths: Annotated[Tensor | None, Axes("B")] = None  # int64, from 0 to T
    resets: Annotated[Tensor | None, Axes("TB")] = None  # True parts step t from t - 1
    reverse: bool = False

    def flipped(self) -> "Timeline":
        return Timeline(self.lengths, self.resets, not self.reverse)

    def window(self, start: int, stop: int) -> "Timeline":
        lengths = None if self.lengths is None else (self.lengths - start).clamp(0, stop - start)
        resets = None if self.resets is None else self.resets[start:stop]
        return Timeline(lengths, resets, self.reverse)

    def real(self, steps: int) -> Tensor | None:
        """(T, B): the step is not padding."""
        if self.lengths is None:
            return None
        return torch.arange(steps, device=self.lengths.device).unsqueeze(1) < self.lengths

    def filled(self, sequence: Tensor) -> Tensor:
        """A sequence (T, B, ...) with its padding replaced by some real step's values.

        A plain loop computes padded steps too. They get no gradient, but zero times NaN is NaN.
        """
        real = self.real(sequence.shape[0])
        if real is None or self.lengths is None or not real.numel():
            return sequence
        filler = sequence[0].index_select(0, self.lengths.argmax().view(1))
        return choose(real, sequence, choose(real.any(), filler, filler.new_zeros(())))

    def cuts(self) -> Tensor | None:
        """(T, B): the step starts from a state of zeros, because of a reset."""
        if self.resets is None or not self.reverse:
            return self.resets
        real = self.real(self.resets.shape[0])
        return F.pad((self.resets if real is None else self.resets & real)[1:], (0, 0, 0, 1))

    def linked(self, steps: int) -> Tensor | None:
        """(T - 1, B): a state passes between steps t and t + 1."""
        mask = both(self.real(steps), None if self.resets is None else ~self.resets)
        return None if mask is None else mask[1:]

    def nonempty(self) -> Tensor | None:
        """(B,): the row has a real step."""
        return None if self.lengths is None else self.lengths > 0

    def reads_initial(self) -> Tensor | None:
        """(B,): the row's first step starts from the initial state."""
        dropped = None if self.resets is None or self.reverse else self.resets[0]
        return both(self.nonempty(), None if dropped is None else ~dropped)

    def senders(self, sequence: Tensor) -> Tensor:
        """(T - 1, B, H): of each two neighbouring steps, the one visited first."""
        return sequence.narrow(0, int(self.reverse), sequence.shape[0] - 1)

    def receivers(self, sequence: Tensor) -> Tensor:
        """(T - 1, B, H): of each two neighbouring steps, the one visited second."""
        return sequence.narrow(0, int(not self.reverse), sequence.shape[0] - 1)

    def first(self, sequence: Tensor) -> Tensor:
        """(B, H): the step that each row visits first."""
        if not self.reverse or self.lengths is None:
            return sequence[-1 if self.reverse else 0]
        index = (self.lengths - 1).clamp(min=0).view(1, -1, 1)
        return sequence.gather(0, index.expand(1, -1, sequence.shape[2]))[0]


def walk(
    advance: Callable[[int, list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]],
    carries: list[Tensor],
    steps: int,
    timeline: Timeline,
) -> tuple[list[Tensor], list[Tensor]]:
    """The plain loop. `advance(t, carries)` gives the next carries, and outputs to stack."""
    real = timeline.real(steps)
    results: list[Sequence[Tensor]] = [()] * steps
    for t in reversed(range(steps)) if timeline.reverse else range(steps):
        following, results[t] = advance(t, carries)
        if real is not None:
            following = [choose(real[t], *pair) for pair in zip(following, carries, strict=True)]
        carries = list(following)
    stacks = [torch.stack(column) for column in zip(*results, strict=True)]
    return carries, stacks if real is None else [choose(real, s, s.new_zeros(())) for s in stacks]


def choose(mask: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """`torch.where`, with a mask over the leading axes."""
    mask = mask[(..., *[None] * (yes.dim() - mask.dim()))]
    if yes.dtype == no.dtype == torch.bool:  # for which onnxruntime has no Where
        return (mask & yes) | (~mask & no)
    return torch.where(mask, yes, no)
