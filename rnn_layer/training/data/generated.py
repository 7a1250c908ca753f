"""Classic tests of memory, drawn afresh for every batch."""

import inspect
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import torch
from numpy.random import Generator

from rnn_layer import checks
from rnn_layer.training.data.loader import Batches
from rnn_layer.training.data.source import Source, Split
from rnn_layer.training.limits import require_memory
from rnn_layer.training.objectives import Labels
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.scores import IGNORED
from rnn_layer.training.task import Batch, Task
from rnn_layer.training.vocabulary import Vocabulary

EPOCH_BATCHES = 500
HELD_OUT_SEQUENCES, HELD_OUT_ROWS = 4096, 256


class Generated(Source):
    steps = 30  # of a long sequence

    def __init__(self, batch_size: int = 32, seed: int = 0) -> None:
        super().__init__(batch_size)
        self.seed = seed

    def draw(self, generator: Generator, rows: int) -> Sequence[np.ndarray]:
        """x, targets and, if they differ, lengths."""
        raise NotImplementedError

    def _of_symbols(self, target: Any, symbols: Sequence[Any], labels: Sequence[Any]) -> Task:
        objective = Labels(Vocabulary(list(labels)), target)
        return Task(type(self).__name__, Vocabulary(list(symbols)), objective)

    def describe(self, split: Split) -> str:
        return f"the generated task {type(self).__name__}"

    def fingerprint(self, split: Split) -> str:
        options = [
            name for name in inspect.signature(type(self)).parameters if name != "batch_size"
        ]
        return repr([type(self).__name__, split, *(getattr(self, name) for name in options)])

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        rows = rows if split == "train" else HELD_OUT_ROWS
        count = EPOCH_BATCHES if split == "train" else HELD_OUT_SEQUENCES // rows
        require_memory(16 * self.steps * rows, f"{rows:,} sequences of {self.steps:,} steps")

        def batch_at(position: int) -> Batch:
            generator = np.random.default_rng([self.seed, get_args(Split).index(split), position])
            x, targets, *lengths = map(torch.from_numpy, self.draw(generator, rows))
            return Batch(x, targets, lengths[0] if lengths else None)

        size = (
            f"{rows:,} new sequences at each step"
            if split == "train"
            else f"{count * rows:,} sequences"
        )
        return Batches(count, batch_at, size)


class SequentialXor(Generated):
    """Predict the next bit, where every third is the XOR of the two before it. Entropy: 0.4621."""

    def learn(self) -> Task:
        return self._of_symbols("next token", "01", "01")

    def draw(self, generator: Generator, rows: int) -> Sequence[np.ndarray]:
        triples = generator.integers(2, size=(11, 3, rows))
        triples[:, 2] = triples[:, 0] ^ triples[:, 1]
        bits = triples.reshape(-1, rows)
        return bits[:30], bits[1:31]


class Reber(Generated):
    """Predict the next letter of strings of the Reber grammar. Entropy: 0.5941."""

    LETTERS = "BTPSXVE"
    # For each state, its two equally likely moves: the letter and the next state. 5 is the end.
    MOVES = (
        ("T1", "P2"),
        ("S1", "X3"),
        ("T2", "V4"),
        ("X2", "S5"),
        ("P3", "V5"),
        ("E6", "E6"),
        ("E6", "E6"),
    )

    def learn(self) -> Task:
        return self._of_symbols("next token", self.LETTERS, self.LETTERS)

    def draw(self, generator: Generator, rows: int) -> Sequence[np.ndarray]:
        table = np.array(
            [
                [(self.LETTERS.index(move[0]), int(move[1])) for move in moves]
                for moves in self.MOVES
            ]
        )
        states, lengths = np.zeros((2, rows), np.int64)
        letters = [np.zeros(rows, np.int64)]
        while (going := states < 6).any():
            letter, states = table[states, generator.integers(2, size=rows)].T
            letters.append(letter)
            lengths += going
        strings = np.stack(letters)
        return (
            strings[:-1],
            np.where(np.arange(len(strings) - 1)[:, None] < lengths, strings[1:], IGNORED),
            lengths,
        )


class TemporalOrder(Generated):
    """Name the order of two markers, A or B, among distractors, at the end of the sequence.

    Args:
        length: Steps. The markers fall in the second and the fifth tenth of them.
        batch_size: Sequences for each process.
        seed: For all draws.
    """

    def __init__(self, length: int = 50, batch_size: int = 32, seed: int = 0) -> None:
        super().__init__(batch_size, seed)
        if length < 10:
            raise ValueError(f"length must be at least 10, but got {length}")
        self.length = self.steps = length

    def learn(self) -> Task:
        return self._of_symbols("sequence", "ABcdef", ["AA", "AB", "BA", "BB"])

    def draw(self, generator: Generator, rows: int) -> Sequence[np.ndarray]:
        x, markers = (
            generator.integers(2, 6, (self.length, rows)),
            generator.integers(2, size=(2, rows)),
        )
        for tenth, marker in zip((1, 4), markers, strict=True):
            places = generator.integers(
                self.length * tenth // 10, self.length * (tenth + 1) // 10, rows, endpoint=True
            )
            x[places, np.arange(rows)] = marker
        return x, 2 * markers[0] + markers[1]


class CopyMemory(Generated):
    """Repeat ten symbols, of eight kinds, after a delay. Without memory: 10 ln 8 / (delay + 20).

    Args:
        delay: Steps from the last symbol to the cue.
        batch_size: Sequences for each process.
        seed: For all draws.
    """

    def __init__(self, delay: int = 100, batch_size: int = 32, seed: int = 0) -> None:
        super().__init__(batch_size, seed)
        checks.require_positive_int("delay", delay)
        self.delay, self.steps = delay, delay + 20

    def learn(self) -> Task:
        return self._of_symbols("each step", "-12345678:", "-12345678")

    def draw(self, generator: Generator, rows: int) -> Sequence[np.ndarray]:
        x, targets = np.zeros((2, self.steps, rows), np.int64)
        x[:10] = targets[-10:] = generator.integers(1, 9, (10, rows))
        x[-11] = 9
        return x, targets


class DelayedDecision(Generated):
    """Report which of two noisy inputs was stronger, after a silent delay of random length.

    Args:
        stimulus: Steps of evidence.
        delay: The longest delay; the shortest is half of it.
        input_noise: The standard deviation of the evidence. The inputs differ by 0.2 to 1.
        batch_size: Trials for each process.
        seed: For all draws.
    """

    def __init__(
        self,
        stimulus: int = 20,
        delay: int = 60,
        input_noise: float = 0.3,
        batch_size: int = 32,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, seed)
        checks.require_positive_int("stimulus", stimulus)
        checks.require_positive_int("delay", delay)
        self.stimulus, self.delay, self.input_noise = stimulus, delay, input_noise
        self.steps = stimulus + delay

    def learn(self) -> Task:
        objective = Labels(Vocabulary(["first", "second"]), "sequence")
        return Task(type(self).__name__, Scaler([0.0, 0.0], [1.0, 1.0]), objective)

    def draw(self, generator: Generator, rows: int) -> Sequence[np.ndarray]:
        choices, strengths = generator.integers(2, size=rows), generator.uniform(0.2, 1, (rows, 1))
        x = np.zeros((self.steps, rows, 2), np.float32)
        means = 0.5 + strengths * (np.eye(2)[choices] - 0.5)
        x[: self.stimulus] = generator.normal(means, self.input_noise, (self.stimulus, rows, 2))
        return (
            x,
            choices,
            self.stimulus + generator.integers(self.delay // 2, self.delay, rows, endpoint=True),
        )
