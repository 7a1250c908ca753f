"""Reading a checkpoint: without running code from it, whole, and in today's format."""

import os
import zipfile
from typing import Any

import fsspec
import torch

from rnn_layer.training import format_1
from rnn_layer.training.task import Task, from_plain

VERSION = 2
_LIGHTNINGS = {"state_dict": dict, "hyper_parameters": dict, "global_step": int, "loops": dict}
_OURS = {"task": dict, "origin": dict | None, "settings": dict, "ranks": list, "metrics": dict}


def _open(path: str | os.PathLike) -> Any:
    filesystem, inner = fsspec.url_to_fs(os.fspath(path))
    if not filesystem.isfile(inner):
        raise FileNotFoundError(f"there is no checkpoint file {path}")
    return filesystem.open(inner, "rb")


def _unreadable(path: str | os.PathLike, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged, or is not a checkpoint ({type(error).__name__})")


def require_undamaged(path: str | os.PathLike) -> None:
    """A checkpoint is a zip archive, whose checksums `torch.load` does not look at."""
    with _open(path) as file:
        try:
            damaged = zipfile.ZipFile(file).testzip()
        except Exception as error:  # a damaged header can raise almost anything
            raise _unreadable(path, error) from None
    if damaged is not None:
        raise ValueError(f"{path} is damaged: its part {damaged!r} has a wrong checksum")


def upgrade(checkpoint: Any, name: object = "the file") -> dict[str, Any]:
    """Bring a loaded checkpoint to today's format, in place, and return `SequenceModel`'s part."""
    try:
        ours = checkpoint["rnn_layer"] if isinstance(checkpoint, dict) else {}
        if (found := int(ours["format"])) <= VERSION:
            if found == 1:
                format_1.upgrade(checkpoint)
            parts = (checkpoint, _LIGHTNINGS), (ours, _OURS)
            typed = [
                isinstance(part[key], kind) for part, keys in parts for key, kind in keys.items()
            ]
            from_plain(ours["origin"])
            if not (all(typed) and isinstance(from_plain(ours["task"]), Task)):
                raise TypeError
            return ours
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ValueError(f"{name} is not a checkpoint of rnn-layer") from None
    raise ValueError(
        f"{name} has format {found}, but this release reads up to {VERSION}: upgrade rnn-layer"
    )


def read(path: str | os.PathLike) -> dict[str, Any]:
    require_undamaged(path)
    with _open(path) as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch.load has no error type of its own
            raise _unreadable(path, error) from None
    upgrade(checkpoint, path)
    return checkpoint
