"""A table gives the clean file's values however it was saved, or an error that names the cell."""

from pathlib import Path

import duckdb
import numpy as np
import pytest

from rnn_layer.training import Table
from rnn_layer.training.data.tables.times import following

CLEAN = """date,shop,temp,sales,kind
2024-01-01,Köln,1.5,1200,früh
2024-01-02,Köln,-2.25,1350,spät
2024-01-13,Köln,3.125,900,früh
2024-02-04,Bonn,1234.5,15000,NA
2024-02-25,Bonn,0.125,7,früh
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def dated(spelling):
    days = np.array([row[:10] for row in ROWS], "M8[D]").tolist()
    return HEADER + "".join(f"{d:{spelling}}{row[10:]}" for d, row in zip(days, ROWS, strict=True))


SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234,5", "1.234,5")
    .replace(";1200", ";1.200")
    .replace(";15000", ";15.000"),
    "thousands commas": CLEAN.replace(",1234.5", ',"1,234.5"').replace(",1350", ',"$1,350"'),
    "tabs": CLEAN.replace(",", "\t"),
    "a padded title": "Shop report,,,,\n,,,,\n" + CLEAN,
    "a title that names the target": "Kind, by shop\n\n" + EUROPEAN,
    "empty rows": HEADER + "\n" + "".join(ROWS[:2]) + "\n  \n,,,,\n" + "".join(ROWS[2:]) + ",,,,\n",
    "a row of totals": CLEAN + "Total,,1237,18457,\n",
    "letter case and spaces": HEADER.upper().replace(",", " , ") + "".join(ROWS),
    "an index without a name": "".join(f"{i or ''},{x}" for i, x in enumerate([HEADER, *ROWS])),
    "interleaved and out of order": HEADER + "".join(ROWS[i] for i in (2, 4, 0, 3, 1)),
    "day first": dated("%d.%m.%Y"),
    "month first": dated("%m/%d/%y 00:00"),
    "month names": dated("%d %b %Y"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "cp1252": EUROPEAN.encode("cp1252"),
}


def read(content, name="a.csv", **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Table(name, **options).whole("train")


def assert_is_the_clean_table(examples):
    temps, sales = [1.5, -2.25, 3.125, 1234.5, 0.125], [1200, 1350, 900, 15000, 7]
    assert examples.steps.T.tolist() == [temps, sales]
    assert examples.labels.tolist() == ["früh", "spät", "früh", "NA", "früh"]
    assert (examples.lengths.tolist(), examples.legend.ids.tolist()) == ([3, 2], ["Köln", "Bonn"])
    assert examples.legend.times.astype(str).tolist() == [row[:10] for row in ROWS]


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_way_a_table_was_saved_makes_no_difference(form):
    assert_is_the_clean_table(read(SAVED_AS[form], target="kind", sequence="shop", time="date"))


def test_parquet_with_a_name_that_looks_like_a_pattern():
    Path("a.csv").write_text(CLEAN, "utf-8")
    duckdb.sql("copy (from 'a.csv') to 'a[1].PARQUET' (format parquet)")
    duckdb.sql("copy (from 'a.csv' limit 1) to 'a1.PARQUET' (format parquet)")
    options = {"target": "kind", "sequence": "shop", "time": "date"}
    assert_is_the_clean_table(read(None, "a[1].PARQUET", **options))
    with pytest.raises(ValueError, match=r"b\.parquet cannot be read as a table"):
        read(CLEAN, "b.parquet", **options)


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("x;y\n1,5;2,5\n2,5;3,5\n", [2.5, 3.5]),
        ("x, deg;y\n1,5;2\n2,5;3\n", [2, 3]),
        ("y\n1,5\n2\n", [1.5, 2]),
        ("x;y\n0,5;1.200\n1,5;2.500\n", [1200, 2500]),
        ("x;y\n0.5;1.200\n1.5;2.500\n", [1.2, 2.5]),
        ('"x\nin m",y\n1,"1,200"\n2,50%\n', [1200, 0.5]),
        ("x,y\n1,NA\n2\n3,−4e1\n", [np.nan, np.nan, -40]),
    ],
)
def test_numbers(content, values):
    np.testing.assert_equal(read(content, target="y", horizon=1).labels[:, 0], values)


@pytest.mark.parametrize(
    ("name", "lines", "texts"),
    [
        ("a.tsv", '"Hi\ta\nplain\tb\nbye"\ta\n', ['"Hi', "plain", 'bye"']),
        ("a.tsv", '"Hi" she said\ta\n "x\tb\n', ['"Hi" she said', '"x']),
        ("a.tsv", '"one\n\ncell"\ta\n"a ""b""\tc"\tb\n', ["one\n\ncell", 'a "b"\tc']),
        ("a.csv", "'tis\ta\n#tag\tb\ndogs'\ta\n".replace("\t", ","), ["'tis", "#tag", "dogs'"]),
        ("a.csv", "Nan,a\nTotal,b\n", ["Nan", "Total"]),
    ],
)
def test_no_text_is_lost(name, lines, texts):
    header = "text\tlabel\n" if name == "a.tsv" else "text,label\n"
    assert read(header + lines, name, text="text", target="label").steps.tolist() == texts


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("T;;\n;;\nx;z\n1,5;2,5\n", {}, r"has no column 'y'. Its columns are 'x', 'z'$"),
        ("x,y\n1,2\n", {"time": "when"}, r"has no column 'when'. Its columns are 'x', 'y'$"),
        ("T\n\nx,y\n1,2\n\n,3\n", {}, r"row 6, column 'x': the empty cell is a missing feature"),
        ("x,y\n1,2\n2,2\nabout 3,3\n", {}, r"row 4, column 'x': 'about 3' is not a finite number"),
        ("x,y\n1,2\n2,inf\n3,4\n", {}, r"row 3, column 'y': 'inf' is not a finite number"),
        ("x,y\n1,2\n3,4\n5,6,7\n", {}, "row 4 has more cells than the header's 2"),
        ("T\nx,y\n1,2\n5,6,7,8\n", {}, r"Line: 4\s.*5,6,7,8 has too many cells"),
        ('x,y\n1,2\n"3,4\n5,6\n', {}, "a quote that is never closed, near row 2"),
        ('x,y\n"1,2\n3,4\n"5",6\n', {}, "cannot be read as a table: .*Line: 2"),
        ("x,y\n", {}, "has no rows below its header"),
        ("y,y\n1,2\n", {}, "has 2 columns called 'y'"),
        ("x;y\n1;1.200\n2;2.500\n", {}, "'1.200' may have decimals or thousands: give --data.dec"),
        ("t,y\n01/02/2024,1\n01/03/2024,2\n", {"time": "t"}, "may be %d/%m/%Y or %m/%d/%Y"),
        ("t,y\n13/12/68,1\n13/01/69,2\n", {"time": "t"}, "row 2, .* has no century"),
        ("t,y\n2024-01-01,1\nsoon,2\n", {"time": "t"}, "row 3, .*'soon' is not a time"),
        ("t,y\n1,1\n2,1\n1,2\n2,2\n", {"time": "t"}, "has several rows for each 't'"),
        ("t,y\n1,1\n", {"time": "t", "time_format": "%Q"}, "time_format is wrong"),
        ("t,y\nweek 1,1\n", {"time": "t"}, "give --data.time_format"),
        ("x,y\n1,2\n", {"features": ["x", "y"], "horizon": None}, "cannot be a feature too"),
        ("x,y\na,2\n", {"horizon": None}, "has no numeric column to be a feature"),
        ("x,y\na,2\n,3\n", {"text": "x", "horizon": None}, "row 3, column 'x': .* has no text"),
        ("i,x,y\n,1,2\n", {"sequence": "i", "horizon": None}, "row 2, .* names no sequence"),
    ],
)
def test_what_cannot_be_read_is_named(content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **{"target": "y", "horizon": 1} | options)


def test_a_column_of_yes_and_no_can_be_named_as_a_feature():
    examples = read("open,y\nTRUE,1\nno,2\n", target="y", features="open")
    assert examples.steps.tolist() == [[1], [0]]


def test_a_table_of_more_columns_than_a_query_takes():
    values = np.arange(140).reshape(2, 70) + 0.5
    np.savetxt("a.csv", values, "%g", ",", header=",".join(f"v{i}" for i in range(70)), comments="")
    assert read(None, target="v40").steps.tolist() == np.delete(values, 40, 1).tolist()


def test_options_settle_what_is_ambiguous():
    content = "t;y\n01/02/2024;1.200\n01/03/2024;2.500\n"
    options = {"decimal": ",", "time_format": "%m/%d/%Y"}
    examples = read(content, target="y", time="t", horizon=1, **options)
    assert examples.labels.tolist() == [[1200], [2500]]
    assert examples.legend.times.astype(str).tolist() == ["2024-01-02", "2024-01-03"]


def test_evenly_spaced_dates_are_not_ambiguous():
    content = "t,y\n11/1/2023,1\n12/1/2023,2\n1/1/2024,3\n"
    times = read(content, target="y", time="t", horizon=1).legend.times
    assert times.astype(str).tolist() == ["2023-11-01", "2023-12-01", "2024-01-01"]


@pytest.mark.parametrize(
    ("times", "later"),
    [
        ("2023-11 2023-12", "2024-01 2024-02"),
        ("2023-07-01 2023-10-01", "2024-01-01 2024-04-01"),
        ("2023-11-30 2023-12-31", "2024-01-31 2024-02-29"),
        ("2024-02-20 2024-02-26 2024-02-27 2024-02-28", "2024-02-29 2024-03-01"),
        ("2024-03-01 " + " ".join(f"2024-03-0{d}" for d in range(4, 9)), "2024-03-11 2024-03-12"),
        ("2024-01-01T22:00:00 2024-01-01T23:00:00", "2024-01-02T00:00:00 2024-01-02T01:00:00"),
        ("20231230 20231231", "2024-01-01 2024-01-02"),
        ("1990 1995", "2000 2005"),
        ("0.1 0.2", "0.3 0.4"),
    ],
)
def test_the_times_after_the_end(times, later):
    content = "t,y\n" + "".join(f"{time},1\n" for time in times.split())
    found = read(content, target="y", time="t", horizon=1).legend.times
    assert following(found, 2).astype(str).tolist() == later.split()


@pytest.mark.parametrize(
    ("cells", "options", "targets"),
    [
        ("1 2.5 NA", {}, [[1], [2.5], [np.nan]]),
        ("1 2.0 NA", {}, [1, 2, None]),
        ("1 2 3", {"horizon": 1}, [[1], [2], [3]]),
        ("1 2 3", {"target_type": "numbers"}, [[1], [2], [3]]),
        ("1 2 3", {"horizon": 1, "target_type": "labels"}, [1, 2, 3]),
        ("1 2.5 007", {"target_type": "labels"}, [1, "2.5", "007"]),
        ("up NA down", {"horizon": 1}, ["up", "NA", "down"]),
        ("1 2 3", {"target": ["y", "z"]}, [[1, 0], [2, 0], [3, 0]]),
    ],
)
def test_labels_or_numbers(cells, options, targets):
    content = "x,y,z\n" + "".join(f"1,{cell},0\n" for cell in cells.split())
    np.testing.assert_equal(read(content, **{"target": "y"} | options).labels.tolist(), targets)


def test_a_target_that_never_varies_labels_the_sequence():
    content = "id,x,y\na,1,\nb,2,no\na,3,yes\nb,4,no\nc,5,\n"
    examples = read(content, target="y", sequence="id")
    assert (examples.labels.tolist(), examples.per_step) == (["yes", "no", None], False)
    examples = read(content + "b,6,yes\n", target="y", sequence="id")
    assert examples.labels.tolist() == [None, "yes", "no", "no", "yes", None]


def test_a_gap_is_filled_from_earlier_in_its_sequence_or_with_the_mean_of_training():
    Path("a.csv").write_text("id,x,y\na,2,p\nb,6,q\n")
    Path("new.csv").write_text("id,x,y\na,9,p\na,,p\nb,,q\nb,1,q\n")
    source = Table("a.csv", "new.csv", target="y", sequence="id", fill=True)
    (batch,) = source.val_dataloader()
    assert batch.x[..., 0].T.tolist() == [[9, 9], [4, 1]]
