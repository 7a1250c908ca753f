"""Separate sequences of any length: the held-out part, labels and padded batches."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rnn_layer.training.data.source import Batches, FileSource, Split
from rnn_layer.training.task import IGNORED, Batch, Task

SORTED_BATCHES = 16  # batches whose sequences are sorted by length together, to save padding


class Examples(NamedTuple):
    """Sequences laid end to end."""

    steps: np.ndarray  # (all steps, ...)
    lengths: np.ndarray  # (N,)
    labels: np.ndarray | None  # (all steps,) or (N,); None in an array of objects is no label
    per_step: bool

    def subset(self, kept: np.ndarray) -> "Examples":
        kept_steps = np.repeat(kept, self.lengths)
        labels = None if self.labels is None else self.labels[kept_steps if self.per_step else kept]
        return Examples(self.steps[kept_steps], self.lengths[kept], labels, self.per_step)


def look_up(values: np.ndarray, known: Sequence[Any], missing: int) -> np.ndarray:
    """The place of each value in `known`."""
    places = {value: i for i, value in enumerate(known)}
    return np.fromiter(
        (places.get(value, missing) for value in values.tolist()), np.int64, len(values)
    )


def distinct(labels: np.ndarray) -> list[Any]:
    return sorted(set(labels.tolist()) - {None})


def held_out(examples: Examples) -> np.ndarray:
    """A random tenth that has each label's share of the sequences, and takes no label away."""
    assert examples.labels is not None
    count = len(examples.lengths)
    owners = (
        np.repeat(np.arange(count), examples.lengths) if examples.per_step else np.arange(count)
    )
    labels = look_up(examples.labels, [None, *distinct(examples.labels)], 0)
    rarity = np.bincount(labels).argsort(kind="stable").argsort()
    rarest = np.full(count, len(rarity))
    np.minimum.at(rarest, owners, rarity[labels])
    order = np.lexsort((np.random.default_rng(0).random(count), rarest))
    anchors = owners[np.unique(labels, return_index=True)[1]]
    spare = order[~np.isin(order, anchors)]
    wanted = min(len(spare), max(1, round(count / 10)))
    return np.isin(
        np.arange(count),
        spare[((np.arange(wanted) + 0.5) * len(spare) / max(1, wanted)).astype(int)],
    )


def padded_batches(
    steps: torch.Tensor,
    lengths: torch.Tensor,
    targets: torch.Tensor,
    per_step: bool,
    rows: int,
    seed: int | None,
) -> Batches:
    """In the given order, or, with a seed, in a new random order each epoch."""
    starts, count = lengths.cumsum(0) - lengths, -(-len(lengths) // rows)

    @functools.lru_cache(1)
    def plan(epoch: int) -> Sequence[torch.Tensor]:
        if seed is None:
            return torch.arange(len(lengths)).split(rows)
        generator = np.random.default_rng([seed, epoch])
        order = torch.from_numpy(generator.permutation(len(lengths)))
        # A sequence's label can go with its length, and then sorting would bias each batch.
        if not per_step or count <= 4 * SORTED_BATCHES:
            return order.split(rows)
        pools = order.split(SORTED_BATCHES * rows)
        batches = torch.cat([pool[lengths[pool].argsort(stable=True)] for pool in pools]).split(
            rows
        )
        return [batches[i] for i in generator.permutation(count)]

    def batch_at(position: int) -> Batch:
        chosen = plan(position // count)[position % count]
        own = lengths[chosen]
        time = torch.arange(int(own.max()))[:, None]
        places = (starts[chosen] + time).clamp(max=len(steps) - 1)
        wanted = targets[places].masked_fill(time >= own, IGNORED) if per_step else targets[chosen]
        return Batch(steps[places], wanted, None if own.min() == len(time) else own)

    return Batches(count, batch_at)


class ExampleSource(FileSource):
    seed: int

    def read(self, path: Path) -> Examples:
        raise NotImplementedError

    def encode(self, steps: np.ndarray, task: Task, path: Path) -> np.ndarray:
        raise NotImplementedError

    @functools.cached_property
    def _main_examples(self) -> Examples:
        return self.read(self.file("train"))

    def examples(self, split: Split) -> Examples:
        path = self.file(split)
        examples = (
            self._main_examples if split == "train" or self.holds_out(split) else self.read(path)
        )
        if split == "predict":
            return examples._replace(labels=None)
        if examples.labels is None or not distinct(examples.labels):
            raise ValueError(f"{path} has no labels")
        if not self.holds_out(split):
            return examples
        held = held_out(examples)
        if not held.any():
            raise ValueError(
                f"{path} is too short to hold out a part for validation: give --data.val_path"
            )
        return examples.subset(held if split == "val" else ~held)

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        (steps, lengths, labels, has_each_step), path = self.examples(split), self.file(split)
        per_step = task.target == "each step"
        if labels is None:
            targets = np.full(len(steps) if per_step else len(lengths), IGNORED)
        elif has_each_step != per_step:
            raise ValueError(
                f"{path} must have one label for {'each step' if per_step else 'each sequence'}"
            )
        elif unseen := sorted(set(distinct(labels)) - set(task.labels)):
            raise ValueError(
                f"{path} has the label {unseen[0]!r}, which the training data does not"
            )
        else:
            targets = look_up(labels, task.labels, IGNORED)
        tensors = map(torch.from_numpy, (self.encode(steps, task, path), lengths, targets))
        return padded_batches(*tensors, per_step, rows, self.seed if split == "train" else None)  # type: ignore[call-arg, arg-type]
