"""Sources that read files: which file a split is, and which part of it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from rnn_layer.training import format_1
from rnn_layer.training.data.source import Source, Split
from rnn_layer.training.files import absolute
from rnn_layer.training.limits import require_memory
from rnn_layer.training.task import Origin, Task

Content = TypeVar("Content")
Location = str | Path | None
_FINE_TUNE = "start a new run from these weights, with fit --init_from"


class _File(NamedTuple, Generic[Content]):
    content: Content
    fingerprint: str


def existing(location: str | Path) -> Path:
    path = Path(location).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is a folder, not a file" if path.is_dir() else f"{path} does not exist"
        )
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty")
    require_memory(path.stat().st_size, f"reading {path}")
    return path


class FileSource(Source, Generic[Content]):
    """A file is scored whole, except the one that was trained on: of that, the held-out part."""

    def __init__(
        self, path: Location, val_path: Location, test_path: Location, batch_size: int
    ) -> None:
        super().__init__(batch_size)
        self.path, self.val_path, self.test_path = path, val_path, test_path
        self._files: dict[tuple[str, bool], _File[Content]] = {}

    def read(self, path: Path, split: Split) -> Content:
        raise NotImplementedError

    def essence(self, content: Content) -> Iterable[bytes]:
        """The bytes to fingerprint, which must not depend on how the file was saved."""
        raise NotImplementedError

    def divide(self, content: Content, held: bool, name: str) -> Content:
        """The part that is held out for validation, or the rest."""
        raise NotImplementedError

    def learn_from(self, content: Content) -> Task:
        raise NotImplementedError

    def learn(self) -> Task:
        return self.learn_from(self.part("train"))

    def settled_task(self, split: Split) -> Task | None:
        """The task by which to read a split, unless it is yet to be learnt from that one."""
        return self._task_in_use if split != "train" or self._of_model("task") else None

    def _option(self, split: Split) -> str:
        has_own_file = split == "test" or (split == "val" and self.val_path is not None)
        return f"{split}_path" if has_own_file else "path"

    def location(self, split: Split) -> Location:
        return getattr(self, self._option(split))

    def file_name(self, split: Split) -> str:
        return str(self.location(split))

    def whole(self, split: Split) -> Content:
        location = self.location(split)
        if location is None:
            raise ValueError(f"there is no {split} data: give --data.{self._option(split)}")
        return self.read(existing(location), split)

    def _file(self, split: Split) -> _File[Content]:
        # A file is read more leniently to predict for it.
        if (key := (self.file_name(split), split == "predict")) not in self._files:
            content, digest = self.whole(split), hashlib.sha256()
            for piece in self.essence(content):
                digest.update(piece)
            self._files[key] = _File(content, digest.hexdigest())
        return self._files[key]

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._files.clear()

    def _absolute(self, split: Split) -> str | None:
        location = self.location(split)
        return None if location is None else absolute(location)

    def origin(self) -> Origin:
        fingerprint = self._file("train").fingerprint
        return Origin(self._absolute("train"), fingerprint, self.holds_out("train"))

    def _held_out_by(self, origin: Origin) -> bool:
        return self.holds_out("train") if origin.held_out is None else origin.held_out

    def _teaches_the_same(self, content: Content, origin: Origin) -> bool:
        """What stands in for a fingerprint in format 1."""
        try:
            trained = self.divide(content, False, "") if self._held_out_by(origin) else content
            relearnt = self.learn_from(trained)
        except ValueError:  # nothing could have been trained on it
            return False
        return format_1.same_encoder(self._task_in_use.inputs, relearnt.inputs)

    def _was_trained_on(self, split: Split, origin: Origin) -> bool:
        content, fingerprint = self._file(split)
        has_its_path = self._absolute(split) == (origin.path and absolute(origin.path))
        if origin.fingerprint is not None:
            same = fingerprint == origin.fingerprint
        else:  # a validation or test file may well have the same few tokens
            is_claimed = has_its_path or self.location(split) == self.path
            same = is_claimed and self._teaches_the_same(content, origin)
        if has_its_path and not same:
            raise ValueError(
                f"{self.file_name(split)} has changed since the model was trained on it, so its "
                f"examples can no longer be told from held-out ones: restore it, or {_FINE_TUNE}"
            )
        return same

    def require_resumable(self, origin: Origin | None) -> None:
        if origin is None:
            return
        name = self.file_name("train")
        if not self._was_trained_on("train", origin):
            raise ValueError(f"{name} is not the data that this run began on: {_FINE_TUNE}")
        if self.holds_out("train") and not self._held_out_by(origin):
            raise ValueError(f"this run has trained on all of {name}: give --data.val_path")
        self.inherited = origin.inherited

    def holds_out(self, split: Split) -> bool:
        """Whether the split is only a part of its file."""
        origin = self._of_model("origin")
        if split in ("val", "test") and origin is not None:
            return self._was_trained_on(split, origin) and self._held_out_by(origin)
        return split in ("train", "val") and self.val_path is None

    def part(self, split: Split) -> Content:
        content, name = self._file(split).content, self.file_name(split)
        return self.divide(content, split != "train", name) if self.holds_out(split) else content

    def describe(self, split: Split) -> str:
        name, origin = self.file_name(split), self._of_model("origin")
        if self.holds_out(split):
            return f"the {'training' if split == 'train' else 'held-out'} part of {name}"
        seen = split in ("val", "test") and origin and self._was_trained_on(split, origin)
        return f"{name}, which is the training data" if seen else name

    def fingerprint(self, split: Split) -> str:
        return f"{self._file(split).fingerprint} {self.holds_out(split)}"
