"""Token tagging from CoNLL-U files."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_line

from rnn_layer.training.data.decoding import decoded, is_utf8
from rnn_layer.training.data.examples import Examples, ExampleSource
from rnn_layer.training.data.loader import Batches
from rnn_layer.training.data.source import Keys, Split
from rnn_layer.training.task import Batch, Task
from rnn_layer.training.vocabulary import SpelledWordParts, WordParts

_WORD_LINE = re.compile(r"^ *\d+\t", re.MULTILINE)


def _as_conllu(sentences: str, vocabulary: WordParts) -> Iterator[str]:
    for sentence in filter(str.strip, sentences.split("\n")):
        yield f"# text = {' '.join(sentence.split())}"
        for number, word in enumerate(vocabulary.split(sentence), 1):
            yield "\t".join([str(number), word, *"_" * 8])
        yield ""


class Conllu(ExampleSource):
    """Sentences in CoNLL-U, with a tag for each word.

    Args:
        path: The file to train on, or to predict for. For that, it may have a plain sentence in
            each line.
        val_path: The file to validate on. Without one, a tenth of `path` is held out.
        test_path: The file to test on.
        column: The tags to learn.
        word_dropout: A word seen n times counts as unknown with chance d / (d + n) in training.
        batch_size: Sentences for each process.
        seed: For the order of the training sentences, and for word dropout.
        encoding: The encoding of files that are not UTF-8. Without one, it is detected.
        spelling: Also read a word's case, shape and beginnings, and let word dropout take each
            rare part of a word. This helps with unknown words, in a long run.
    """

    suffixes = ".conllu", ".conll"
    fixed_options = "column", "spelling"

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
        spelling: bool = False,
    ) -> None:
        super().__init__(path, val_path, test_path, batch_size)
        if not word_dropout >= 0:
            raise ValueError(f"word_dropout must not be negative, but got {word_dropout}")
        self.column, self.word_dropout, self.spelling = column, word_dropout, spelling
        self.seed, self.encoding = seed, encoding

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

    def _lines(self, path: Path, split: Split) -> list[str]:
        data = path.read_bytes()
        text = decoded(data, "utf-8" if is_utf8(data) else self.encoding, path)  # as is the format
        is_conllu = path.suffix.lower() in self.suffixes or _WORD_LINE.search(text)
        if split != "predict" or is_conllu:
            return text.removesuffix("\n").split("\n")
        vocabulary = self._task_in_use.inputs
        assert isinstance(vocabulary, WordParts)
        return list(_as_conllu(text, vocabulary))

    def read(self, path: Path, split: Split) -> Examples:
        lines, words, lengths = self._lines(path, split), [], [0]
        for number, line in enumerate(map(str.strip, lines), 1):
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
        legend = lines if split == "predict" else None
        return Examples(forms, np.trim_zeros(np.array(lengths, np.int64)), tags, True, legend)

    def keys(self) -> Keys:
        forms, lengths, *_ = self.part("predict")
        sentences = np.repeat(np.arange(len(lengths)), lengths) + 1
        return Keys(["sentence", "word"], zip(sentences, forms, strict=True))

    def tagged(self, tags: Iterable[list[str]]) -> Iterator[str]:
        """The lines of the file to predict for, with these tags for its sentences."""
        each = itertools.chain.from_iterable(tags)
        for line in self.part("predict").legend:
            fields = line.split("\t")
            if _WORD_LINE.match(line):
                fields[DEFAULT_FIELDS.index(self.column)] = next(each)
            yield "\t".join(fields) + "\n"

    def learn_inputs(self, steps: np.ndarray) -> WordParts:
        return (SpelledWordParts if self.spelling else WordParts).learn(steps)

    def augmented(self, clean: Batches, x: np.ndarray, task: Task) -> Batches:
        if not self.word_dropout:
            return clean
        parts = x.shape[1] if self.spelling else 1
        counts = np.bincount(x[:, :parts].ravel(), minlength=task.input_size)
        chances = self.word_dropout / (self.word_dropout + counts)

        def dropped(position: int) -> Batch:
            batch = clean.at(position)
            ids = np.asarray(batch.x[..., :parts])  # a view
            # One draw for a word, which so loses its rarest parts first, as an unknown word does.
            draws = np.random.default_rng([self.seed, position, 1]).random((*ids.shape[:2], 1))
            np.copyto(ids, np.arange(parts), where=draws < chances[ids])
            return batch

        return clean._replace(at=dropped)
