"""Batches that are addressed by position, so that a run resumes at the same place."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from rnn_layer.training.objectives import blanked
from rnn_layer.training.task import Batch


class Batches(NamedTuple):
    per_epoch: int
    at: Callable[[int], Batch]  # takes a position, which in training runs on through the epochs
    size: str  # in words, for the user


class Loader:
    """One rank's rows of each batch. A batch depends on its position alone, for exact resumes."""

    def __init__(self, batches: Batches, rank: int, ranks: int, restarts: bool) -> None:
        self.batches, self.rank, self.ranks, self.restarts = batches, rank, ranks, restarts
        self.position = 0

    def __len__(self) -> int:
        return self.batches.per_epoch

    def __iter__(self) -> Iterator[Batch]:
        if self.restarts:
            self.position = 0
        for _ in range(len(self)):
            self.position += 1
            yield self._own_rows(self.batches.at(self.position - 1))

    def _own_rows(self, batch: Batch) -> Batch:
        if self.ranks == 1:
            return batch
        x, targets, lengths, continues = batch
        # A rank with no row of its own must still take part, so it gets one with no targets.
        idle = self.rank >= x.shape[1]
        rows = slice(1) if idle else slice(self.rank, None, self.ranks)
        targets = targets[..., rows, :] if targets.is_floating_point() else targets[..., rows]
        targets = blanked(targets, torch.tensor(idle))
        return Batch(x[:, rows], targets, None if lengths is None else lengths[rows], continues)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]
