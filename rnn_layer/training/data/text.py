"""Running text, for next-token prediction by truncated BPTT."""

import collections
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rnn_layer import checks
from rnn_layer.training.data.source import Batches, FileSource, Split, read_text
from rnn_layer.training.task import IGNORED, Batch, Task

UNKNOWN = {"characters": "\ufffd", "words": "<unk>"}  # always id 0
PIECE = 1 << 20  # characters at a time, so that a large file is never a list of words

_WORD = re.compile(r"\S+|\n")
_SPACE = re.compile(r"\s|$")


def _boundary(text: str, start: int, unit: str) -> int:
    """The first place from `start` on that splits no token."""
    space = _SPACE.search(text, start) if unit == "words" else None
    return space.start() if space else min(start, len(text))


def _pieces(text: str, unit: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = _boundary(text, start + PIECE, unit)
        yield text[start:stop]
        start = stop


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.int32)


def _count(text: str, unit: str) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for piece in _pieces(text, unit):
        if unit == "words":
            counts.update(_WORD.findall(piece))
        else:
            tally = np.bincount(_code_points(piece))
            counts.update({chr(point): int(tally[point]) for point in np.flatnonzero(tally)})
    return counts


def encode(text: str, task: Task) -> Tensor:
    """The ids of the text's tokens. A line end is a token of its own among words."""
    unit, ids = task.coding["unit"], {token: i for i, token in enumerate(task.labels)}
    dtype = np.int16 if len(ids) < 1 << 15 else np.int32
    if unit == "words":
        parts = [
            np.fromiter(map(ids.get, _WORD.findall(p), itertools.repeat(0)), dtype)
            for p in _pieces(text, unit)
        ]
    else:
        table = np.zeros(sys.maxunicode + 1, dtype)
        table[[ord(token) for token in ids]] = list(ids.values())
        parts = [table[_code_points(piece)] for piece in _pieces(text, unit)]
    return torch.from_numpy(np.concatenate([np.empty(0, dtype), *parts]))


def continuation(prompt: str, ids: list[int], task: Task) -> str:
    """The prompt followed by these tokens, as text."""
    tokens = [task.labels[i] for i in ids]
    if task.coding["unit"] == "characters":
        return prompt + "".join(tokens)
    pairs = zip([prompt[-1:] or "\n", *tokens], tokens, strict=False)
    return prompt + "".join(
        token if before.isspace() or token == "\n" else f" {token}" for before, token in pairs
    )


class Text(FileSource):
    """Running text, cut into parallel streams whose state is carried from window to window.

    Args:
        path: The text to train on. Without one, the Python reference from the standard library.
        val_path: The text to validate on. Without one, the last tenth of `path` is held out.
        test_path: The text to test on.
        unit: What a token is.
        vocabulary_size: The most tokens to keep, the unknown token included.
        window: Steps of backpropagation through time.
        batch_size: Streams for each process.
        encoding: The files' encoding. Without one, it is detected.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        unit: Literal["characters", "words"] = "characters",
        vocabulary_size: int = 10_000,
        window: int = 64,
        batch_size: int = 32,
        encoding: str | None = None,
    ) -> None:
        super().__init__(path, val_path, test_path, batch_size)
        checks.require_positive_int("window", window)
        if vocabulary_size < 2:
            raise ValueError(f"vocabulary_size must be at least 2, but got {vocabulary_size}")
        self.unit, self.vocabulary_size, self.window, self.encoding = (
            unit,
            vocabulary_size,
            window,
            encoding,
        )

    @functools.cached_property
    def _main_text(self) -> str:
        return (
            "\n".join(topics.values())
            if self.path is None
            else read_text(self.file("train"), self.encoding)
        )

    def _text(self, split: Split, unit: str) -> str:
        if not self.holds_out(split):
            return (
                self._main_text if split == "train" else read_text(self.file(split), self.encoding)
            )
        cut = _boundary(self._main_text, len(self._main_text) * 9 // 10, unit)
        return self._main_text[:cut] if split == "train" else self._main_text[cut:]

    def learn(self) -> Task:
        counts, unknown = _count(self._text("train", self.unit), self.unit), UNKNOWN[self.unit]
        del counts[unknown]
        common = sorted(counts, key=lambda token: (-counts[token], token))[
            : self.vocabulary_size - 1
        ]
        return Task(
            "Text", "next token", "ids", len(common) + 1, [unknown, *common], {"unit": self.unit}
        )

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        unit = task.coding["unit"]
        # A line end goes first, so that the first real token is a target too.
        ids = torch.cat([encode(text, task) for text in ("\n", self._text(split, unit))])
        tokens, needed = len(ids) - 1, rows * self.window if split == "train" else 1
        if tokens < needed:
            name = (
                "the Python reference"
                if self.path is None and split == "train"
                else self.file(split)
            )
            advice = ": lower --data.batch_size or --data.window" if split == "train" else ""
            raise ValueError(
                f"{name} is too short: its {split} part has {tokens} {unit} and needs "
                f"{needed}{advice}"
            )
        if split == "predict":  # one stream, and a prediction after each token
            ids, rows = torch.cat([ids[1:], ids[:1]]), 1
        elif split != "train":  # each stream starts cold, so few are short
            rows = min(rows, -(-tokens // (4 * self.window)))
        length = tokens // rows if split == "train" else -(-tokens // rows)
        starts, count = torch.arange(rows) * length, -(-length // self.window)

        def window_at(position: int) -> Batch:
            first = position % count * self.window
            places = starts + torch.arange(first, min(first + self.window, length) + 1)[:, None]
            found = ids[places.clamp(max=tokens)].long()
            return Batch(
                found[:-1], found[1:].masked_fill(places[1:] > tokens, IGNORED), None, first > 0
            )

        return Batches(count, window_at)
