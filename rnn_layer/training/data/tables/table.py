"""A table of texts to label, of sequences, or of one long series."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rnn_layer import checks
from rnn_layer.training.data.examples import Examples, ExampleSource, no_targets, targets_of
from rnn_layer.training.data.loader import Batches
from rnn_layer.training.data.source import Keys, Split
from rnn_layer.training.data.streams import streams, windows
from rnn_layer.training.data.tables import rows as reading
from rnn_layer.training.data.tables.numerals import Mark, Numerals
from rnn_layer.training.data.tables.sheet import PARQUET, TAB_SEPARATED, opened
from rnn_layer.training.data.tables.times import following
from rnn_layer.training.limits import require_memory
from rnn_layer.training.objectives import Numbers, TargetType, blanked
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.task import Amount, Columns, Origin, Task
from rnn_layer.training.vocabulary import RowVocabulary, Unit

WINDOW = 64  # rows, but no more than a quarter of a short series
SCORED_STEPS = 1 << 13  # in a batch of a series that is not for training


def _names(given: list[str] | str | None) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))


class Table(ExampleSource):
    """A CSV, TSV or Parquet file. With neither `text` nor `sequence`, it is one long series.

    Args:
        path: The table to train on, or to predict for.
        val_path: The table to validate on. Without one, a tenth of `path` is held out.
        test_path: The table to test on.
        target: The column to predict, or a list of numeric ones, as in [low,high].
        text: The column that has a text to label in each row.
        sequence: The column that groups the rows into sequences.
        horizon: Forecast this many rows of a long series, from the rows before them.
        time: The column that orders the rows. Without one, they keep the file's order.
        features: The columns to read. Without them, all numeric ones that have no other job.
            With [], a forecast reads its target alone.
        target_type: Without one, fractions are numbers, and whole numbers too in a forecast.
        fill: Fill a missing feature with the value before it, or else the mean of training.
        unit: What a token of a text is. Without one, words if texts have four or more on average.
        vocabulary_size: The most tokens to keep, the unknown token included.
        window: The rows that a forecast reads, or the steps of backpropagation in another series.
            Without one, 64, or a quarter of the training rows if that is less.
        scaling: Scale a forecast's target by each window's own mean and deviation, or by those
            of the training rows.
        batch_size: Texts, sequences or windows for each process. Without one, 128 texts, or 32.
        seed: For the order of the training examples.
        encoding: The encoding of files that are not UTF-8. Without one, it is detected.
        decimal: The decimal mark, where a file leaves it open.
        time_format: The spelling of times, as for strptime, where a file leaves it open.
    """

    suffixes = ".csv", *TAB_SEPARATED, *PARQUET
    fixed_options = (
        "target", "text", "sequence", "horizon", "time", "features", "target_type", "unit",
        "vocabulary_size", "window", "scaling",
    )  # fmt: skip
    writes_table = True

    def __init__(
        self,
        path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        target: list[str] | str | None = None,
        text: str | None = None,
        sequence: str | None = None,
        horizon: int | None = None,
        time: str | None = None,
        features: list[str] | str | None = None,
        target_type: TargetType | None = None,
        fill: bool = False,
        unit: Unit | None = None,
        vocabulary_size: int = 10_000,
        window: int | None = None,
        scaling: Literal["window", "training"] = "window",
        batch_size: int | None = None,
        seed: int = 0,
        encoding: str | None = None,
        decimal: Mark | None = None,
        time_format: str | None = None,
    ) -> None:
        batch_size = (128 if text else 32) if batch_size is None else batch_size
        super().__init__(path, val_path, test_path, batch_size)
        sizes = {"horizon": horizon, "window": window, "vocabulary_size": vocabulary_size}
        for name, size in sizes.items():
            if size is not None:
                checks.require_positive_int(name, size)
        if text and (sequence or features or time):
            raise ValueError("a table of texts has no use for sequence, features or time")
        if (text or sequence) and (horizon or window):
            raise ValueError("horizon and window are for one long series, not text or sequence")
        self.columns = Columns(_names(target), _names(features), text, sequence, time, window)
        self.finds_features = features is None
        self.horizon, self.target_type, self.scaling = horizon or 0, target_type, scaling
        self.unit, self.vocabulary_size, self.fill, self.seed = unit, vocabulary_size, fill, seed
        self.encoding, self.decimal, self.time_format = encoding, decimal, time_format

    def inherit(self, task: Task, origin: Origin | None) -> None:
        """What was not named is as it was for the trained model."""
        super().inherit(task, origin)
        earlier, objective = task.columns, task.objective
        assert earlier is not None
        if not self.columns.targets:
            self.columns, self.horizon = earlier, objective.horizon
            self.scaling = "window" if objective.relative else "training"
            self.target_type = self.settled_type(task, earlier.targets)
        features = earlier.features if self.finds_features else self.columns.features
        window = self.columns.window or earlier.window
        self.columns = replace(self.columns, features=features, window=window)
        self.finds_features, self.unit = False, self.unit or getattr(task.inputs, "unit", None)

    # Reading

    def read(self, path: Path, split: Split) -> Examples:
        task = self.settled_task(split)
        columns = task.columns if task and task.columns else self.columns
        if not columns.targets:
            raise ValueError("a table needs --data.target, the column to predict")
        forecasts = bool(task.objective.horizon if task else self.horizon)
        targets = columns.targets if split != "predict" or forecasts else []
        with opened(path, columns.names, self.encoding) as sheet:
            sheet.drop_totals(unless_under=[*columns.targets, columns.text or ""])
            numerals, labels = Numerals(sheet, self.decimal), None
            if task is None:
                columns = reading.with_features(numerals, columns, self.finds_features, forecasts)
            if targets:
                kind = self.settled_type(task, targets)
                kind = kind or reading.target_type(numerals, targets, forecasts)
                labels = reading.read_targets(numerals, targets, kind)
            if columns.text:
                steps = reading.read_texts(sheet, columns.text, self.fill)
            else:
                steps = reading.read_features(numerals, columns.features, self.fill)
            legend, lengths = reading.arranged(numerals, columns, self.time_format)
        if forecasts:
            reading.require_one_series(legend, path)
        if columns.text:  # which is one step until it is encoded
            return Examples(steps, np.ones(len(steps), np.int64), labels, False, legend)
        varies = columns.is_series or bool(task and task.objective.per_step)
        return reading.as_sequences(steps, labels, legend, lengths, varies)

    def divide(self, content: Examples, held: bool, name: str) -> Examples:
        if not content.legend.columns.is_series:
            return super().divide(content, held, name)
        cut = len(content.steps) * 9 // 10
        if held:
            return content._replace(legend=content.legend._replace(first=cut))
        labels = targets_of(content, name)[:cut]
        return content._replace(steps=content.steps[:cut], lengths=np.array([cut]), labels=labels)

    def trained_digests(self, content: Examples) -> bytes | None:
        return None if content.legend.columns.is_series else super().trained_digests(content)

    # Learning

    def learn_from(self, content: Examples) -> Task:
        columns, steps = content.legend.columns, content.steps
        objective = self.learn_objective(content, columns.targets)
        if columns.text:
            vocabulary = RowVocabulary.learn_rows(steps, self.unit, self.vocabulary_size)
            return Task(type(self).__name__, vocabulary, objective, columns)
        inputs = Scaler.learn_despite_gaps(steps, columns.features)
        if columns.is_series and columns.window is None:
            columns = replace(columns, window=min(WINDOW, max(1, len(steps) // 4)))
        if self.horizon:
            if self.horizon + columns.window > len(steps):
                raise ValueError(
                    f"{self.file_name('train')} has {len(steps):,} rows to train on, too few for a "
                    f"window of {columns.window:,} and a horizon of {self.horizon:,}"
                )
            objective = replace(objective, target="forecast", horizon=self.horizon)
            if isinstance(objective, Numbers):
                objective = replace(objective, relative=self.scaling == "window")
            inputs = inputs.joined(objective.scaler)
        return Task(type(self).__name__, inputs, objective, columns)

    def amount(self) -> Amount:
        amount, columns = super().amount(), self.task.columns
        if not (columns and columns.is_series):
            return amount
        in_a_row = 1 if self.horizon else columns.window or WINDOW
        return amount._replace(batches=amount.targets / (self.batch_size * in_a_row))

    # Batches

    def encoded(self, examples: Examples, split: Split, task: Task) -> Examples:
        if isinstance(task.inputs, RowVocabulary):
            steps, lengths = task.inputs.encode_rows(examples.steps)
            return examples._replace(steps=steps, lengths=lengths)
        assert isinstance(task.inputs, Scaler)
        steps = examples.steps
        if task.objective.horizon:
            require_memory(8 * len(steps) * task.input_size, "the past of the target")
            past = reading.carried_forward(
                targets_of(examples, self.file_name(split)), examples.lengths
            )
            steps = np.hstack([steps, task.objective.as_features(past)])
        return examples._replace(steps=task.inputs.with_means_in_gaps(steps))

    def batches(self, split: Split, task: Task, rows: int) -> Batches:
        assert task.columns is not None
        if not task.columns.is_series:
            return super().batches(split, task, rows)
        series, name = self.encoded(self.part(split), split, task), self.describe(split)
        steps, first = series.steps, series.legend.first
        horizon, window = task.objective.horizon, task.columns.window or WINDOW
        # A prediction also begins after the last row.
        origins = range(max(first, window) if horizon else first, len(steps) + (split == "predict"))
        if not origins:
            raise ValueError(
                f"{name} has {len(steps):,} rows, but a forecast reads the {window:,} before it"
            )
        if split == "predict":
            targets = torch.from_numpy(no_targets(len(steps)))
        else:
            targets = torch.from_numpy(task.objective.encode(targets_of(series, name), name))
            targets = blanked(targets, torch.arange(len(steps)) < origins.start)
            if not task.objective.count(targets):
                raise ValueError(f"{name} has no targets")
        if horizon and split == "train":
            return windows(steps, targets, origins, window, horizon, rows, self.seed)
        if horizon:
            rows = max(rows, SCORED_STEPS // window)
            return windows(steps, targets, origins, window, horizon, rows, None)
        size = f"a series of {len(steps) - first:,} rows"
        if split == "train":
            rows = min(rows, max(1, len(steps) // window))
            return streams(steps, targets, rows, -(-len(steps) // rows), window, size)
        warm = max(0, first - window)  # the held-out rows go on from those before them
        return streams(steps[warm:], targets[warm:], 1, len(steps) - warm, SCORED_STEPS, size)

    # Predictions

    def keys(self) -> Keys:
        examples, objective = self.part("predict"), self._task_in_use.objective
        columns, ids, times, order, _ = examples.legend
        if columns.text:
            return Keys([columns.text], zip(examples.steps))
        if columns.sequence and not objective.per_step:
            return Keys([columns.sequence], zip(ids))
        if times is None:
            times = 1 + (np.arange(len(examples.steps)) if order is None else order)
        name = columns.time or "row"
        if columns.sequence:
            owners = np.repeat(ids, examples.lengths)
            return Keys([columns.sequence, name], zip(owners, times, strict=True))
        if not objective.horizon:
            return Keys([name], zip(times))

        def forecasts() -> Iterator[tuple[Any, ...] | None]:
            for time in times[columns.window :]:
                yield time, 1
                yield from [None] * (objective.horizon - 1)  # later rows get a fresher forecast
            yield from zip(following(times, objective.horizon), itertools.count(1))

        return Keys([name, "rows_ahead"], forecasts(), zip(times[: columns.window]))
