"""From a sheet's rows to examples: which columns, in which order, and what fills a gap."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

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
        free = [name for i, name in enumerate(sheet.names) if name and f"c{i}" not in taken]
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
        return np.stack([numerals.numbers(name) for name in names], 1)
    if len(names) > 1:
        raise ValueError("several targets must all be numbers: train a model for each label")
    return numerals.labels(names[0])


def read_texts(sheet: Sheet, name: str, fill: bool) -> np.ndarray:
    texts = sheet.texts(name)
    if not fill and (empty := texts == "").any():
        sheet.refuse(name, empty, "has no text: give --data.fill true to read it as unknown")
    return texts


def read_features(numerals: Numerals, names: list[str], fill: bool) -> np.ndarray:
    features = np.empty((numerals.sheet.one("count(*)")[0], len(names)))
    for name, column in zip(names, features.T, strict=True):
        column[:] = numerals.numbers(name)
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


def is_missing(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.dtype.kind == "f" else np.equal(values, np.array(None))


def carried_forward(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """With each gap filled from earlier in its sequence, and never from later."""
    if (known := ~is_missing(values)).all():
        return values
    known[lengths.cumsum() - lengths] = True
    places = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    return np.take_along_axis(values, np.maximum.accumulate(places * known), 0)


def of_each_sequence(targets: np.ndarray, lengths: np.ndarray) -> np.ndarray | None:
    """Each sequence's one target, or None if it varies within any."""
    last = carried_forward(targets, lengths)[lengths.cumsum() - 1]
    return last if ((np.repeat(last, lengths, 0) == targets) | is_missing(targets)).all() else None
