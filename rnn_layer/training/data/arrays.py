"""Sequences in a NumPy archive: time series, sensor data, trials."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from rnn_layer.training.data.examples import Examples, ExampleSource, distinct, look_up
from rnn_layer.training.task import Task


def _load(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an .npz archive")
    arrays = {}
    with np.load(path, allow_pickle=False) as archive:
        for stored in archive.files:
            name = stored.lower()
            if name in arrays:
                raise ValueError(f"it has two arrays called {name}, in different letter case")
            if name in ("x", "y", "lengths"):
                try:
                    arrays[name] = archive[stored]
                except (ValueError, zipfile.BadZipFile, zlib.error) as error:
                    raise ValueError(
                        f"{stored} must be a plain array of numbers or strings ({error})"
                    ) from None
        if "x" not in arrays:
            raise ValueError(f"it has no array called x, only {archive.files}")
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
    if y is None:
        return Examples(x[real], lengths, None, False)
    y = y[:, 0] if y.shape == (count, 1) else y
    if y.shape not in ((count,), (count, steps)):
        raise ValueError(
            f"y must have shape ({count},) or ({count}, {steps}) to match x, but has {y.shape}"
        )
    labels = y[real] if y.ndim == 2 else y
    labels = np.char.decode(labels) if labels.dtype.kind == "S" else labels
    return Examples(
        x[real],
        lengths,
        labels if labels.dtype.kind == "U" else _whole_numbers("y", labels),
        y.ndim == 2,
    )


class Arrays(ExampleSource):
    """An .npz with x (N, T, I) or ids (N, T), labels y (N,) or (N, T), and optional lengths (N,).

    Args:
        path: The archive to train on, or to predict for.
        val_path: The archive to validate on. Without one, a tenth of `path` is held out.
        test_path: The archive to test on.
        batch_size: Sequences for each process.
        seed: For the order of the training sequences.
    """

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

    def learn(self) -> Task:
        steps, _, labels, per_step = self.examples("train")
        assert labels is not None
        task = Task(
            "Arrays", "each step" if per_step else "sequence", "ids", 0, distinct(labels), {}
        )
        if steps.ndim == 1:
            vocabulary = [None, *distinct(steps)]  # id 0 stands for all that training did not see
            return task._replace(input_size=len(vocabulary), coding={"vocabulary": vocabulary})
        mean, std = steps.mean(0, dtype=np.float64), steps.std(0, dtype=np.float64)
        std[steps.min(0) == steps.max(0)] = 1
        return task._replace(
            inputs="floats",
            input_size=len(mean),
            coding={"mean": mean.tolist(), "std": std.tolist()},
        )

    def encode(self, steps: np.ndarray, task: Task, path: Path) -> np.ndarray:
        if steps.shape[1:] != (() if task.inputs == "ids" else (task.input_size,)):
            wanted = "ids" if task.inputs == "ids" else f"{task.input_size} features"
            found = "ids" if steps.ndim == 1 else f"{steps.shape[1]} features"
            raise ValueError(f"{path}: x has {found}, but the training data has {wanted}")
        if task.inputs == "ids":
            return look_up(steps, task.coding["vocabulary"], 0)
        return ((steps - np.array(task.coding["mean"])) / task.coding["std"]).astype(np.float32)
