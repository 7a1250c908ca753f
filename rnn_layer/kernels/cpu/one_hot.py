"""Products with one-hot rows that are given as ids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnn_layer.kernels import reference
from rnn_layer.kernels.cpu.runtime import dense, empty, launch, parts_for
from rnn_layer.kernels.cpu.simd import Integers, Reals, lanes_of, load, store

WORK_PER_THREAD = 1 << 16
SUM_ROWS = 4096  # rows added in a run; longer runs lose more to rounding


class SumById(NamedTuple):
    sums: Reals  # (runs, ids, units), zero to begin with
    left: Reals
    ids: Integers
    rows: int
    units: int
    id_count: int
    runs: int
    parts: int


def _add_rows(jobs: Any, thread: int, threads: int) -> None:
    job = jobs[0]
    for run in range(thread, job.runs, threads):
        for row in range(job.rows * run // job.runs, job.rows * (run + 1) // job.runs):
            target = job.sums + (run * job.id_count + job.ids[row]) * job.units
            source = job.left + row * job.units
            for j in range(0, job.units, lanes_of(source)):
                left = job.units - j
                store(target + j, left, load(target + j, left) + load(source + j, left))


def look_up(ids: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    units, count = weight.shape
    if ids.numel() < count:  # not worth laying the whole table out by rows
        return reference.look_up(ids, weight, bias)
    table = weight.T.contiguous() if bias is None else (weight.T + bias).contiguous()
    out = empty(weight, (*ids.shape, units))
    torch.index_select(table, 0, ids.reshape(-1), out=out.view(-1, units))
    return out


def sum_by_id(left: Tensor, ids: Tensor, count: int) -> Tensor:
    rows, units = ids.numel(), left.shape[-1]
    parts = parts_for(rows * units, WORK_PER_THREAD)
    runs = max(1, min(max(parts, rows // SUM_ROWS), rows // (2 * count)))
    sums = empty(left, (runs, count, units)).zero_()
    job = SumById(sums, dense(left), dense(ids), rows, units, count, runs, min(parts, runs))
    launch(_add_rows, job, left.dtype)
    return (sums.sum(0) if runs > 1 else sums[0]).T
