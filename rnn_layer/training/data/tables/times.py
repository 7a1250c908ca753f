"""A sheet's column of times, and the times that come after it."""

import duckdb
import numpy as np

from rnn_layer.training.data.tables.numerals import Numerals
from rnn_layer.training.data.tables.sheet import Sheet, literal

_EARLIEST = "timestamp '1000-01-01'"  # or 24 would be a year
_NOT_A_TIME = np.iinfo(np.int64).min
_UNITS = {"M8[D]": 86_400_000_000, "M8[s]": 1_000_000, "M8[us]": 1}
_YEARS, _MONTH_NAMES = ("%Y", "%y"), ("%b", "%B")
_DAYS = [
    *(f"%d{gap}%m{gap}{year}" for gap in "/.-" for year in _YEARS),
    *(f"%m{gap}%d{gap}{year}" for gap in "/-" for year in _YEARS),
    *(f"%d{gap}{month}{gap}{year}" for gap in " -" for month in _MONTH_NAMES for year in _YEARS),
    *(f"{month} %d{comma} %Y" for month in _MONTH_NAMES for comma in ("", ",")),
    "%Y.%m.%d",
]
_CLOCKS = "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"
_MONTHS = "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%b-%y"


def _with_clocks(day: str) -> list[str]:
    return [day] if "%M" in day else [day, *(f"{day} {clock}" for clock in _CLOCKS)]


# DuckDB's own guess reads 01/02/2024 as February without a word, and knows no month's name.
_SPELLINGS = [
    *map(_with_clocks, _DAYS),
    *([month] for month in _MONTHS),
    list(_CLOCKS),
]


def _moment(cell: str, formats: list[str] | None) -> str:
    """SQL for a cell's time, or null; with no formats, by ISO 8601."""
    if formats is None:
        zoned = f"try_cast({cell} as timestamptz)::timestamp"  # which is many times slower
        moment = f"if(regexp_matches({cell}, ':.*[-+A-Z]'), {zoned}, try_cast({cell} as timestamp))"
    else:
        moment = f"try_strptime({cell}, [{', '.join(map(literal, formats))}])::timestamp"
    return f"nullif(greatest({moment}, {_EARLIEST}), {_EARLIEST})"


def _read(sheet: Sheet, cell: str, formats: list[str] | None) -> np.ndarray:
    """In the coarsest unit that loses nothing, and NaT where the formats do not fit."""
    counts = sheet.each(f"coalesce(epoch_us({_moment(cell, formats)}), {_NOT_A_TIME})")
    known = counts != _NOT_A_TIME
    unit = next(unit for unit, size in _UNITS.items() if not (counts % size).any(where=known))
    return counts.view("M8[us]").astype("M8[M]" if formats and formats[0] in _MONTHS else unit)


def _is_regular(times: np.ndarray) -> bool:
    gaps = np.diff(np.unique(times)).astype(float)
    return len(gaps) > 0 and gaps.max() <= 1.2 * gaps.min()  # as months are


def _dates(sheet: Sheet, name: str, spellings: list[list[str] | None]) -> np.ndarray:
    """By the spelling that fits the most rows. Of two that fit all, by the evenly spaced one."""
    cell = sheet.column(name)
    readings = [(_read(sheet, cell, formats), formats) for formats in spellings]
    whole = [reading for reading in readings if not np.isnat(reading[0]).any()]
    if not whole:
        wrong = min((np.isnat(times) for times, _ in readings), key=np.sum)
        sheet.refuse(name, wrong, "is not a time like the others")
    regular = [each for each in whole if len(whole) > 1 and _is_regular(each[0])]
    (times, formats), *rivals = regular or whole
    for rival, others in rivals:
        if formats and others and (rival != times).any():
            problem = f"may be {formats[0]} or {others[0]}: give one as --data.time_format"
            sheet.refuse(name, rival != times, problem)
    if formats and "%y" in formats[0] and np.ptp(years := times.astype("M8[Y]").astype(int)) > 90:
        # 68 is 2068, and 69 is 1969.
        sheet.refuse(name, years == years.max(), "has no century: write the years in full")
    return times


def read_times(numerals: Numerals, name: str, time_format: str | None) -> np.ndarray:
    """Dates or numbers. `time_format` holds wherever it fits the first row."""
    sheet, cell = numerals.sheet, numerals.sheet.column(name)
    (first,) = sheet.one(f"coalesce(arg_min({cell}, place), '')")

    def fitting(*spellings: list[str] | None) -> list[list[str] | None]:
        tests = ", ".join(f"{_moment('$1', each)} is not null" for each in spellings)
        fits = sheet.db.execute(f"select {tests}", [first]).fetchall()[0]
        return [each for each, fit in zip(spellings, fits, strict=True) if fit]

    try:
        if time_format and (given := fitting(_with_clocks(time_format))):
            return _dates(sheet, name, given)
    except duckdb.Error as error:
        raise ValueError(f"time_format is wrong: {str(error).splitlines()[0]}") from None
    if numerals.is_numeric(name):
        days = _read(sheet, f"if(len({cell}) = 8, {cell}, null)", ["%Y%m%d"])
        if not np.isnat(days).any():
            return days
        if np.isnan(numbers := numerals.numbers([name])[:, 0]).any():
            sheet.refuse(name, np.isnan(numbers), "is no time")
        return numbers if (numbers % 1).any() else numbers.astype(np.int64)
    if not (spellings := fitting(None) or fitting(*_SPELLINGS)):
        problem = "is not a known kind of time: give --data.time_format, such as %d/%m/%Y"
        sheet.refuse(name, np.array([True]), problem)
    return _dates(sheet, name, spellings)


def following(times: np.ndarray, count: int) -> np.ndarray:
    """The next times after these sorted ones, by their usual step: months, weekdays or a span."""
    steps, distinct = np.arange(1, count + 1), np.unique(times)
    last = distinct[-1]

    def usual(values: np.ndarray) -> np.ndarray:
        gaps = np.sort(np.diff(values))
        return steps * gaps[(len(gaps) - 1) // 2] if len(gaps) else steps

    if times.dtype == "M8[D]":
        for shift in 0, 1:  # the same day of each month, or its last
            months = (distinct + shift).astype("M8[M]")
            days = distinct + shift - months
            if len(distinct) > 1 and (days == days[0]).all():
                return months[-1] + usual(months) + days[0] - shift
        if len(distinct) > 5 and usual(distinct)[0] == 1 and np.is_busday(distinct).all():
            return np.busday_offset(last, steps)
    later = last + usual(distinct)
    return later.round(10) if later.dtype.kind == "f" else later
