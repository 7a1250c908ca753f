"""The files that `predict` writes: bare answers, a table with a header, or CoNLL-U."""

import contextlib
import csv
import itertools
import re
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from pytorch_lightning import Callback

from rnn_layer.training.data.conllu import Conllu
from rnn_layer.training.data.source import Source
from rnn_layer.training.files import replacing
from rnn_layer.training.model import SequenceModel

_FORMULA = re.compile(r"(?![+-]?(\d+([.,]\d*)?)?\Z)(\s*[=+\-@]|[\t\r])")


def _csv_writer(file: TextIO, separator: str) -> Any:
    # csv quotes only the line ends that it writes itself, so it writes both and we drop one.
    lines = types.SimpleNamespace(write=lambda line: file.write(f"{line[:-2]}\n"))
    return csv.writer(lines, delimiter=separator, lineterminator="\r\n")


def _as_text(cell: Any) -> Any:
    """A spreadsheet takes a cell that begins with an apostrophe for text, and runs no formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _cells(answer: Any) -> list[Any]:
    return answer if isinstance(answer, list) else [answer]


class _BareAnswers(Callback):
    """A line for each sequence."""

    def __init__(self, file: TextIO) -> None:
        self.writer = _csv_writer(file, "\t")

    def on_predict_batch_end(self, trainer: Any, module: Any, rows: Any, *_: Any) -> None:
        self.writer.writerows(itertools.chain.from_iterable(map(_cells, row)) for row in rows)


class _Table(Callback):
    """A line for each target, with what it is for."""

    def __init__(self, file: TextIO, separator: str, headings: list[str]) -> None:
        self.writer, self.headings = _csv_writer(file, separator), headings
        self.sequences = itertools.count()

    def on_predict_epoch_start(self, trainer: Any, module: Any) -> None:
        keys = trainer.datamodule.keys()
        self.keys = keys and iter(keys.rows)
        names = keys.names if keys else ["sequence", "step"][: 1 + module.objective.per_step]
        self.writer.writerow(map(_as_text, names + self.headings))
        for key in keys.unanswered if keys else ():
            self.writer.writerow([*key, *[""] * (len(names + self.headings) - len(key))])

    def _keys_of_a_sequence(self, per_step: bool) -> Iterable[Any]:
        if self.keys is not None:
            return self.keys
        sequence = next(self.sequences)
        return zip(itertools.repeat(sequence), itertools.count()) if per_step else [(sequence,)]

    def on_predict_batch_end(self, trainer: Any, module: Any, rows: Any, *_: Any) -> None:
        for row, chances in zip(rows, module.probabilities, strict=True):
            keys = self._keys_of_a_sequence(module.objective.per_step)
            self.writer.writerows(
                [*map(_as_text, [*key, *_cells(answer)]), *(f"{p:.6g}" for p in each)]
                for answer, each, key in zip(row, chances, keys, strict=False)
                if key is not None
            )


class _TaggedInput(Callback):
    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.tags: list[list[str]] = []

    def on_predict_batch_end(self, trainer: Any, module: Any, rows: Any, *_: Any) -> None:
        self.tags += rows

    def on_predict_epoch_end(self, trainer: Any, module: Any) -> None:
        self.file.writelines(trainer.datamodule.tagged(self.tags))


@contextlib.contextmanager
def writer(output: str, source: Source, model: SequenceModel, of_all: bool) -> Iterator[Callback]:
    """The callback that writes `output`; if `of_all`, with the probability of each label."""
    suffix = Path(output).suffix.lower()
    headings = model.objective.headings(of_all)
    is_conllu = suffix in Conllu.suffixes
    if is_conllu and not isinstance(source, Conllu):
        raise ValueError(f"only a model trained on Conllu can write {suffix}")
    if is_conllu and of_all:
        raise ValueError("CoNLL-U has no place for probabilities: write a .csv or a .tsv")
    with replacing(output) as path, path.open("w", encoding="utf-8", newline="") as file:
        if is_conllu:
            yield _TaggedInput(file)
        elif source.writes_table or of_all:
            model.kept_probabilities = "all" if of_all else "the answer's"
            yield _Table(file, "\t" if suffix == ".tsv" else ",", headings)
        else:
            yield _BareAnswers(file)
