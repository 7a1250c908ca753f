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
from rnn_layer.training.objectives import TargetType
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.scores import IGNORED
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


def _has_fractions(y: np.ndarray) -> bool:
    return y.dtype.kind == "f" and bool((y[np.isfinite(y)] % 1).any())


def _labels(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind in "SU":
        return np.char.decode(y) if y.dtype.kind == "S" else y
    return _whole_numbers("y", np.where(np.isnan(y), IGNORED, y) if y.dtype.kind == "f" else y)


def _numbers(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind not in "biuf" or np.isinf(y).any():
        raise ValueError("y must hold finite numbers, or NaN where there is no target")
    # -100 is the padding of labels, and among numbers it is one like any other.
    return y.reshape(len(y), -1).astype(np.float32 if y.dtype == np.float32 else np.float64)


def _targets(y: np.ndarray, real: np.ndarray, kind: TargetType | None) -> tuple[np.ndarray, bool]:
    """The targets of the real steps or of the sequences, and whether they are the former."""
    count, steps = real.shape
    y = y[:, 0] if y.shape[:2] == (count, 1) else y
    per_step = y.shape[:2] == real.shape and steps > 1
    if y.shape[:1] == (count,) and y.ndim <= 2 + per_step and y.size:
        targets = y[real] if per_step else y
        if kind == "numbers" or (kind is None and _has_fractions(targets)):
            return _numbers(targets), per_step
        if targets.ndim == 1:
            return _labels(targets), per_step
    raise ValueError(
        f"y must have shape ({count},) or ({count}, {steps}) to match x, but has {y.shape}; "
        "with target_type numbers, it may have one more axis"
    )


def _examples(
    kind: TargetType | None,
    x: np.ndarray,
    y: np.ndarray | None = None,
    lengths: np.ndarray | None = None,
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
    return Examples(kept, lengths, *_targets(y, real, kind))


class Arrays(ExampleSource):
    """An .npz with x (N, T, I) or ids (N, T), targets y (N,) or (N, T), and optional lengths (N,).

    Args:
        path: The archive to train on, or to predict for.
        val_path: The archive to validate on. Without one, a tenth of `path` is held out.
        test_path: The archive to test on.
        batch_size: Sequences for each process.
        seed: For the order of the training sequences.
        target_type: Without one, a y that has fractions is numbers, and any other is labels.
    """

    suffixes = ".npz", ".npy"
    fixed_options = ("target_type",)

    def __init__(
        self,
        path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        batch_size: int = 32,
        seed: int = 0,
        target_type: TargetType | None = None,
    ) -> None:
        super().__init__(path, val_path, test_path, batch_size)
        self.seed, self.target_type = seed, target_type

    def read(self, path: Path, split: Split) -> Examples:
        kind = self.settled_type(self.settled_task(split), ["y"])
        try:
            arrays = _load(path)
            if split == "predict":
                arrays.pop("y", None)
            return _examples(kind, **arrays)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def learn_inputs(self, steps: np.ndarray) -> Encoder:
        if steps.ndim == 2:
            return Scaler.learn(steps)
        return Vocabulary([None, *np.unique(steps).tolist()])  # 0 is all that training did not see

    def encoded(self, examples: Examples, split: Split, task: Task) -> Examples:
        steps = examples.steps
        wanted = f"{task.input_size} features" if isinstance(task.inputs, Scaler) else "ids"
        found = "ids" if steps.ndim == 1 else f"{steps.shape[1]} features"
        if found != wanted:
            raise ValueError(
                f"{self.file_name(split)}: x has {found}, but the training data has {wanted}"
            )
        return super().encoded(examples, split, task)
