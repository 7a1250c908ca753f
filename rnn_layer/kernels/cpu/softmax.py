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
    lanes_of,
    load,
    padded,
    store,
    zeros_like,
)
from rnn_layer.kernels.cpu.tile import share
from rnn_layer.kernels.interface import Targets

WORK_PER_THREAD = 1 << 14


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


def _run(jobs: Any, thread: int, threads: int) -> None:
    job = jobs[0]
    classes, lanes, zero = job.classes, lanes_of(job.logits), zeros_like(job.logits)
    for row in range(
        share(job.mask, job.rows, thread, threads), share(job.mask, job.rows, thread + 1, threads)
    ):
        z, spread = job.logits + row * classes, job.spread + row * job.spread_row
        if job.mask and not job.mask[row]:
            job.losses[row] = 0
            for j in range(0, classes, lanes):
                store(z + j, classes - j, zero)
            continue

        peaks = padded(zero, 0)
        for j in range(0, classes, lanes):
            peaks = elementary.maximum(padded(load(z + j, classes - j), classes - j), peaks)
        peak = elementary.max_lanes(peaks)

        # L = -Σ_j y_j log ŷ_j = (Σ_j y_j) log Σ_j exp(z_j) - Σ_j y_j z_j, with z shifted by its peak
        mass, target_logit = 0.0, 0.0
        if job.ids:
            mass = job.mass[row] if job.mass else 1.0
            target_logit = mass * (z[job.ids[row]] - peak)
        exps, spreads, spread_logits = zero, zero, zero
        for j in range(0, classes, lanes):
            shifted = padded(load(z + j, classes - j), classes - j) - peak
            if job.spread:
                y = load(spread + j, classes - j)
                spreads += y
                spread_logits += elementary.weighted(y, shifted)
            e = elementary.exp(shifted)
            exps += e
            store(z + j, classes - j, e)
        total, normaliser = mass + elementary.sum_lanes(spreads), elementary.sum_lanes(exps)
        job.losses[row] = (
            total * math.log(normaliser) - target_logit - elementary.sum_lanes(spread_logits)
        )
        if not job.with_gradient:
            continue

        # (1)  dL/dz = (Σ_j y_j) ŷ - y
        scale = job.scale[row] if job.scale else 1.0
        factor = scale * total / normaliser
        at_target = factor * z[job.ids[row]] - scale * mass if job.ids else 0.0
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
