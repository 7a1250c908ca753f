"""From a sheet's rows to examples: which columns, in which order, and what fills a gap."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rnn_layer.training.data.examples import Examples
from rnn_layer.training.data.tables.numerals import Numerals
from rnn_layer.training.data.tables.sheet import Sheet
from rnn_layer.training.data.tables.times import read_times
from rnn_layer.training.objectives import TargetType
from rnn_layer.training.task import Columns
from rnn_layer.training.wording import listed

_MISSING = "is a missing feature: give --data.fill true to repeat the value before it"


class Legend(NamedTuple):
    """What a table says of its examples, apart from their steps and targets."""

    columns: Columns
    ids: np.ndarray | None  # of each sequence
    times: np.ndarray | None  # of each row
    order: np.ndarray | None  # each row's place in the file, if that is not its place here
    first: int = 0  # the rows of a series before this one are read, but not scored


def with_features(numerals: Numerals, columns: Columns, finds: bool, forecasts: bool) -> Columns:
    """Those that were named, or if it `finds` them, the numeric columns with no other job."""
    sheet = numerals.sheet
    targets = set(map(sheet.column, columns.targets))
    taken = set(map(sheet.column, replace(columns, features=[]).names))
    if columns.text:
        return columns
    if finds:
        named = zip(sheet.names, sheet.cells, strict=True)
        free = [name for name, cell in named if name and cell not in taken]
        columns = replace(columns, features=list(filter(numerals.is_numeric, free)))
    features = [name for name in columns.features if sheet.column(name) not in targets]
    if features != columns.features and not forecasts:
        raise ValueError("the target cannot be a feature too, except for its past in a forecast")
    if not (features or forecasts):
        raise ValueError(
            f"{sheet.path} has no numeric column to be a feature, among {listed(sheet.names)}: "
            "give --data.text for a column of texts, or --data.horizon to forecast"
        )
    return replace(columns, features=features)


def target_type(numerals: Numerals, names: list[str], forecasts: bool) -> TargetType:
    """Fractions are numbers, strings are labels, and whole numbers are labels if they can be."""
    if len(names) > 1:
        return "numbers"
    (name,) = names
    is_number = numerals.is_numeric(name) and (forecasts or numerals.has_fractions(name))
    return "numbers" if is_number else "labels"


def read_targets(numerals: Numerals, names: list[str], kind: TargetType) -> np.ndarray:
    if kind == "numbers":
        return numerals.numbers(names)
    if len(names) > 1:
        raise ValueError("several targets must all be numbers: train a model for each label")
    return numerals.labels(names[0])


def read_texts(sheet: Sheet, name: str, fill: bool) -> np.ndarray:
    texts = sheet.texts(name)
    if not fill and (empty := texts == "").any():
        sheet.refuse(name, empty, "has no text: give --data.fill true to read it as unknown")
    return texts


def read_features(numerals: Numerals, names: list[str], fill: bool) -> np.ndarray:
    features = numerals.numbers(names)
    for name, column in zip(names, features.T, strict=True):
        if not fill and np.isnan(column).any():
            numerals.sheet.refuse(name, np.isnan(column), _MISSING)
    return features


def arranged(
    numerals: Numerals, columns: Columns, time_format: str | None
) -> tuple[Legend, np.ndarray | None]:
    """The rows by sequence and then by time, and the length of each sequence if it has an id."""
    keys, ids, times, lengths, order = [], None, None, None, None
    if columns.time:
        keys.append(times := read_times(numerals, columns.time, time_format))
    if columns.sequence:
        ids, owners = numerals.sheet.categories(columns.sequence)
        if "" in ids:
            numerals.sheet.refuse(columns.sequence, ids[owners] == "", "names no sequence")
        keys.append(owners)
        lengths = np.bincount(owners)
    if any((key[1:] < key[:-1]).any() for key in keys):
        order = np.lexsort(keys)
        times = None if times is None else times[order]
    return Legend(columns, ids, times, order), lengths


def require_one_series(legend: Legend, path: Path) -> None:
    """Or a forecast would read rows of its own time. A clock that is set back repeats a few."""
    times = legend.times
    if times is not None and 2 * (times[1:] == times[:-1]).sum() >= len(times):
        raise ValueError(
            f"{path} has several rows for each {legend.columns.time!r}, but a forecast needs one "
            "series: give each series a column or a file of its own"
        )


def _is_missing(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.dtype.kind == "f" else np.equal(values, np.array(None))


def carried_forward(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """With each gap filled from earlier in its sequence, and never from later."""
    if (known := ~_is_missing(values)).all():
        return values
    known[lengths.cumsum() - lengths] = True
    places = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    return np.take_along_axis(values, np.maximum.accumulate(places * known), 0)


def as_sequences(
    steps: np.ndarray,
    targets: np.ndarray | None,
    legend: Legend,
    lengths: np.ndarray | None,
    per_step: bool,
) -> Examples:
    """Unless `per_step`, a target that varies within no sequence is that of the whole."""
    if legend.order is not None:
        steps, targets = steps[legend.order], None if targets is None else targets[legend.order]
    lengths = np.array([len(steps)]) if lengths is None else lengths
    steps = carried_forward(steps, lengths)
    if targets is not None and not per_step:
        last = carried_forward(targets, lengths)[lengths.cumsum() - 1]
        if ((np.repeat(last, lengths, 0) == targets) | _is_missing(targets)).all():
            return Examples(steps, lengths, last, False, legend)
    return Examples(steps, lengths, targets, True, legend)
