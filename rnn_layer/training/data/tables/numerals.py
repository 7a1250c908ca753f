"""A sheet's numbers and labels, with whichever decimal mark they were written."""

import functools
import re
from typing import Any, Literal, NamedTuple

import numpy as np

from rnn_layer.training.data.tables.sheet import Sheet

Mark = Literal[".", ","]

MISSING = "", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"  # in a column of numbers
GLANCE = 1000  # a column with no number in its first so many filled cells has none
BLOCK = 32  # columns to a query, whose cost grows with the width of the whole table
_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0{1,2})?")


def _is_filled(cell: str) -> str:
    return f"lower(coalesce({cell}, '')) not in {MISSING}"


def _plain_value(cell: str, mark: Mark) -> str:
    """SQL for a cell's number, or null. DuckDB alone would read 1_2 as 12."""
    text = cell if mark == "." else f"replace(replace({cell}, '.', 'x'), ',', '.')"
    return f"try_cast(replace({text}, '_', 'x') as double)"


def _value(cell: str, mark: Mark) -> str:
    """As `_plain_value`, but it may have thousands, a currency or a per cent sign."""
    other = "," if mark == "." else "."
    gap = f"[{other} \u00a0\u202f''’]"
    bare = f"trim(translate({cell}, '−$€£¥%', '-'))"
    grouped = rf"regexp_full_match({bare}, '[+-]?[1-9]\d{{0,2}}({gap}\d{{3}})+([{mark}]\d*)?')"
    digits = f"if({grouped}, regexp_replace({bare}, '{gap}', '', 'g'), {bare})"
    number = f"{_plain_value(digits, mark)} / if(suffix({cell}, '%'), 100, 1)"
    return f"coalesce({_plain_value(cell, mark)}, {number})"


class _Reading(NamedTuple):
    value: str  # SQL
    cells: int  # that it can read


class Numerals:
    """`mark` settles only what the file leaves open, as in a column of 1,234 and 2,500."""

    def __init__(self, sheet: Sheet, mark: Mark | None) -> None:
        self.sheet, self.mark = sheet, mark
        self._readings = functools.cache(self._find_readings)
        self._census = functools.cache(self._take_census)

    def _take_census(self, block: int) -> list[list[int]]:
        """How many of each column's cells are filled, have a mark, and are plain numbers."""

        def counts(cell: str) -> str:
            marked = f"contains({cell}, '.') or contains({cell}, ',')"
            tests = _is_filled(cell), marked, f"not isnan({_plain_value(cell, '.')})"
            return f"[{', '.join(f'count(*) filter ({test})' for test in tests)}]"

        return list(
            self.sheet.one(", ".join(map(counts, self.sheet.cells[block * BLOCK :][:BLOCK])))
        )

    def _find_readings(self, cell: str) -> tuple[int, dict[str, _Reading]]:
        """The count of filled cells, and the best readings by their mark; by '' if any will do."""
        block, place = divmod(self.sheet.cells.index(cell), BLOCK)
        sheet, (filled, marked, plain) = self.sheet, self._census(block)[place]
        point, comma = _value(cell, "."), _value(cell, ",")

        def fails(value: str) -> bool:
            return sheet.has_row(f"{_is_filled(cell)} and {value} is null")

        # Most columns need no slow reading. Between semicolons, a point may mark thousands.
        if plain == filled and (not marked or sheet.separator != ";" or fails(comma)):
            return filled, {"." if marked else "": _Reading(_plain_value(cell, "."), filled)}
        first = f"(from cells where {_is_filled(cell)} limit {GLANCE})"
        if not sheet.has_row(f"coalesce({point}, {comma}) is not null", first):
            # Such a column is read only if it was named, and may then hold yes and no.
            return filled, {"": _Reading(f"try_cast({cell} as boolean)::double", 0)}
        if not fails(_plain_value(cell, ",")) and fails(point):
            return filled, {",": _Reading(_plain_value(cell, ","), filled)}
        by_point, by_comma, differ = sheet.one(
            f"count(*) filter (not isnan({point})), count(*) filter (not isnan({comma})), "
            f"count(*) filter ({point} is distinct from {comma})"
        )
        if not differ:
            return filled, {"": _Reading(point, by_point)}
        both = {".": _Reading(point, by_point), ",": _Reading(comma, by_comma)}
        most = max(by_point, by_comma)
        return filled, {mark: each for mark, each in both.items() if each.cells == most}

    def _is_numeric(self, cell: str) -> bool:
        filled, readings = self._readings(cell)
        return any(2 * reading.cells > filled for reading in readings.values())

    def is_numeric(self, name: str) -> bool:
        """By most of its cells, so that one mistyped cell is reported and costs no column."""
        return self._is_numeric(self.sheet.column(name))

    def _mark_of_the_file(self) -> str | None:
        cells = filter(self._is_numeric, self.sheet.cells)
        marks = {"".join(self._readings(cell)[1]) for cell in cells} & {".", ","}
        if len(marks) == 1:
            return marks.pop()
        return "." if self.sheet.separator in (",", None) else None

    def _reading(self, name: str) -> _Reading:
        filled, readings = self._readings(self.sheet.column(name))
        reading = next(iter(readings.values()))
        if len(readings) == 1 or reading.cells < filled:
            return reading
        if (mark := self.mark or self._mark_of_the_file()) is None:
            differ = f"({readings['.'].value} != {readings[','].value}) is true"
            problem = "may have decimals or thousands: give --data.decimal . or ,"
            self.sheet.refuse(name, self.sheet.each(differ), problem)
        return readings[mark]

    def numbers(self, names: list[str]) -> np.ndarray:
        """(rows, names), with NaN where one is missing."""
        sheet = self.sheet
        values = np.empty((sheet.one("count(*)")[0], len(names)))
        for first in range(0, len(names), BLOCK):
            found = [
                f"coalesce({self._reading(name).value}, 'nan')" for name in names[first:][:BLOCK]
            ]
            np.stack(sheet.several(found), 1, out=values[:, first : first + BLOCK])
        for name, is_finite in zip(names, np.isfinite(values).T, strict=True):
            if is_finite.sum() < self._readings(cell := sheet.column(name))[0]:
                wrong = sheet.each(_is_filled(cell)) & ~is_finite
                sheet.refuse(name, wrong, "is not a finite number")
        return values

    def has_fractions(self, name: str) -> bool:
        return bool(self.sheet.one(f"bool_or({self._reading(name).value} % 1 != 0)")[0])

    def labels(self, name: str) -> np.ndarray:
        """Texts and whole numbers, and None where one is missing. Among texts, NA is a label."""
        texts, places = self.sheet.categories(name)
        missing = MISSING if self.is_numeric(name) else ("",)

        def label(text: str) -> Any:
            whole = _WHOLE.fullmatch(text)
            return int(whole[1]) if whole else None if text.lower() in missing else text

        return np.array(list(map(label, texts)), object)[places]
