"""The time and the memory that a table of a million rows takes, from its file to its batches."""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import duckdb
import psutil

ROWS = "from range(1000000) as rows(i)"
SERIES = (
    "select timestamp '2000-01-01' + to_minutes(i) as t, round(sin(i / 9) + random(), 3) as y, "
    f"round(random(), 3) as x {ROWS}"
)
FORECAST = {"time": "t", "horizon": 1}
TABLES = {
    "series.csv": (SERIES, FORECAST),
    "decimal_commas.csv": (SERIES, FORECAST),
    "series.parquet": (SERIES, FORECAST),
    "sequences.csv": (
        f"select i // 24 as id, round(4 * random() - 2, 4) as x, id % 2 as y {ROWS}",
        {"sequence": "id"},
    ),
    "texts.csv": (
        f"select md5(i::varchar)[:4 + i % 8] as t, ['Czech', 'English'][i % 2 + 1] as y {ROWS}",
        {"text": "t"},
    ),
}


def measure(path: Path) -> None:
    """In a process that has done nothing else, so that it has no freed memory to use again."""
    from rnn_layer.training import Table

    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start, source = time.perf_counter(), Table(path, target="y", **TABLES[path.name][1])
    source.train_dataloader(), source.val_dataloader(), source.origin()
    seconds, size, peak = time.perf_counter() - start, path.stat().st_size, max(sizes) - sizes[0]
    done.set()
    print(f"{path.name:<20}{size / 1e6:5.0f} MB{seconds:6.1f} s{peak / 1e6:6.0f} MB at the peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, help=argparse.SUPPRESS)
    if path := parser.parse_args().path:
        measure(path)
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        for name, (query, _) in TABLES.items():
            path = Path(folder, name)
            duckdb.execute(f"copy ({query}) to '{path}'")
            if name == "decimal_commas.csv":
                path.write_text(path.read_text().replace(",", ";").replace(".", ","))
            subprocess.run([sys.executable, "-m", __spec__.name, path], check=True)
