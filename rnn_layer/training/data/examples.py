"""Separate sequences of any length: the held-out part, targets and padded batches."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rnn_layer.training.data.file_source import FileSource
from rnn_layer.training.data.loader import Batches
from rnn_layer.training.data.source import Split
from rnn_layer.training.objectives import (
    NO_LABEL,
    Labels,
    Numbers,
    Objective,
    Target,
    TargetType,
    blanked,
    distinct,
)
from rnn_layer.training.scores import IGNORED
from rnn_layer.training.task import Amount, Batch, Encoder, Origin, Task
from rnn_layer.training.vocabulary import Vocabulary

SORTED_BATCHES = 16  # batches whose sequences are sorted by length together, to save padding
HASHED_ROWS = 1 << 14  # at a time


class Examples(NamedTuple):
    """Sequences laid end to end."""

    steps: np.ndarray  # (all steps, ...)
    lengths: np.ndarray  # (N,)
    # For each step or each sequence: a label (see `objectives.NO_LABEL`), or a row of numbers.
    labels: np.ndarray | None
    per_step: bool
    legend: Any = None  # whatever else the source has read

    def subset(self, kept: np.ndarray) -> "Examples":
        kept_steps = np.repeat(kept, self.lengths)
        labels = None if self.labels is None else self.labels[kept_steps if self.per_step else kept]
        return self._replace(
            steps=self.steps[kept_steps], lengths=self.lengths[kept], labels=labels
        )

    def digests(self) -> np.ndarray:
        """32 bits for each sequence, which depend on its steps and its targets alone."""
        assert self.labels is not None
        digests, stop = np.empty(len(self.lengths), "<u4"), 0
        for first in range(0, len(digests), HASHED_ROWS):
            lengths = self.lengths[rows := slice(first, first + HASHED_ROWS)]
            starts, steps = lengths.cumsum() - lengths, slice(stop, stop := stop + lengths.sum())
            places = np.arange(lengths.sum()) - np.repeat(starts, lengths)
            hashes = _hashed(places.view(np.uint64), self.steps[steps])
            if self.per_step:
                digests[rows] = np.add.reduceat(_hashed(hashes, self.labels[steps]), starts)
            else:
                digests[rows] = _hashed(np.add.reduceat(hashes, starts), self.labels[rows])
        return digests


def _hashed(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each of the 64-bit hashes, stirred with its row of values."""
    for column in values.reshape(len(values), -1).T:
        if column.dtype.kind in "OTU":
            texts = (str(value).encode("utf-8", "replace") for value in column)
            column = np.fromiter(map(zlib.crc32, texts), np.float64, len(column))
        hashes = hashes ^ column.astype(np.float64).view(np.uint64)
        for _ in range(2):
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes ^ (hashes >> np.uint64(32))


def held_out(examples: Examples, inherited: bytes | None = None) -> np.ndarray:
    """A random tenth that has each label's share of the sequences, and takes no label away.

    It has none of the sequences whose digests are `inherited`.
    """
    assert examples.labels is not None
    count = len(examples.lengths)
    owners = (
        np.repeat(np.arange(count), examples.lengths) if examples.per_step else np.arange(count)
    )
    if examples.labels.ndim == 2:  # numbers, of which only the missing ones stand apart
        labels = np.isnan(examples.labels).all(1).astype(np.int64)
    else:
        labels = Vocabulary([None, *distinct(examples.labels)]).encode(examples.labels)
    rarity = np.bincount(labels).argsort(kind="stable").argsort()
    rarest = np.full(count, len(rarity))
    np.minimum.at(rarest, owners, rarity[labels])
    order = np.lexsort((np.random.default_rng(0).random(count), rarest))
    is_spare, chosen = np.ones(count, bool), np.zeros(count, bool)
    is_spare[owners[np.unique(labels, return_index=True)[1]]] = False
    if inherited:
        is_spare &= ~np.isin(examples.digests(), np.frombuffer(inherited, "<u4"))
    spare = order[is_spare[order]]
    wanted = min(len(spare), max(1, round(count / 10)))
    chosen[spare[((np.arange(wanted) + 0.5) * len(spare) / max(1, wanted)).astype(int)]] = True
    return chosen


def padded_batches(
    examples: Examples, encoded_targets: np.ndarray, per_step: bool, rows: int, seed: int | None
) -> Batches:
    """In the given order, or, with a seed, in a new random order each epoch."""
    steps = examples.steps if examples.steps.dtype.kind == "f" else torch.from_numpy(examples.steps)
    lengths, targets = torch.from_numpy(examples.lengths), torch.from_numpy(encoded_targets)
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
        wanted = blanked(targets[places], time >= own) if per_step else targets[chosen]
        x = steps[places.numpy()]
        return Batch(
            x.long() if isinstance(x, torch.Tensor) else x,
            wanted,
            None if own.min() == len(time) else own,
        )

    shortest, longest = int(lengths.min()), int(lengths.max())
    span = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    return Batches(count, batch_at, f"{len(lengths):,} sequences of {span} steps")


