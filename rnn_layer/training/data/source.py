"""The base of all data sources: splits, ranks and a place in the data that can be resumed."""

import functools
import logging
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import charset_normalizer
from pytorch_lightning import LightningDataModule

from rnn_layer import checks
from rnn_layer.training.task import IGNORED, Batch, Task

_log = logging.getLogger(__name__)

Split = Literal["train", "val", "test", "predict"]


class Batches(NamedTuple):
    per_epoch: int
    at: Callable[[int], Batch]  # takes a position, which in training runs on through the epochs


class Loader:
    """One rank's rows of each batch. A batch depends on its position alone, for exact resumes."""

    def __init__(self, batches: Batches, rank: int, ranks: int, restarts: bool) -> None:
        self.batches, self.rank, self.ranks, self.restarts = batches, rank, ranks, restarts
        self.position = 0

    def __len__(self) -> int:
        return self.batches.per_epoch

    def __iter__(self) -> Iterator[Batch]:
        if self.restarts:
            self.position = 0
        for _ in range(len(self)):
            self.position += 1
            yield self._own_rows(self.batches.at(self.position - 1))

    def _own_rows(self, batch: Batch) -> Batch:
        if self.ranks == 1:
            return batch
        x, targets, lengths, continues = batch
        # A rank with no row of its own must still take part, so it gets one with no targets.
        idle = self.rank >= x.shape[1]
        rows = slice(1) if idle else slice(self.rank, None, self.ranks)
        targets = targets[..., rows].clone().fill_(IGNORED) if idle else targets[..., rows]
        return Batch(x[:, rows], targets, None if lengths is None else lengths[rows], continues)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


class Source(LightningDataModule):
    def __init__(self, batch_size: int) -> None:
        super().__init__()
        checks.require_positive_int("batch_size", batch_size)
        self.batch_size = batch_size

    @functools.cached_property
    def task(self) -> Task:
        """The sizes, vocabulary and scaling that the training split gives."""
        return self.learn()

    def learn(self) -> Task:
        raise NotImplementedError

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        """Batches of `rows` sequences, for all ranks together, encoded as `task` says."""
        raise NotImplementedError

    def _loader(self, split: Split) -> Loader:
        trainer = self.trainer
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        # A restored model's vocabulary holds, whatever the files now contain.
        task = getattr(trainer and trainer.lightning_module, "task", None) or self.task
        if task.source != type(self).__name__:
            raise ValueError(
                f"the model was trained on {task.source} data, but got {type(self).__name__}"
            )
        rows = self.batch_size * (ranks if split == "train" else 1)
        return Loader(self.batches(split, task, rows), rank, ranks, restarts=split != "train")

    def train_dataloader(self) -> Loader:
        return self._loader("train")

    def val_dataloader(self) -> Loader:
        return self._loader("val")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("predict")


class FileSource(Source):
    def __init__(
        self,
        path: str | Path | None,
        val_path: str | Path | None,
        test_path: str | Path | None,
        batch_size: int,
    ) -> None:
        super().__init__(batch_size)
        self.path, self.val_path, self.test_path = path, val_path, test_path

    def holds_out(self, split: Split) -> bool:
        """The split is a part of `path`, because no validation file was given."""
        return split in ("train", "val") and self.val_path is None

    def file(self, split: Split) -> Path:
        has_own_file = split == "test" or (split == "val" and self.val_path)
        name = f"{split}_path" if has_own_file else "path"
        if getattr(self, name) is None:
            raise ValueError(f"there is no {split} data: give --data.{name}")
        path = Path(getattr(self, name)).expanduser()
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} is a folder, not a file" if path.is_dir() else f"{path} does not exist"
            )
        if not path.stat().st_size:
            raise ValueError(f"{path} is empty")
        return path


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, normalised, and with no byte-order mark."""
    if encoding is None:
        # Not preemptive: a text that mentions an encoding has not declared one.
        match = charset_normalizer.from_path(path, preemptive_behaviour=False).best()
        if match is None:
            raise ValueError(f"{path} does not look like text: if it is, give --data.encoding")
        text = str(match)
        if not match.encoding.startswith(("ascii", "utf")):  # such encodings are easily confused
            _log.warning(
                "Reading %s as %s, which is a guess: give --data.encoding to be sure",
                path,
                match.encoding,
            )
    else:
        try:
            text = path.read_text(encoding)
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"{path} cannot be read as {encoding}: {error}") from None
    return normalised(text.removeprefix("\ufeff"))


def normalised(text: str) -> str:
    """One spelling for line ends and for accented letters."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
