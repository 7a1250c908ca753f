"""Batches from the texts and arrays that a program hands to `SequenceModel.predict`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rnn_layer.training.data.examples import Examples, unlabelled_batches
from rnn_layer.training.data.tables.rows import carried_forward
from rnn_layer.training.objectives import Numbers, RunningText
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.task import Batch, Task
from rnn_layer.training.vocabulary import TextVocabulary, WordParts, normalised

ROWS = 64  # sequences in a batch


def _reads_labels(task: Task) -> bool:
    return bool(task.objective.horizon) and not isinstance(task.objective, Numbers)


def _width(task: Task) -> int:
    """Of a raw step. A past label is one value, however many inputs it becomes."""
    return task.feature_count + 1 if _reads_labels(task) else task.input_size


def _features(sequence: Any, task: Task, scaler: Scaler) -> np.ndarray:
    objective, count, width = task.objective, task.feature_count, _width(task)
    reads_labels = _reads_labels(task)
    steps = np.asarray(sequence, object if reads_labels else np.float64)
    steps = steps[:, None] if steps.ndim == 1 else steps
    if steps.shape[1:] != (width,):
        raise ValueError(f"a sequence must have shape (T, {width}), but has {np.shape(sequence)}")
    features = steps[:, :count].astype(np.float64, copy=False)
    if not np.isfinite(features).all():
        raise ValueError("features must be finite, not NaN or inf")
    if not (objective.horizon and task.columns and (window := task.columns.window)):
        return features
    if len(steps) < window:
        raise ValueError(f"a forecast reads {window:,} rows, but got {len(steps):,}")
    past = carried_forward(steps[:, count] if reads_labels else steps[:, count:], np.array([1]))
    last = [features[-window:], objective.as_features(past[-window:])]
    return scaler.with_means_in_gaps(np.hstack(last))


def _encoded(sequence: Any, task: Task) -> np.ndarray:
    encoder = task.inputs
    if isinstance(encoder, Scaler):
        return _features(sequence, task, encoder)
    if isinstance(encoder, WordParts):
        if isinstance(sequence, str):
            return encoder.encode(encoder.split(normalised(sequence)))
        return encoder.encode(list(map(normalised, sequence)))
    if not isinstance(encoder, TextVocabulary):
        return encoder.encode(list(sequence) if isinstance(sequence, str) else sequence)
    if not isinstance(sequence, str):
        raise ValueError(f"this model reads texts, but got a {type(sequence).__name__}")
    text = normalised(sequence)
    return encoder.encode(text if isinstance(task.objective, RunningText) else text.strip())


def _is_single(inputs: Any, task: Task) -> bool:
    if isinstance(inputs, str) or not len(inputs):
        return isinstance(inputs, str)
    step = next(iter(inputs))
    if isinstance(task.inputs, Scaler):
        return np.shape(step) in ((), (_width(task),))
    return not isinstance(step, str) and np.ndim(step) == 0


def batches(inputs: Any, task: Task) -> tuple[Iterator[Batch], bool]:
    """The batches, and whether `inputs` was one text or sequence and no list of them."""
    if hasattr(inputs, "__array__"):  # a tensor, or a data frame, which would iterate by columns
        inputs = (
            inputs.numpy(force=True) if isinstance(inputs, torch.Tensor) else np.asarray(inputs)
        )
    is_single = _is_single(inputs, task)
    sequences = [_encoded(each, task) for each in ([inputs] if is_single else inputs)]
    if not sequences:
        return iter(()), False
    lengths = np.array(list(map(len, sequences)))
    if not lengths.all():
        raise ValueError(f"sequence {lengths.argmin()} is empty")
    rows = 1 if isinstance(task.objective, RunningText) else ROWS  # whose batch is one sequence
    found = unlabelled_batches(Examples(np.concatenate(sequences), lengths, None, False), rows)
    return map(found.at, range(found.per_epoch)), is_single
