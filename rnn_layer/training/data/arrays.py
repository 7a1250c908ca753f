"""Sequences in a NumPy archive: time series, sensor data, trials."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from rnn_layer.training.data.examples import Examples, ExampleSource
from rnn_layer.training.data.source import Split
from rnn_layer.training.limits import memory, too_large
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.task import Encoder, Task
from rnn_layer.training.vocabulary import Vocabulary


def _array(archive: zipfile.ZipFile, member: str, name: str) -> np.ndarray:
    try:
        with archive.open(member) as file:
            is_first_version = npy.read_magic(file) == (1, 0)
            read_header = (
                npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            )
            shape, _, dtype = read_header(file)
            size = math.prod(shape) * dtype.itemsize
            if size <= memory():  # NumPy allocates whatever the header claims
                file.seek(0)
                return npy.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{name} must be a plain array of numbers or strings ({error})") from None
    raise too_large(size, f"{name}, of shape {shape},")


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise ValueError("it is not an .npz archive") from None
    arrays = {}
    with archive:
        stored = {member: member.removesuffix(".npy") for member in archive.namelist()}
        for member, spelling in stored.items():
            if (name := spelling.lower()) in arrays:
                raise ValueError(f"it has two arrays called {name}, in different letter case")
            if name in ("x", "y", "lengths"):
                arrays[name] = _array(archive, member, spelling)
    if "x" not in arrays:
        raise ValueError(f"it has no array called x, only {list(stored.values())}")
    return arrays


def _whole_numbers(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and (np.isfinite(values) & (values == values.round())).all():
        return values.astype(np.int64)
    if values.dtype.kind not in "biu":
        raise ValueError(
            f"{name} must hold whole numbers, but has other values of dtype {values.dtype}"
        )
    return values


def _examples(
    x: np.ndarray, y: np.ndarray | None = None, lengths: np.ndarray | None = None
) -> Examples:
    are_ids = x.ndim == 2 and x.dtype.kind in "iu"
    if not x.size or not (are_ids or (x.ndim == 3 and x.dtype.kind in "biuf")):
        raise ValueError(
            f"x must be numbers (N, T, I) or integer ids (N, T), but is {x.dtype} {x.shape}"
        )
    count, steps = x.shape[:2]
    lengths = (
        np.full(count, steps)
        if lengths is None
        else _whole_numbers("lengths", lengths).astype(np.int64)
    )
    if lengths.shape != (count,):
        raise ValueError(f"lengths must have shape ({count},) to match x, but has {lengths.shape}")
    if (wrong := np.flatnonzero((lengths < 1) | (lengths > steps))).size:
        raise ValueError(
            f"lengths[{wrong[0]}] is {lengths[wrong[0]]}, but must be from 1 to {steps}"
        )
    real = np.arange(steps) < lengths[:, None]
    if not are_ids and (places := np.argwhere(~np.isfinite(x) & real[..., None])).size:
        raise ValueError(
            f"x{places[0].tolist()} is {x[tuple(places[0])]}, but features must be finite, not "
            "NaN or inf"
        )
    kept = x[real]
    if not are_ids:
        is_narrow = np.can_cast(x.dtype, np.float32)
        kept = kept.astype(np.float32 if is_narrow else np.float64, copy=False)
    if y is None:
        return Examples(kept, lengths, None, False)
    y = y[:, 0] if y.shape == (count, 1) else y
    if y.shape not in ((count,), (count, steps)):
        raise ValueError(
            f"y must have shape ({count},) or ({count}, {steps}) to match x, but has {y.shape}"
        )
    labels = y[real] if y.ndim == 2 else y
    labels = np.char.decode(labels) if labels.dtype.kind == "S" else labels
    labels = labels if labels.dtype.kind == "U" else _whole_numbers("y", labels)
    return Examples(kept, lengths, labels, y.ndim == 2)


class Arrays(ExampleSource):
    """An .npz with x (N, T, I) or ids (N, T), labels y (N,) or (N, T), and optional lengths (N,).

    Args:
        path: The archive to train on, or to predict for.
        val_path: The archive to validate on. Without one, a tenth of `path` is held out.
        test_path: The archive to test on.
        batch_size: Sequences for each process.
        seed: For the order of the training sequences.
    """

    suffixes = ".npz", ".npy"

    def __init__(
        self,
        path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        batch_size: int = 32,
        seed: int = 0,
    ) -> None:
        super().__init__(path, val_path, test_path, batch_size)
        self.seed = seed

    def read(self, path: Path) -> Examples:
        try:
            return _examples(**_load(path))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def learn_inputs(self, steps: np.ndarray) -> Encoder:
        if steps.ndim == 2:
            return Scaler.learn(steps)
        return Vocabulary([None, *np.unique(steps).tolist()])  # 0 is all that training did not see

    def encoded(self, steps: np.ndarray, split: Split, task: Task) -> np.ndarray:
        wanted = f"{task.input_size} features" if isinstance(task.inputs, Scaler) else "ids"
        found = "ids" if steps.ndim == 1 else f"{steps.shape[1]} features"
        if found != wanted:
            raise ValueError(
                f"{self.file_name(split)}: x has {found}, but the training data has {wanted}"
            )
        return super().encoded(steps, split, task)
