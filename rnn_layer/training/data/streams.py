"""Batches from one long sequence: parallel streams, or windows of the past to forecast from."""

import functools

import numpy as np
import torch
from torch import Tensor

from rnn_layer.training.data.loader import Batches
from rnn_layer.training.objectives import blanked
from rnn_layer.training.task import Batch


def _targets_at(targets: Tensor, places: Tensor) -> Tensor:
    """Past the end there are none."""
    found = targets[places.clamp(max=len(targets) - 1)]
    return blanked(found if found.is_floating_point() else found.long(), places >= len(targets))


def streams(
    steps: Tensor | np.ndarray, targets: Tensor, rows: int, length: int, window: int, size: str
) -> Batches:
    """`rows` streams of `length` steps, each of which goes on from batch to batch."""
    starts, count = torch.arange(rows) * length, -(-length // window)

    def window_at(position: int) -> Batch:
        first = position % count * window
        places = starts + torch.arange(first, min(first + window, length))[:, None]
        x = steps[places.clamp(max=len(steps) - 1).numpy()]
        x = x.long() if isinstance(x, Tensor) else x
        return Batch(x, _targets_at(targets, places), None, first > 0)

    return Batches(count, window_at, size)


def windows(
    steps: np.ndarray,
    targets: Tensor,
    origins: range,
    window: int,
    horizon: int,
    rows: int,
    seed: int | None,
) -> Batches:
    """For each origin, the `window` steps before it, and the `horizon` targets from it on.

    They come in order, or, with a seed, in a new random order each epoch.
    """
    count = -(-len(origins) // rows)

    @functools.lru_cache(1)
    def order(epoch: int) -> np.ndarray:
        ordered = np.arange(origins.start, origins.stop)
        return (
            ordered if seed is None else np.random.default_rng([seed, epoch]).permutation(ordered)
        )

    def batch_at(position: int) -> Batch:
        chosen = order(position // count)[position % count * rows :][:rows]
        ahead = torch.from_numpy(chosen + np.arange(horizon)[:, None])
        return Batch(steps[chosen + np.arange(-window, 0)[:, None]], _targets_at(targets, ahead))

    return Batches(count, batch_at, f"{len(origins):,} forecasts, each from {window:,} rows")
