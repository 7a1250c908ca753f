"""Encoders that turn tokens into ids: single values, running text, and the parts of words."""

import collections
import functools
import io
import itertools
import re
import string
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

Unit = Literal["characters", "words"]

PIECE = 1 << 20  # characters at a time, so that a large text is never a list of words
_WORD = re.compile(r"\S+|\n")
_PUNCTUATION = re.escape(string.punctuation) + "¡¿«»\u2010-\u2027\u3001\u3002"
_WORD_OR_MARK = re.compile(rf"[^\s{_PUNCTUATION}]+|\S")
_CLITIC = re.compile(r"(?<=\w)(?=n['’]t$)|(?<=\w)(?=['’]\w+$)", re.IGNORECASE)
_SPACE = re.compile(r"\s|$")


@dataclass(frozen=True)
class Vocabulary:
    """A token's id is its place in `tokens`."""

    tokens: list[Any]
    step_shape: ClassVar[tuple[int, ...]] = ()  # of the ids of one step

    def __len__(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def ids(self) -> dict[Any, int]:
        return {token: i for i, token in enumerate(self.tokens)}

    def encode(self, values: Any) -> np.ndarray:
        """The ids of an array of tokens, in its shape. One that is not known gets 0."""
        values = np.asarray(values)
        return self._look_up(values.ravel().tolist(), np.int64).reshape(values.shape)

    def decode(self, ids: Iterable[int]) -> list[Any]:
        return [self.tokens[i] for i in ids]

    def extended(self, new: "Vocabulary") -> Self:
        """With the tokens that only `new` has at the end, so that no id changes."""
        added = [token for token in new.tokens if token not in self.ids]
        return replace(self, tokens=self.tokens + added)

    def _look_up(self, tokens: Iterable[Any], dtype: type) -> np.ndarray:
        return np.fromiter(map(self.ids.get, tokens, itertools.repeat(0)), dtype)

    def metadata(self) -> dict[str, Any]:
        """What a program without this library needs in order to encode."""
        return {"vocabulary": self.tokens}

    def __str__(self) -> str:
        return f"ids, from a vocabulary of {len(self):,}"


@dataclass(frozen=True)
class TextVocabulary(Vocabulary):
    """The characters or words of running text. A line end is a word of its own."""

    unit: Unit
    UNKNOWN: ClassVar = {"characters": "\ufffd", "words": "<unk>"}  # always id 0

    @classmethod
    def learn(cls, text: str, unit: Unit, most: int) -> Self:
        counts: collections.Counter[str] = collections.Counter()
        for piece in _pieces(text, unit):
            if unit == "words":
                counts.update(_WORD.findall(piece))
            else:
                tally = np.bincount(_code_points(piece))
                counts.update({chr(point): int(tally[point]) for point in np.flatnonzero(tally)})
        return cls._of_commonest(counts, unit, most)

    @classmethod
    def _of_commonest(cls, counts: dict[str, int], unit: Unit, most: int) -> Self:
        counts.pop(cls.UNKNOWN[unit], None)
        common = sorted(counts, key=lambda token: (-counts[token], token))
        return cls([cls.UNKNOWN[unit], *common[: most - 1]], unit)

    def encode(self, values: str) -> np.ndarray:
        """The ids of a `normalised` text's tokens, in the narrowest dtype that holds them."""
        dtype, pieces = np.int16 if len(self) < 1 << 15 else np.int32, _pieces(values, self.unit)
        if self.unit == "words":
            parts = [self._look_up(_WORD.findall(piece), dtype) for piece in pieces]
        else:
            table = np.zeros(sys.maxunicode + 1, dtype)
            table[[ord(token) for token in self.tokens]] = range(len(self))
            parts = [table[_code_points(piece)] for piece in pieces]
        return np.concatenate([np.empty(0, dtype), *parts])

    def continuation(self, prompt: str, ids: Iterable[int]) -> str:
        """The prompt followed by these tokens, as text."""
        tokens = self.decode(ids)
        if self.unit == "characters":
            return prompt + "".join(tokens)
        pairs = zip([prompt[-1:] or "\n", *tokens], tokens, strict=False)
        return prompt + "".join(
            token if before.isspace() or token == "\n" else f" {token}" for before, token in pairs
        )

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"unit": self.unit}

    def __str__(self) -> str:
        return f"{self.unit}, from a vocabulary of {len(self):,}"


