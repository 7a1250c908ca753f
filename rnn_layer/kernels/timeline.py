"""Which steps of a batch are real, and which of them pass a state on."""

from typing import NamedTuple

import torch
from torch import Tensor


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

    lengths: Tensor | None = None  # (B,) int64, each from 0 to T
    resets: Tensor | None = None  # (T, B) bool: a boundary between t - 1 and t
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

    def previous(self, sequence: Tensor, initial: Tensor | None = None) -> Tensor:
        """(T, B, H): the state p_t that each step starts from; zero at resets and in padding."""
        steps = sequence.shape[0]
        passed = masked(self.senders(sequence), self.linked(steps))
        edge = torch.zeros_like(sequence.narrow(0, 0, 1))
        shifted = torch.cat([passed, edge] if self.reverse else [edge, passed])
        if initial is None:
            return shifted
        time = torch.arange(steps, device=sequence.device).view(-1, 1, 1)
        entering = masked(initial, self.reads_initial()).to(sequence.dtype)
        return torch.where(time == self.first(time.expand(-1, len(initial), 1)), entering, shifted)
