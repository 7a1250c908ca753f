"""The diagonal of an outer product, in one pass and with no temporary of the operands' size."""

from typing import Any, NamedTuple

from torch import Tensor

from rnn_layer.kernels.cpu.runtime import dense, launch, parts_for
from rnn_layer.kernels.cpu.simd import Flags, Reals, clear, lanes_of, load, store

WORK_PER_THREAD = 1 << 16
SUM_ROWS = 128  # rows added in a run; longer runs lose more to rounding


class Diagonal(NamedTuple):
    sums: Reals  # (runs, units)
    left: Reals
    right: Reals
    mask: Flags
    rows: int
    units: int
    runs: int
    parts: int


def _add_products(jobs: Any, thread: int, threads: int) -> None:
    job = jobs[0]
    for run in range(job.runs * thread // threads, job.runs * (thread + 1) // threads):
        sums = job.sums + run * job.units
        clear(sums, job.units)
        for row in range(run * SUM_ROWS, min((run + 1) * SUM_ROWS, job.rows)):
            for j in range(0, job.units if not job.mask or job.mask[row] else 0, lanes_of(sums)):
                at, count = row * job.units + j, job.units - j
                product = load(job.left + at, count) * load(job.right + at, count)
                store(sums + j, count, load(sums + j, count) + product)


def outer_diagonal(
    left: Tensor, right: Tensor, mask: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    rows, units = left.shape[:-1].numel(), left.shape[-1]
    runs, parts = -(-rows // SUM_ROWS), parts_for(rows * units, WORK_PER_THREAD)
    sums = left.new_empty((runs, units))
    launch(
        _add_products,
        Diagonal(sums, dense(left), dense(right), dense(mask), rows, units, runs, parts),
        left.dtype,
    )
    return sums.sum(0) if total is None else total + sums.sum(0)