@dataclass(frozen=True)
class RowVocabulary(TextVocabulary):
    """Of separate texts to label. Their words are in lower case, and each mark is one."""

    @staticmethod
    def _words(text: str) -> list[str]:
        return _WORD_OR_MARK.findall(text.lower())

    @classmethod
    def learn_rows(cls, texts: np.ndarray, unit: Unit | None, most: int) -> Self:
        if unit is None:
            gaps = sum(text.count(" ") for text in texts)
            unit = "words" if gaps >= 3 * len(texts) else "characters"
        if unit == "characters":
            return cls.learn(_joined(texts), unit, most)
        counts = collections.Counter(itertools.chain.from_iterable(map(cls._words, texts)))
        # The words that come only once teach the model what to make of an unknown one.
        return cls._of_commonest({word: n for word, n in counts.items() if n > 1}, unit, most)

    def encode_rows(self, texts: Sequence[str] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts, end to end, and their lengths. An empty one is an unknown token."""
        blank = self.UNKNOWN["characters"]
        if self.unit == "characters":
            ids = super().encode(_joined(text or blank for text in texts))
            return ids, np.fromiter(map(len, texts), np.int64).clip(1)
        lengths = []

        def words() -> Iterator[str]:
            for text in texts:
                lengths.append(len(found := self._words(text) or [blank]))
                yield from found

        return self._look_up(words(), np.int32), np.array(lengths)

    def encode(self, values: str) -> np.ndarray:
        return self.encode_rows([values])[0]


@dataclass(frozen=True)
class WordParts(Vocabulary):
    """A word is six ids, whose embeddings are summed: itself, four endings and its first letter."""

    UNKNOWN: ClassVar = ["word=", "last1=", "last2=", "last3=", "last4=", "first="]  # ids 0 to 5
    step_shape = (len(UNKNOWN),)

    @staticmethod
    def parts(word: str) -> list[str]:
        lower = word.lower()
        endings = [f"last{n}={lower[-n:]}" for n in range(1, 5)]
        return [f"word={lower}", *endings, f"first={word[0]}"]

    @classmethod
    def learn(cls, words: Iterable[str]) -> Self:
        counts = collections.Counter(part for word in words for part in cls.parts(word))
        kept = (part for part, count in counts.items() if count > 1 or part.startswith("word="))
        return cls([*cls.UNKNOWN, *sorted(kept)])

    def encode(self, values: Any) -> np.ndarray:
        """The ids (N, parts) of N words."""
        known = {
            word: [self.ids.get(part, unknown) for unknown, part in enumerate(self.parts(word))]
            for word in set(values)
        }
        return np.array([known[word] for word in values], np.int64)

    def _knows(self, word: str) -> bool:
        return self.parts(word)[0] in self.ids

    def split(self, sentence: str) -> list[str]:
        """Its words: at spaces, and where that gives no known word, at marks and known clitics."""
        words: list[str] = []
        for chunk in sentence.split():
            after: list[str] = []
            while len(chunk) > 1 and not self._knows(chunk):
                if _is_mark(chunk[0]):
                    words.append(chunk[0])
                    chunk = chunk[1:]
                elif _is_mark(chunk[-1]):
                    after.insert(0, chunk[-1])
                    chunk = chunk[:-1]
                elif (gap := _CLITIC.search(chunk)) and self._knows(chunk[gap.end() :]):
                    after.insert(0, chunk[gap.end() :])
                    chunk = chunk[: gap.end()]
                else:
                    break
            words += [chunk, *after]
        return words

    def __str__(self) -> str:
        return f"words, from a vocabulary of {len(self):,} words and parts of words"


@dataclass(frozen=True)
class SpelledWordParts(WordParts):
    """Seven more: the word as written, its shape, a longer ending and four beginnings.

    The shape of "Covid-19" is Xxx-99.
    """

    UNKNOWN: ClassVar = [
        *WordParts.UNKNOWN, "cased=", "shape=", "last5=", "first2=", "first3=", "first4=", "first5="
    ]  # fmt: skip
    step_shape = (len(UNKNOWN),)

    @staticmethod
    def parts(word: str) -> list[str]:
        kinds = (
            "X" if c.isupper() else "x" if c.isalpha() else "9" if c.isdigit() else c for c in word
        )
        shape = re.sub(r"(.)\1+", r"\1\1", "".join(kinds))[:8]
        lower = word.lower()
        ends = [f"last5={lower[-5:]}", *(f"first{n}={lower[:n]}" for n in range(2, 6))]
        return [*WordParts.parts(word), f"cased={word}", f"shape={shape}", *ends]


def _joined(texts: Iterable[str]) -> str:
    """`str.join` would first hold them all."""
    whole = io.StringIO()
    whole.writelines(texts)
    return whole.getvalue()


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def normalised(text: str) -> str:
    """One spelling for line ends and for accented letters."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def boundary(text: str, start: int, unit: Unit) -> int:
    """The first place from `start` on that splits no token."""
    space = _SPACE.search(text, start) if unit == "words" else None
    return space.start() if space else min(start, len(text))


def _pieces(text: str, unit: Unit) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = boundary(text, start + PIECE, unit)
        yield text[start:stop]
        start = stop


def tokens_of(text: str, unit: Unit) -> Iterable[str]:
    return text if unit == "characters" else (word[0] for word in _WORD.finditer(text))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.int32)
