"""Softmax cross-entropy, row by row, with the gradient written over the logits."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from rnn_layer.kernels.cpu import elementary
from rnn_layer.kernels.cpu.runtime import dense, launch, parts_for
from rnn_layer.kernels.cpu.simd import (
    Flags,
    Integers,
    Reals,
    clear,
    inlined,
    lanes_of,
    load,
    on_stack,
    padded,
    store,
    zeros_like,
)
from rnn_layer.kernels.cpu.tile import share
from rnn_layer.kernels.interface import Targets

WORK_PER_THREAD = 1 << 14
BLOCK_ROWS, BLOCK_LOGITS = 64, 4096

_per_row = on_stack(BLOCK_ROWS, lambda reals: reals)


class Softmax(NamedTuple):
    logits: Reals
    losses: Reals
    ids: Integers
    mass: Reals
    spread: Reals
    spread_row: int
    mask: Flags
    scale: Reals
    rows: int
    classes: int
    with_gradient: int
    parts: int


@inlined
def _apart(turn: int, count: int) -> int:
    """Every fourth row first, and so on: a load stalls if it overlaps a recent partial store."""
    return turn if count < BLOCK_ROWS else turn * 4 % BLOCK_ROWS + turn * 4 // BLOCK_ROWS


def _run(jobs: Any, thread: int, threads: int) -> None:
    job = jobs[0]
    classes, lanes, zero = job.classes, lanes_of(job.logits), zeros_like(job.logits)
    top = share(job.mask, job.rows, thread, threads)
    bottom = share(job.mask, job.rows, thread + 1, threads)
    # Each pass covers several short rows, so that they overlap in the processor.
    block = max(1, min(BLOCK_ROWS, BLOCK_LOGITS // classes))
    peaks, masses = _per_row(job.logits), _per_row(job.logits)
    totals, normalisers = _per_row(job.logits), _per_row(job.logits)
    for start in range(top, bottom, block):
        count = min(block, bottom - start)
        for i in range(count):
            row = start + i
            z, highest = job.logits + row * classes, padded(zero, 0)
            for j in range(0, classes, lanes):
                highest = elementary.maximum(padded(load(z + j, classes - j), classes - j), highest)
            peaks[i], masses[i], job.losses[row] = elementary.max_lanes(highest), 0, 0
            if job.ids:
                masses[i] = job.mass[row] if job.mass else 1
                job.losses[row] = masses[i] * (peaks[i] - z[job.ids[row]])

        # L = -Σ_j y_j log ŷ_j = (Σ_j y_j) log Σ_j exp(z_j) - Σ_j y_j z_j, for z shifted by its peak
        for turn in range(count):
            i = _apart(turn, count)
            row = start + i
            z, spread = job.logits + row * classes, job.spread + row * job.spread_row
            exps, spreads, spread_logits = zero, zero, zero
            for j in range(0, classes, lanes):
                shifted = padded(load(z + j, classes - j), classes - j) - peaks[i]
                if job.spread:
                    y = load(spread + j, classes - j)
                    spreads += y
                    spread_logits += elementary.weighted(y, shifted)
                e = elementary.exp(shifted)
                exps += e
                store(z + j, classes - j, e)
            totals[i], normalisers[i] = masses[i], elementary.sum_lanes(exps)
            if job.spread:
                totals[i] += elementary.sum_lanes(spreads)
                job.losses[row] -= elementary.sum_lanes(spread_logits)

        # (1)  dL/dz = (Σ_j y_j) ŷ - y
        for turn in range(count):
            i = _apart(turn, count)
            row = start + i
            z, spread = job.logits + row * classes, job.spread + row * job.spread_row
            if job.mask and not job.mask[row]:
                job.losses[row] = 0
                clear(z, classes)
                continue
            job.losses[row] += totals[i] * math.log(normalisers[i])
            if not job.with_gradient:
                continue
            scale = job.scale[row] if job.scale else 1.0
            factor = scale * totals[i] / normalisers[i]
            at_target = factor * z[job.ids[row]] - scale * masses[i] if job.ids else 0.0
            for j in range(0, classes, lanes):
                gradient = load(z + j, classes - j) * factor
                if job.spread:
                    gradient -= load(spread + j, classes - j) * scale
                store(z + j, classes - j, gradient)
            if job.ids:  # from unrounded terms, because they nearly cancel on a confident row
                z[job.ids[row]] = at_target - (scale * spread[job.ids[row]] if job.spread else 0.0)


def cross_entropy(
    logits: Tensor,
    targets: Targets,
    mask: Tensor | None,
    scale: Tensor | None,
    with_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    rows, classes = logits.shape
    ids, mass, spread = targets
    job = Softmax(
        logits=dense(logits),
        losses=logits.new_empty(rows),
        ids=dense(ids),
        mass=dense(mass),
        spread=dense(spread),
        spread_row=classes if spread is not None and spread.dim() == 2 else 0,
        mask=dense(mask),
        scale=dense(scale),
        rows=rows,
        classes=classes,
        with_gradient=int(with_gradient),
        parts=parts_for(rows * (classes + 64), WORK_PER_THREAD),
    )
    launch(_run, job, logits.dtype)
    return job.losses, job.logits if with_gradient else None
