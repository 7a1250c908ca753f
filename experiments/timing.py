"""Timing and reporting, shared by the benchmarks."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure


def race(
    runs: Mapping[str, Callable[[], Any]], seconds: float = 1.0, rounds: int = 5
) -> dict[str, float]:
    """Each run's median time in ms. They take turns, so that a slow moment hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run()
    for _ in range(rounds):
        for name, run in runs.items():
            times, end = [], time.perf_counter() + seconds / rounds
            while not times or time.perf_counter() < end:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            samples[name].append(statistics.median(times))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def product_rates() -> dict[str, float]:
    """The best float32 GFLOP/s, over several sizes and tries, of each library inside torch."""
    rates = {"torch.mm": 0.0, "oneDNN": 0.0}
    for rows, size in (2048, 512), (4096, 256), (2048, 2048):
        a, b, out = torch.randn(rows, size), torch.randn(size, size), torch.empty(rows, size)
        products = {"torch.mm": lambda a=a, b=b, out=out: torch.mm(a, b, out=out)}
        if torch.backends.mkldnn.is_available():
            products["oneDNN"] = lambda a=a, b=b: torch.ops.mkldnn._linear_pointwise(
                a, b, None, "none", [], ""
            )
        for _ in range(4):
            for name, ms in race(products, 0.1, 1).items():
                rates[name] = max(rates[name], 2 * rows * size * size / ms / 1e6)
    return rates


def gradients(
    module: torch.nn.Module, forward: Callable[[], torch.Tensor], *inputs: torch.Tensor
) -> Callable[[], Any]:
    """A run of forward and backward, with a random upstream gradient."""
    leaves, upstream = [*module.parameters(), *inputs], torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, upstream)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        cells = [
            (f"{c:,.0f}" if c >= 100 else f"{c:.3g}") if isinstance(c, float) else str(c)
            for c in row
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
    print()


def options(description: str | None, plot: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if plot:
        parser.add_argument("--plot", type=Path, default=Path("docs/images") / plot)
    return parser


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def plot_speedups(
    times: Mapping[str, Mapping[str, float]], baseline: str, title: str, path: Path
) -> None:
    """Bars of each contender's speed over the baseline's, for each case in `times`."""
    figure = Figure((10, 3.6), layout="constrained")
    axes, names = figure.subplots(), list(next(iter(times.values())))
    for i, name in enumerate(names):
        places = [
            case + (i - (len(names) - 1) / 2) * 0.85 / len(names) for case in range(len(times))
        ]
        speedups = [row[baseline] / row[name] for row in times.values()]
        bars = axes.bar(places, speedups, 0.85 / len(names), label=name)
        axes.bar_label(bars, [f"{s:.1f}" if s < 10 else f"{s:.0f}" for s in speedups], fontsize=8)
    axes.set(yscale="log", ylabel=f"times as fast as {baseline}", title=title)
    axes.set_xticks(range(len(times)), list(times))
    axes.margins(y=0.1)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    save(figure, path)