def _canonical(values: np.ndarray) -> bytes:
    """The same for the same values in any dtype."""
    if values.dtype.kind in "OTU":
        return repr(values.tolist()).encode()
    return values.astype("<f8" if values.dtype.kind == "f" else "<i8").tobytes()


def targets_of(examples: Examples, name: str) -> np.ndarray:
    labels = examples.labels
    if labels is not None and labels.ndim == 2 and np.isnan(labels).all():
        raise ValueError(f"{name} has no targets")
    if labels is None or (labels.ndim == 1 and all(label in NO_LABEL for label in labels)):
        raise ValueError(f"{name} has no labels")
    return labels


def no_targets(count: int) -> np.ndarray:
    return np.full(count, IGNORED)


def unlabelled_batches(examples: Examples, rows: int) -> Batches:
    return padded_batches(examples, no_targets(len(examples.lengths)), False, rows, None)


class ExampleSource(FileSource[Examples]):
    seed: int
    target_type: TargetType | None = None
    _division: tuple[Examples, bytes | None, np.ndarray] | None = None  # the latest, which is slow

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._division = None

    def settled_type(self, task: Task | None, names: list[str]) -> TargetType | None:
        """That of the targets, unless it is for their values to say."""
        if task is not None:
            return "numbers" if isinstance(task.objective, Numbers) else "labels"
        earlier = self.parent and self.parent.objective
        goes_on = isinstance(earlier, Numbers) and earlier.has_names(names)
        return self.target_type or ("numbers" if goes_on else None)

    def learn_inputs(self, steps: np.ndarray) -> Encoder:
        raise NotImplementedError

    def essence(self, content: Examples) -> Iterator[bytes]:
        for values in content.steps, content.lengths, content.labels:
            if values is not None:
                yield repr(values.shape).encode()
                for start in range(0, len(values), HASHED_ROWS):
                    yield _canonical(values[start : start + HASHED_ROWS])

    @property
    def _inherited(self) -> bytes | None:
        return self.inherited or getattr(self._of_model("origin"), "inherited", None)

    def _held_out(self, content: Examples) -> np.ndarray:
        inherited = self._inherited
        if not (self._division and self._division[0] is content and self._division[1] == inherited):
            self._division = content, inherited, held_out(content, inherited)
        return self._division[2]

    def divide(self, content: Examples, held: bool, name: str) -> Examples:
        targets_of(content, name)
        chosen = self._held_out(content)
        if not chosen.any():
            lack = (
                "has too little that is new to the weights" if self._inherited else "is too short"
            )
            raise ValueError(
                f"{name} {lack} to hold out a part for validation: give --data.val_path"
            )
        return content.subset(chosen == held)

    def trained_digests(self, content: Examples) -> bytes | None:
        kept = ~self._held_out(content) if self.holds_out("train") else slice(None)
        return content.digests()[kept].tobytes()

    def origin(self) -> Origin:
        trained = self.trained_digests(self._file("train").content)
        return dataclasses.replace(super().origin(), trained=trained, inherited=self._inherited)

    def learn_objective(self, content: Examples, names: list[str]) -> Objective:
        targets = targets_of(content, self.file_name("train"))
        place: Target = "each step" if content.per_step else "sequence"
        if targets.ndim == 2:
            return Numbers.learn(targets, names, place)
        return Labels(Vocabulary(distinct(targets)), place)

    def learn_from(self, content: Examples) -> Task:
        count = targets_of(content, self.file_name("train"))[:1].size
        objective = self.learn_objective(
            content, [f"y{i}" for i in range(count)] if count > 1 else ["y"]
        )
        return Task(type(self).__name__, self.learn_inputs(content.steps), objective)

    def amount(self) -> Amount:
        examples = self.part("train")
        targets = targets_of(examples, self.file_name("train"))
        return Amount(len(targets), len(examples.lengths) / self.batch_size)

    def encoded(self, examples: Examples, split: Split, task: Task) -> Examples:
        return examples._replace(steps=task.inputs.encode(examples.steps))

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        examples, name = self.encoded(self.part(split), split, task), self.describe(split)
        if split == "predict":
            return unlabelled_batches(examples, rows)
        labels, objective = targets_of(examples, name), task.objective
        if examples.per_step != objective.per_step:
            raise ValueError(f"{name} must have one label for {objective.place}")
        seed = self.seed if split == "train" else None
        batches = padded_batches(
            examples, objective.encode(labels, name), objective.per_step, rows, seed
        )
        return self.augmented(batches, examples.steps, task) if split == "train" else batches

    def augmented(self, clean: Batches, x: np.ndarray, task: Task) -> Batches:
        """The training batches, with any noise that the source adds. `x` is all their steps."""
        return clean
