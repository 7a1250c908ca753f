"""Running text, for next-token prediction by truncated BPTT."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch

from rnn_layer import checks
from rnn_layer.training.data.decoding import decoded
from rnn_layer.training.data.file_source import FileSource
from rnn_layer.training.data.loader import Batches
from rnn_layer.training.data.source import Keys, Split
from rnn_layer.training.data.streams import streams
from rnn_layer.training.objectives import RunningText
from rnn_layer.training.task import Amount, Task
from rnn_layer.training.vocabulary import PIECE, TextVocabulary, Unit, boundary, tokens_of


class Text(FileSource[str]):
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

    fixed_options = "unit", "vocabulary_size"

    def __init__(
        self,
        path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        unit: Unit = "characters",
        vocabulary_size: int = 10_000,
        window: int = 64,
        batch_size: int = 32,
        encoding: str | None = None,
    ) -> None:
        super().__init__(path, val_path, test_path, batch_size)
        checks.require_positive_int("window", window)
        if vocabulary_size < 2:
            raise ValueError(f"vocabulary_size must be at least 2, but got {vocabulary_size}")
        self.unit, self.vocabulary_size = unit, vocabulary_size
        self.window, self.encoding = window, encoding

    def _is_reference(self, split: Split) -> bool:
        return self.location(split) is None and split in ("train", "val")

    def file_name(self, split: Split) -> str:
        return "the Python reference" if self._is_reference(split) else super().file_name(split)

    def whole(self, split: Split) -> str:
        return "\n".join(topics.values()) if self._is_reference(split) else super().whole(split)

    def read(self, path: Path, split: Split) -> str:
        return decoded(path.read_bytes(), self.encoding, path)

    def essence(self, content: str) -> Iterator[bytes]:
        for start in range(0, len(content), PIECE):
            yield content[start : start + PIECE].encode("utf-8", "surrogatepass")

    @property
    def _unit(self) -> Unit:
        """A trained model's, if there is one."""
        vocabulary = self._of_model("text_vocabulary")
        return self.unit if vocabulary is None else vocabulary.unit

    def divide(self, content: str, held: bool, name: str) -> str:
        cut = boundary(content, len(content) * 9 // 10, self._unit)
        return content[cut:] if held else content[:cut]

    def learn_from(self, content: str) -> Task:
        vocabulary = TextVocabulary.learn(content, self._unit, self.vocabulary_size)
        return Task(type(self).__name__, vocabulary, RunningText(vocabulary, "next token"))

    def amount(self) -> Amount:
        each = tokens_of(self.part("train"), self._unit)
        tokens = len(each) if isinstance(each, str) else sum(1 for _ in each)
        return Amount(tokens, tokens / (self.batch_size * self.window))

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        vocabulary, unit = task.inputs, self._unit
        assert isinstance(vocabulary, TextVocabulary)
        # A line end goes first, so that the first real token is a target too.
        texts = "\n", self.part(split)
        ids = torch.cat([torch.from_numpy(vocabulary.encode(text)) for text in texts])
        tokens, needed = len(ids) - 1, rows * self.window if split == "train" else 1
        if tokens < needed:
            advice = ": lower --data.batch_size or --data.window" if split == "train" else ""
            raise ValueError(
                f"{self.file_name(split)} is too short: its {split} part has {tokens} {unit} and "
                f"needs {needed}{advice}"
            )
        if split == "predict":  # one stream, and a prediction after each token
            ids, rows = torch.cat([ids[1:], ids[:1]]), 1
        elif split != "train":  # each stream starts cold, so few are short
            rows = min(rows, -(-tokens // (4 * self.window)))
        length = tokens // rows if split == "train" else -(-tokens // rows)
        return streams(ids[:-1], ids[1:], rows, length, self.window, f"{tokens:,} {unit}")

    def keys(self) -> Keys:
        return Keys(["after"], zip(tokens_of(self.part("predict"), self._unit)))
