"""A sheet's numbers and labels, with whichever decimal mark they were written."""

import functools
import re
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from rnn_layer.training.data.tables.sheet import Sheet

Mark = Literal[".", ","]

MISSING = "", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"  # in a column of numbers
GLANCE = 1000  # a column with no number in its first so many filled cells has none
_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0{1,2})?")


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

    def _find_readings(self, cell: str) -> tuple[int, dict[str, _Reading]]:
        """The count of filled cells, and the best readings by their mark; by '' if any will do."""
        sheet, plain = self.sheet, {mark: _plain_value(cell, mark) for mark in get_args(Mark)}
        is_filled = f"lower({cell}) not in {MISSING}"
        point, comma = _value(cell, "."), _value(cell, ",")
        marked = f"contains({cell}, '.') or contains({cell}, ',')"
        filled, has_marks = sheet.one(f"count(*) filter ({is_filled}), bool_or({marked})")
        first = f"(from cells where {is_filled} limit {GLANCE})"
        if not sheet.has_row(f"coalesce({point}, {comma}) is not null", first):
            return filled, {"": _Reading(plain["."], 0)}
        for mark, rival in (".", comma), (",", point):  # most columns need no slow reading
            if sheet.has_row(f"{is_filled} and {plain[mark]} is null"):
                continue
            is_usual = mark == "." and sheet.separator != ";"
            if is_usual or not has_marks or sheet.has_row(f"{is_filled} and {rival} is null"):
                return filled, {mark if has_marks else "": _Reading(plain[mark], filled)}
        by_point, by_comma, differ = sheet.one(
            f"count(*) filter (not isnan({point})), count(*) filter (not isnan({comma})), "
            f"count(*) filter ({point} is distinct from {comma})"
        )
        if not differ:
            return filled, {"": _Reading(point, by_point)}
        both = {".": _Reading(point, by_point), ",": _Reading(comma, by_comma)}
        return filled, {
            k: each for k, each in both.items() if each.cells == max(by_point, by_comma)
        }

    def _is_numeric(self, cell: str) -> bool:
        filled, readings = self._readings(cell)
        return any(2 * reading.cells > filled for reading in readings.values())

    def is_numeric(self, name: str) -> bool:
        """By most of its cells, so that one mistyped cell is reported and costs no column."""
        return self._is_numeric(self.sheet.column(name))

    def _mark_of_the_file(self) -> str | None:
        cells = filter(self._is_numeric, (f"c{i}" for i in range(len(self.sheet.names))))
        marks = {"".join(self._readings(cell)[1]) for cell in cells} & {".", ","}
        if len(marks) == 1:
            return marks.pop()
        return "." if self.sheet.separator in (",", None) else None

    def numbers(self, name: str) -> np.ndarray:
        """NaN where one is missing."""
        cell = self.sheet.column(name)
        filled, readings = self._readings(cell)
        reading = next(iter(readings.values()))
        if len(readings) > 1 and reading.cells == filled:
            if (mark := self.mark or self._mark_of_the_file()) is None:
                differ = self.sheet.each(
                    f"({readings['.'].value} != {readings[','].value}) is true"
                )
                problem = "may have decimals or thousands: give --data.decimal . or ,"
                self.sheet.refuse(name, differ, problem)
            reading = readings[mark]
        values = self.sheet.each(f"coalesce({reading.value}, 'nan')")
        if np.isfinite(values).sum() < filled:
            given = self.sheet.each(f"lower(coalesce({cell}, '')) not in {MISSING}")
            self.sheet.refuse(name, given & ~np.isfinite(values), "is not a finite number")
        return values

    def has_fractions(self, name: str) -> bool:
        readings = self._readings(self.sheet.column(name))[1]
        if len(readings) > 1:
            return bool((self.numbers(name) % 1 > 0).any())
        return bool(self.sheet.one(f"bool_or({next(iter(readings.values())).value} % 1 != 0)")[0])

    def labels(self, name: str) -> np.ndarray:
        """Texts and whole numbers, and None where one is missing. Among texts, NA is a label."""
        texts, places = self.sheet.categories(name)
        missing = MISSING if self.is_numeric(name) else ("",)

        def label(text: str) -> Any:
            whole = _WHOLE.fullmatch(text)
            return int(whole[1]) if whole else None if text.lower() in missing else text

        return np.array(list(map(label, texts)), object)[places]
