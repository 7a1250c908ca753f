"""Token tagging from CoNLL-U files."""

import collections
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_line

from rnn_layer.training.data.examples import Examples, ExampleSource, distinct
from rnn_layer.training.data.source import Batches, Split, read_text
from rnn_layer.training.task import Batch, Task

UNKNOWN = ["word=", "last1=", "last2=", "last3=", "last4=", "first="]  # one for each of `parts`


def parts(word: str) -> list[str]:
    """The vocabulary entries whose embeddings are summed for a word."""
    lower = word.lower()
    return [f"word={lower}", *(f"last{n}={lower[-n:]}" for n in range(1, 5)), f"first={word[0]}"]


class Conllu(ExampleSource):
    """Sentences in CoNLL-U, with a tag for each word.

    Args:
        path: The file to train on, or to predict for.
        val_path: The file to validate on. Without one, a tenth of `path` is held out.
        test_path: The file to test on.
        column: The tags to learn.
        word_dropout: A word seen n times counts as unknown with chance d / (d + n) in training.
        batch_size: Sentences for each process.
        seed: For the order of the training sentences, and for word dropout.
        encoding: The files' encoding. Without one, it is detected.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        column: Literal["upos", "xpos"] = "upos",
        word_dropout: float = 1.0,
        batch_size: int = 32,
        seed: int = 0,
        encoding: str | None = None,
    ) -> None:
        super().__init__(path, val_path, test_path, batch_size)
        if not word_dropout >= 0:
            raise ValueError(f"word_dropout must not be negative, but got {word_dropout}")
        self.column, self.word_dropout, self.seed, self.encoding = (
            column,
            word_dropout,
            seed,
            encoding,
        )

    def _word(self, line: str, expected: int) -> tuple[str, str | None] | None:
        """A word and its tag, or None for a multiword range or an empty node."""
        fields = line.split("\t")
        if len(fields) != len(DEFAULT_FIELDS) or not all(fields):
            raise ParseException(
                f"expected 10 fields between tabs, but found {sum(map(bool, fields))}"
            )
        token = parse_line(line, DEFAULT_FIELDS[:5])
        if isinstance(token["id"], tuple):
            return None
        if token["id"] != expected:
            raise ParseException(
                f"expected word {expected} of the sentence, but its id is {fields[0]}"
            )
        # From the fields, because the parser also splits at two spaces, which a word may contain.
        tag = fields[DEFAULT_FIELDS.index(self.column)].strip()
        return fields[1], None if tag == "_" else tag

    def read(self, path: Path) -> Examples:
        words, lengths = [], [0]
        for number, line in enumerate(
            map(str.strip, read_text(path, self.encoding).split("\n")), 1
        ):
            if not line and lengths[-1]:
                lengths.append(0)
            elif line and not line.startswith("#"):
                try:
                    word = self._word(line, lengths[-1] + 1)
                except ParseException as error:
                    raise ValueError(f"{path}, line {number}: {error}") from None
                if word:
                    words.append(word)
                    lengths[-1] += 1
        if not words:
            raise ValueError(f"{path} has no sentences")
        forms, tags = np.array(words, object).T
        return Examples(forms, np.trim_zeros(np.array(lengths, np.int64)), tags, True)

    def learn(self) -> Task:
        forms, _, tags, _ = self.examples("train")
        assert tags is not None
        counts = collections.Counter(part for form in forms for part in parts(form))
        vocabulary = [
            *UNKNOWN,
            *sorted(part for part, n in counts.items() if n > 1 or part.startswith("word=")),
        ]
        return Task(
            "Conllu",
            "each step",
            "sums of ids",
            len(vocabulary),
            distinct(tags),
            {"vocabulary": vocabulary},
        )

    def encode(self, steps: np.ndarray, task: Task, path: Path) -> np.ndarray:
        ids = {part: i for i, part in enumerate(task.coding["vocabulary"])}
        known = {
            form: [ids.get(part, unknown) for unknown, part in enumerate(parts(form))]
            for form in set(steps)
        }
        return np.array([known[form] for form in steps], np.int64)

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        clean = super().batches(split, task, rows)
        if split != "train" or not self.word_dropout:
            return clean
        words = self.encode(self.examples(split).steps, task, self.file(split))[:, 0]
        chances = self.word_dropout / (
            self.word_dropout + np.bincount(words, minlength=task.input_size)
        )

        def dropped(position: int) -> Batch:
            batch = clean.at(position)
            draws = np.random.default_rng([self.seed, position, 1]).random(batch.x.shape[:2])
            batch.x[..., 0].masked_fill_(
                torch.from_numpy(draws < chances[batch.x[..., 0].numpy()]), 0
            )
            return batch

        return Batches(clean.per_epoch, dropped)
