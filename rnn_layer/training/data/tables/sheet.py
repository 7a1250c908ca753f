"""The cells of a CSV, TSV or Parquet file, as text in DuckDB, under their column names."""

import contextlib
import csv
import glob
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import duckdb
import numpy as np
from numpy.dtypes import StringDType

from rnn_layer.training.data.decoding import decoded, is_utf8
from rnn_layer.training.wording import listed

PARQUET = ".parquet", ".pq"
TAB_SEPARATED = ".tsv", ".tab"
TITLE_LINES = 50  # the most that may stand above the header
SAMPLE = 1 << 20  # characters in which the header is sought
SEPARATORS = ",;\t|"

_FILLER = "\x1e"  # for empty lines, which DuckDB would not count as rows
_END = "\x1dend"  # a last row, which an open quote swallows; DuckDB would not say so
_NO_SEPARATOR = "\x1f"
_CSV = "quote='\"', escape='\"', comment='', header=false, all_varchar=true"
_TOTALS = "(?i)(grand )?(totals?|sum):?"


def literal(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def _named(file: Path) -> str:
    return literal(glob.escape(str(file.absolute())))  # DuckDB takes a name for a pattern


def _trimmed(text: str) -> str:
    return f"nullif(trim({text}), '')"


def _folded(name: str) -> str:
    return " ".join(name.split()).casefold()


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def _header(db: Any, text: str, wanted: Sequence[str], scratch: Path) -> _Header:
    """The line that has the wanted names, and the separator by which it does.

    DuckDB's guess serves only when no line has any. It takes a padded title for the header, a
    decimal comma for the separator, and the rows above a long one for a title.
    """
    lines = [f"{line}\n" for line in text[:SAMPLE].split("\n", TITLE_LINES + 1)[: TITLE_LINES + 1]]
    filled = [i for i, line in enumerate(lines) if re.search(r"\w", line)] or [0]
    names = set(map(_folded, wanted))

    def at(line: int, separator: str) -> _Header:
        cells: list[str] = []
        with contextlib.suppress(csv.Error):  # a title need not be CSV
            cells = next(csv.reader(lines[line:], delimiter=separator, skipinitialspace=True))
        return _Header(line, separator, [" ".join(cell.split()) for cell in cells] or [""])

    def merit(header: _Header) -> tuple[int, bool, int]:
        words = sum(any(map(str.isalpha, name)) for name in header.names)
        heads_rows = header.line + 1 in filled
        return len(names.intersection(map(_folded, header.names))), heads_rows, words

    best = max(itertools.starmap(at, itertools.product(filled, SEPARATORS)), key=merit)
    if merit(best)[0]:
        return best
    scratch.write_bytes("".join(lines).encode())
    query = f"select Delimiter from sniff_csv({_named(scratch)}, {_CSV}, ignore_errors=true)"
    ((separator,),) = db.execute(query).fetchall()
    return max((at(line, separator) for line in filled[:10]), key=lambda h: merit(h)[-1])


def _with_stray_quotes_quoted(text: str, has_tabs: bool) -> str:
    """In TSV, a quote opens a cell only if it closes without swallowing the cells of other rows."""
    insides = ['[^"\n]', '[^"\t]'] if has_tabs else ['[^"\n]']
    closed = "|".join(f'(?:{inside}|"")*+"(?![^\t\n])' for inside in insides)

    def quoted(cell: re.Match[str]) -> str:
        return cell[0] if cell[1] is None else '"{}"'.format(cell[0].replace('"', '""'))

    return re.sub(f'(?<![^\t\n]) *"(?:{closed}|([^\t\n]*))', quoted, text) if '"' in text else text


class Sheet:
    """The rows that are not empty. A column is addressed by the user's name for it."""

    def __init__(self, db: Any, path: Path) -> None:
        self.db, self.path = db, path
        self.names: list[str] = []
        self.cells: list[str] = []  # SQL for each column's text, or null
        self.separator: str | None = None  # Parquet has none

    def _load(self, source: str, values: Sequence[str], first_row: int) -> None:
        place = f"(row_number() over () + {first_row - 1})::integer as place"
        named = [f"{value} as c{i}" for i, value in enumerate(values)]
        filled = [f"c{i} is not null" for i in range(len(values))]
        rows = f"select {place}, {', '.join(named)} from {source}"
        self.db.execute(f"create table cells as from ({rows}) where true in ({', '.join(filled)})")

    def load_parquet(self) -> None:
        source = f"read_parquet({_named(self.path)}, hive_partitioning=false)"
        self.names = [name for name, *_ in self.db.execute(f"describe from {source}").fetchall()]
        places = range(len(self.names))
        self._load(source, [f"#{i + 1}" for i in places], 1)  # as text it would be much larger
        self.cells = [_trimmed(f"nfc_normalize(c{i}::varchar)") for i in places]

    def _copy_from_header(self, wanted: Sequence[str], encoding: str | None, copy: Path) -> int:
        """Write the table alone, in UTF-8, and return how many lines stood above it."""
        data = self.path.read_bytes()
        text = decoded(data, "utf-8" if is_utf8(data) else encoding, self.path, is_table=True)
        del data
        line, self.separator, self.names = _header(self.db, text, wanted, copy)
        if len(self.names) == 1:
            self.separator = "\t" if self.path.suffix.lower() in TAB_SEPARATED else _NO_SEPARATOR
        text = re.sub("\n(?=\n)", f"\n{_FILLER}", text.split("\n", line)[-1])
        if self.separator == "\t":
            text = _with_stray_quotes_quoted(text, len(self.names) > 1)
        with copy.open("w", encoding="utf-8", newline="") as file:
            # The empty lines make DuckDB's errors count lines as the file does.
            file.writelines(["\n" * line, text, f"\n{_END}\n"])
        return line

    def load_text(self, wanted: Sequence[str], encoding: str | None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "table")
            above = self._copy_from_header(wanted, encoding, copy)
            columns = {f"f{i}": "varchar" for i in range(len(self.names) + 1)}  # and one to spare
            source = (
                f"read_csv({_named(copy)}, {_CSV}, auto_detect=false, delim='{self.separator}', "
                f"columns={columns}, null_padding=true, parallel=false, hive_partitioning=false, "
                "buffer_size=4194304)"
            )
            values = [_trimmed(f"replace({name}, '{_FILLER}', '')") for name in columns]
            self._load(source, values, above + 1)
        self.cells = [f"c{i}" for i in range(len(self.names))]
        last, is_whole = self.one("max(place), bool_or(c0 = ?)", _END)
        if not is_whole:
            raise ValueError(f"{self.path} has a quote that is never closed, near row {last or 1}")
        self.db.execute(f"delete from cells where place in ({above + 1}, {last})")
        if place := self.one(f"min(place) filter (c{len(self.names)} is not null)")[0]:
            raise ValueError(
                f"{self.path}, row {place} has more cells than the header's {len(self.names)}: "
                f"quote each cell that holds {self.separator!r}"
            )

    def drop_totals(self, unless_under: Sequence[str]) -> None:
        """A last row that begins with "Total" is no data, unless the word is a text or a label."""
        if _folded(self.names[0]) not in map(_folded, unless_under):
            self.db.execute(
                "delete from cells where place = (select max(place) from cells) and "
                f"regexp_full_match({self.cells[0]}, '{_TOTALS}')"
            )

    def column(self, name: str) -> str:
        """SQL for its text. Letter case counts only where two names differ by nothing else."""
        found = [i for i, own in enumerate(self.names) if own == name] or [
            i for i, own in enumerate(self.names) if _folded(own) == _folded(name)
        ]
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns called {name!r}")
        if not found:
            names = listed([own for own in self.names if own], 100)
            raise ValueError(f"{self.path} has no column {name!r}. Its columns are {names}")
        return self.cells[found[0]]

    def one(self, aggregates: str, *parameters: Any) -> tuple[Any, ...]:
        return self.db.execute(f"select {aggregates} from cells", parameters).fetchall()[0]

    def has_row(self, condition: str, rows: str = "cells") -> bool:
        return bool(self.db.execute(f"select 1 from {rows} where {condition} limit 1").fetchall())

    def several(self, expressions: Sequence[str]) -> list[np.ndarray]:
        """Their values in each row, which must not be null."""
        named = ", ".join(f"{expression} as v{i}" for i, expression in enumerate(expressions))
        return list(self.db.execute(f"select {named} from cells").fetchnumpy().values())

    def each(self, expression: str) -> np.ndarray:
        return self.several([expression])[0]

    def texts(self, name: str) -> np.ndarray:
        """A piece at a time, since Python's strings take several times the room of NumPy's."""
        result = self.db.execute(f"select coalesce({self.column(name)}, '') from cells")
        pieces = iter(lambda: result.fetchmany(1 << 14), [])
        return np.fromiter((text for piece in pieces for (text,) in piece), StringDType())

    def categories(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The distinct texts in the order in which they come, and each row's place among them."""
        text = f"coalesce({self.column(name)}, '')"
        kinds = f"select {text} from cells group by all order by min(place)"
        self.db.execute(f"create or replace type kind as enum ({kinds})")
        found = self.db.execute("select unnest(enum_range(null::kind)) as value").fetchnumpy()
        return found["value"], self.each(f"enum_code({text}::kind)")

    def refuse(self, name: str, wrong: np.ndarray, problem: str) -> NoReturn:
        """Name the first row that is `wrong`."""
        query = f"select place, {self.column(name)} from cells limit 1 offset {wrong.argmax()}"
        ((place, cell),) = self.db.execute(query).fetchall()
        content = "the empty cell" if cell is None else listed([cell])
        others = f" ({wrong.sum():,} rows in all)" if wrong.sum() > 1 else ""
        raise ValueError(f"{self.path}, row {place}, column {name!r}{others}: {content} {problem}")


@contextlib.contextmanager
def opened(path: Path, wanted: Sequence[str], encoding: str | None) -> Iterator[Sheet]:
    """The table whose header has the `wanted` names."""
    config: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}
    with duckdb.connect(config=config | {"threads": 1}) as db:  # each thread has its own buffers
        db.execute("set TimeZone = 'UTC'; set enable_progress_bar = false")
        sheet = Sheet(db, path)
        try:
            if path.suffix.lower() in PARQUET:
                sheet.load_parquet()
            else:
                sheet.load_text(wanted, encoding)
        except duckdb.Error as error:
            cause = re.sub(r"^[\w ]+ Error: |\s*(Possible|LINE 1).*", "", str(error), flags=re.S)
            cause = re.sub(r"\s*Expected Number of Columns.*", " has too many cells", cause)
            raise ValueError(f"{path} cannot be read as a table: {cause[:400]}") from None
        if not sheet.one("count(*)")[0]:
            raise ValueError(f"{path} has no rows below its header")
        yield sheet
