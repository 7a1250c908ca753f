"""Separate sequences of any length: the held-out part, labels and padded batches."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rnn_layer.training.data.file_source import FileSource
from rnn_layer.training.data.loader import Batches
from rnn_layer.training.data.source import Split
from rnn_layer.training.objectives import IGNORED, Labels, distinct
from rnn_layer.training.task import Batch, Encoder, Task
from rnn_layer.training.vocabulary import Vocabulary

SORTED_BATCHES = 16  # batches whose sequences are sorted by length together, to save padding
HASHED_ROWS = 1 << 14  # at a time


class Examples(NamedTuple):
    """Sequences laid end to end."""

    steps: np.ndarray  # (all steps, ...)
    lengths: np.ndarray  # (N,)
    labels: np.ndarray | None  # (all steps,) or (N,); see `objectives.NO_LABEL`
    per_step: bool

    def subset(self, kept: np.ndarray) -> "Examples":
        kept_steps = np.repeat(kept, self.lengths)
        labels = None if self.labels is None else self.labels[kept_steps if self.per_step else kept]
        return Examples(self.steps[kept_steps], self.lengths[kept], labels, self.per_step)


def held_out(examples: Examples) -> np.ndarray:
    """A random tenth that has each label's share of the sequences, and takes no label away."""
    assert examples.labels is not None
    count = len(examples.lengths)
    owners = (
        np.repeat(np.arange(count), examples.lengths) if examples.per_step else np.arange(count)
    )
    labels = Vocabulary([None, *distinct(examples.labels)]).encode(examples.labels)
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
    steps: torch.Tensor | np.ndarray,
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
        return Batch(steps[places.numpy()], wanted, None if own.min() == len(time) else own)

    shortest, longest = int(lengths.min()), int(lengths.max())
    span = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    return Batches(count, batch_at, f"{len(lengths):,} sequences of {span} steps")


def _canonical(values: np.ndarray) -> bytes:
    """The same for the same values in any dtype."""
    if values.dtype.kind in "OU":
        return repr(values.tolist()).encode()
    return values.astype("<f8" if values.dtype.kind == "f" else "<i8").tobytes()


def _labels(examples: Examples, name: str) -> np.ndarray:
    if examples.labels is None or not distinct(examples.labels):
        raise ValueError(f"{name} has no labels")
    return examples.labels


class ExampleSource(FileSource[Examples]):
    seed: int

    def learn_inputs(self, steps: np.ndarray) -> Encoder:
        raise NotImplementedError

    def essence(self, content: Examples) -> Iterator[bytes]:
        for values in content.steps, content.lengths, content.labels:
            if values is not None:
                yield repr(values.shape).encode()
                for start in range(0, len(values), HASHED_ROWS):
                    yield _canonical(values[start : start + HASHED_ROWS])

    def divide(self, content: Examples, held: bool, name: str) -> Examples:
        _labels(content, name)
        chosen = held_out(content)
        if not chosen.any():
            raise ValueError(
                f"{name} is too short to hold out a part for validation: give --data.val_path"
            )
        return content.subset(chosen == held)

    def learn_from(self, content: Examples) -> Task:
        labels = Vocabulary(distinct(_labels(content, self.file_name("train"))))
        objective = Labels(labels, "each step" if content.per_step else "sequence")
        return Task(type(self).__name__, self.learn_inputs(content.steps), objective)

    def encoded(self, steps: np.ndarray, split: Split, task: Task) -> np.ndarray:
        return task.inputs.encode(steps)

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        examples, name, per_step = self.part(split), self.describe(split), task.objective.per_step
        x = self.encoded(examples.steps, split, task)
        if split == "predict":
            targets = np.full(len(x) if per_step else len(examples.lengths), IGNORED)
        else:
            labels = _labels(examples, name)
            if examples.per_step != per_step:
                place = "each step" if per_step else "each sequence"
                raise ValueError(f"{name} must have one label for {place}")
            targets = task.objective.encode(labels, name)
        batches = padded_batches(
            x if x.dtype.kind == "f" else torch.from_numpy(x),
            torch.from_numpy(examples.lengths),
            torch.from_numpy(targets),
            per_step,
            rows,
            self.seed if split == "train" else None,
        )
        return self.augmented(batches, x, task) if split == "train" else batches

    def augmented(self, clean: Batches, x: np.ndarray, task: Task) -> Batches:
        """The training batches, with any noise that the source adds. `x` is all their steps."""
        return clean
