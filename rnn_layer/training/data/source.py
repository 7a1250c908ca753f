"""The base of all data sources."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NamedTuple

from pytorch_lightning import LightningDataModule

from rnn_layer import checks
from rnn_layer.training.data.loader import Batches, Loader
from rnn_layer.training.task import Amount, Origin, Task

Split = Literal["train", "val", "test", "predict"]


class Keys(NamedTuple):
    """The columns by which a reader can tell what each prediction is for."""

    names: list[str]
    rows: Iterable[tuple[Any, ...] | None]  # one for each target; None leaves that one out
    unanswered: Iterable[tuple[Any, ...]] = ()  # rows that come first, and have no prediction


class Source(LightningDataModule):
    """Reads data, and cuts it into batches. The task's encoders and objective do the encoding."""

    suffixes: ClassVar[tuple[str, ...]] = ()  # of the files for which the command picks this source
    fixed_options: ClassVar[tuple[str, ...]] = ()  # those that a trained model depends on
    writes_table: ClassVar = False  # its predictions always come with their keys

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        checks.require_positive_int("batch_size", batch_size)
        self.batch_size = batch_size
        self.parent: Task | None = None  # of the model whose weights the run starts from
        self.inherited: bytes | None = None  # see `Origin`
        self._batches: dict[tuple[Split, int, int], Batches] = {}

    def learn(self) -> Task:
        raise NotImplementedError

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        """Batches of `rows` sequences, for all ranks together."""
        raise NotImplementedError

    def describe(self, split: Split) -> str:
        """Where the split comes from, in words."""
        raise NotImplementedError

    def fingerprint(self, split: Split) -> str:
        """The same for the same content, wherever and however it was saved."""
        raise NotImplementedError

    def amount(self) -> Amount:
        return Amount()

    def keys(self) -> Keys | None:
        """Of the data to predict for. Without any, its sequences and steps are numbered."""
        return None

    def inherit(self, task: Task, origin: Origin | None) -> None:
        """Make the task an extension of a trained model's."""
        self.require_kind(task)
        self.parent = task
        vars(self).pop("task", None)
        self.teardown("fit")
        if origin is not None:
            self.inherited = (origin.inherited or b"") + (origin.trained or b"") or None

    def origin(self) -> Origin | None:
        """What a model that trains on this should remember of it."""
        return None

    def require_resumable(self, origin: Origin | None) -> None:
        """Refuse to go on with a run that began on other data."""

    @functools.cached_property
    def task(self) -> Task:
        """The sizes, vocabulary and scaling that the training split gives."""
        return self.learn() if self.parent is None else self.parent.extended(self.learn())

    def _of_model(self, name: str) -> Any:
        return getattr(self.trainer and self.trainer.lightning_module, name, None)

    @property
    def _task_in_use(self) -> Task:
        """A trained model's vocabulary holds, whatever the files now contain."""
        task = self._of_model("task") or self.task
        self.require_kind(task)
        return task

    @classmethod
    def require_kind(cls, task: Task) -> None:
        if task.source != cls.__name__:
            raise ValueError(f"the model was trained on {task.source} data, but got {cls.__name__}")

    def loader(self, split: Split) -> Loader:
        trainer, task = self.trainer, self._task_in_use
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        rows = self.batch_size * (ranks if split == "train" else 1)
        if (key := (split, rows, id(task))) not in self._batches:
            self._batches[key] = self.batches(split, task, rows)
        restarts = split != "train" or bool(getattr(trainer, "overfit_batches", 0))
        return Loader(self._batches[key], rank, ranks, restarts)

    def teardown(self, stage: str) -> None:
        self._batches.clear()

    def train_dataloader(self) -> Loader:
        return self.loader("train")

    def val_dataloader(self) -> Loader:
        return self.loader("val")

    def test_dataloader(self) -> Loader:
        return self.loader("test")

    def predict_dataloader(self) -> Loader:
        return self.loader("predict")
