"""Peak memory, as Linux counts it, each time in a new process."""

import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _megabytes(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    )


def _measure(
    prepare: Callable[..., Callable[[], Any]], small: tuple[Any, ...], large: tuple[Any, ...]
) -> float:
    prepare(*small)()
    run = prepare(*large)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    baseline = _megabytes("VmRSS")
    run()
    return _megabytes("VmHWM") - baseline


def peak(
    prepare: Callable[..., Callable[[], Any]], small: tuple[Any, ...], large: tuple[Any, ...]
) -> float:
    """MB above the baseline while `prepare(*large)()` runs, after a small run to warm up."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, (prepare, small, large))
