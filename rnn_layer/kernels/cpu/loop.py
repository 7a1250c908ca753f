"""The time loop: one product per step, with two endings, the recurrence and the linear scan.

Threads either take some rows each through all of time, and never meet, or take some units each and
meet after every step. The second way suits few rows and weights too large for one core's cache.
"""

import array
from typing import Any, NamedTuple

from torch import Tensor

from rnn_layer.kernels.cpu import elementary
from rnn_layer.kernels.cpu.runtime import (
    dense,
    empty,
    in_memory,
    launch,
    meet,
    parts_for,
    workspace,
)
from rnn_layer.kernels.cpu.simd import (
    TILE_VECTORS,
    VECTOR_BYTES,
    Flags,
    Integers,
    Reals,
    Vector,
    inlined,
    lanes_of,
    load,
    prefetch,
    store,
    write,
    zeros_like,
)
from rnn_layer.kernels.cpu.tile import (
    ROW_BLOCK,
    multiply_tile,
    new_indices,
    new_sums,
    new_table,
    no_indices,
    pack_columns,
    pack_rows,
    share,
    tile_height,
)
from rnn_layer.kernels.interface import NONLINEARITIES
from rnn_layer.kernels.timeline import Timeline

TANH, RELU, SIGMOID, SOFTPLUS, IDENTITY = range(len(NONLINEARITIES))
GIVEN = len(NONLINEARITIES)  # `before` holds the factor itself, and not an output of g
FRESH, LINKED, CUT = range(3)  # a row's step is its first, follows another, or follows a reset
PANEL_BYTES = VECTOR_BYTES * TILE_VECTORS
WORK_PER_THREAD = 1 << 18


class Loop(NamedTuple):
    sent: Reals  # (T, B, H) what the next step multiplies by the weight: h, or before * y
    kept: Reals  # (T, B, H) or null: g's output, or y
    final: Reals  # (B, H) the running h or y
    inputs: Reals
    input_step: int
    input_row: int
    weight: Reals  # (H, H), multiplied from the left
    weight_step: int
    weight_column: int
    initial: Reals
    leak: Reals
    after: Reals
    before: Reals
    lengths: Integers
    resets: Flags
    steps: int
    rows: int
    units: int
    reverse: int
    is_linear: int
    nonlinearity: int
    splits_units: int
    parts: int
    panels: Reals  # the packed weight, then a row of zeros
    arrivals: Integers


@inlined
def _activate(nonlinearity: int, x: Vector) -> Vector:
    if nonlinearity == TANH:
        return elementary.tanh(x)
    if nonlinearity == RELU:
        return elementary.relu(x)
    if nonlinearity == SIGMOID:
        return elementary.sigmoid(x)
    if nonlinearity == SOFTPLUS:
        return elementary.softplus(x)
    return x


@inlined
def _times_slope(nonlinearity: int, y: Vector, g: Vector) -> Vector:
    if nonlinearity == TANH:
        return y * (1 - g * g)
    if nonlinearity == RELU:
        return elementary.through_relu(y, g)
    if nonlinearity == SIGMOID:
        return y * g * (1 - g)
    if nonlinearity == SOFTPLUS:
        return elementary.through_softplus(y, g)
    return y * g


def _run(jobs: Any, thread: int, threads: int) -> None:
    job = jobs[0]
    threads = min(threads, job.parts)
    if thread >= threads:
        return
    units, lanes = job.units, lanes_of(job.sent)
    width = lanes * TILE_VECTORS
    zero = zeros_like(job.sent)

    # Each thread packs its share of the weight's columns.
    vectors = (units + lanes - 1) // lanes
    panels = (units + width - 1) // width
    first = panels * thread // threads * width
    last = min(panels * (thread + 1) // threads * width, units)
    zeros = job.panels + panels * width * units
    for j in range(first, last, lanes):
        write(zeros + j, zero)
    if job.weight_column == 1:
        target, source = job.panels + first * units, job.weight + first
        pack_rows(target, source, job.weight_step, no_indices(), units, last - first, width)
    else:
        for j in range(first, last, width):
            source = job.weight + j * job.weight_column
            count = min(width, last - j)
            pack_columns(job.panels + j * units, source, job.weight_column, units, count)
    expected = threads
    meet(job.arrivals, expected)

    top, bottom = 0, job.rows
    if not job.splits_units:
        first, last = 0, units
        top = share(job.lengths, job.rows, thread, threads)
        bottom = share(job.lengths, job.rows, thread + 1, threads)
    for row in range(top, bottom):
        for j in range(first, last, lanes):
            at = row * units + j
            store(
                job.final + at, last - j, load(job.initial + at, last - j) if job.initial else zero
            )

    sums, sources = new_sums(job.sent), new_table(job.sent)
    active, origins = new_indices(job.sent), new_indices(job.sent)
    direction = -1 if job.reverse else 1
    blocks = (bottom - top + ROW_BLOCK - 1) // ROW_BLOCK
    for block in range(blocks):
        for step in range(job.steps):
            t = job.steps - 1 - step if job.reverse else step
            t_before = t - direction

            # List the rows that have a real step here, and what each of them starts from.
            count, depth = 0, 0
            for row in range(
                top + (bottom - top) * block // blocks, top + (bottom - top) * (block + 1) // blocks
            ):
                length = job.lengths[row] if job.lengths else job.steps
                if t >= length:
                    for j in range(first, last, lanes):
                        at = (t * job.rows + row) * units + j
                        store(job.sent + at, last - j, zero)
                        if job.kept:
                            store(job.kept + at, last - j, zero)
                    continue
                origin, source = FRESH, zeros
                if step > 0 and t_before < length:
                    origin, source = LINKED, job.sent + (t_before * job.rows + row) * units
                    if job.resets and job.resets[max(t, t_before) * job.rows + row]:
                        origin, source = CUT, zeros
                    depth = units
                elif job.initial and not job.is_linear:
                    if job.reverse or not job.resets or not job.resets[row]:
                        source, depth = job.initial + row * units, units
                active[count], origins[count], sources[count] = row, origin, source
                count += 1

            # Alternating the order finds the last step's panels still in the cache.
            own_panels = (last - first + width - 1) // width
            for p in range(own_panels):
                j = first + (own_panels - 1 - p if step % 2 else p) * width
                wide = min(width, last - j)
                vectors = (wide + lanes - 1) // lanes
                i = 0
                while i < count:
                    tall = tile_height(count - i)
                    if wide * tall * units > 4096:
                        for r in range(i, i + tall):
                            at = (t * job.rows + active[r]) * units + j
                            inputs = job.inputs + (
                                t * job.input_step + active[r] * job.input_row + j
                            )
                            for n in range(0, wide, lanes):
                                prefetch(inputs + n)
                                if job.is_linear:
                                    prefetch(job.sent + (at + n))
                                    if job.before:
                                        prefetch(job.before + (at + n))
                    multiply_tile(
                        sums, sources + i, 1, job.panels + j * units, tall, vectors, depth
                    )
                    for r in range(i, i + tall):
                        row = active[r]
                        inputs = job.inputs + (t * job.input_step + row * job.input_row)
                        for n in range(j, j + wide, lanes):
                            left = units - n
                            at, state = (
                                (t * job.rows + row) * units + n,
                                job.final + (row * units + n),
                            )
                            value = load(sums + ((r - i) * width + n - j), lanes)
                            if job.is_linear:
                                # y = u + (1 - leak) y_prev + after ((before y_prev) W)
                                if origins[r] == LINKED:
                                    if job.after:
                                        value *= load(job.after + at, left)
                                    if job.leak:
                                        value += (1 - load(job.leak + n, left)) * load(state, left)
                                else:
                                    value = load(state, left) if origins[r] == FRESH else zero
                                sent = kept = elementary.flush(value + load(inputs + n, left))
                                store(state, left, kept)
                                if job.before:
                                    sent = _times_slope(
                                        job.nonlinearity, sent, load(job.before + at, left)
                                    )
                                if job.leak and job.nonlinearity != GIVEN:
                                    sent *= load(job.leak + n, left)
                                sent = elementary.flush(sent)
                            else:
                                # h = (1 - leak) p + leak g(drive + W p)
                                sent = kept = _activate(
                                    job.nonlinearity, value + load(inputs + n, left)
                                )
                                if job.leak:
                                    leak = load(job.leak + n, left)
                                    sent = (1 - leak) * load(sources[r] + n, left) + leak * kept
                                store(state, left, sent)
                            store(job.sent + at, left, sent)
                            if job.kept:
                                store(job.kept + at, left, kept)
                    i += tall
            if job.splits_units:
                expected += threads
                meet(job.arrivals, expected)


def _splits_units(rows: int, units: int, itemsize: int, parts: int) -> bool:
    weight_bytes = units * units * itemsize
    if units * itemsize < parts * PANEL_BYTES:
        return False
    if rows < parts:
        return weight_bytes >= 128 << 10
    return weight_bytes >= 768 << 10 and rows < 48 * parts


def _launch(
    sent: Tensor,
    kept: Tensor | None,
    inputs: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    timeline: Timeline,
    nonlinearity: int,
    is_linear: bool = True,
    after: Tensor | None = None,
    before: Tensor | None = None,
) -> Tensor:
    """Fill `sent` and `kept`, and return the final values."""
    steps, rows, units = shape = inputs.shape
    if inputs.stride() == (0, 0, 0) and inputs.numel():  # the gradient of a sum
        inputs = dense(inputs[0, 0]).expand(shape)
    elif inputs.stride(2) != 1 or not in_memory(inputs):
        inputs = dense(inputs)
    if 1 not in weight.stride() or not in_memory(weight):
        weight = dense(weight)
    itemsize = inputs.element_size()
    parts = parts_for(steps * (rows + 2) * units * (units + 64), WORK_PER_THREAD)
    splits_units = parts > 1 and _splits_units(rows, units, itemsize, parts)
    arrivals = array.array("q", [0])
    final = inputs.new_empty((rows, units))
    job = Loop(
        sent=sent,
        kept=kept,
        final=final,
        inputs=inputs,
        input_step=inputs.stride(0),
        input_row=inputs.stride(1),
        weight=weight,
        weight_step=weight.stride(0),
        weight_column=weight.stride(1),
        initial=dense(initial),
        leak=dense(leak),
        after=dense(after),
        before=dense(before),
        lengths=dense(timeline.lengths),
        resets=dense(timeline.resets),
        steps=steps,
        rows=rows,
        units=units,
        reverse=int(timeline.reverse),
        is_linear=int(is_linear),
        nonlinearity=nonlinearity,
        splits_units=int(splits_units),
        parts=parts if splits_units else max(1, min(parts, rows)),
        panels=workspace((units * itemsize + PANEL_BYTES) * (units + 1)),
        arrivals=arrivals.buffer_info()[0],
    )
    launch(_run, job, inputs.dtype)
    return final


def recur(
    drive: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    nonlinearity: str,
    timeline: Timeline,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    states = drive if overwrite and drive.is_contiguous() else empty(drive, drive.shape)
    activations = None if leak is None else empty(drive, drive.shape)
    kind = NONLINEARITIES.index(nonlinearity)
    final = _launch(states, activations, drive, weight.T, initial, leak, timeline, kind, False)
    return states, final, activations


def scan(
    inputs: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    after: Tensor | None,
    before: Tensor | None,
    timeline: Timeline,
) -> tuple[Tensor, Tensor]:
    sent = empty(inputs, inputs.shape)
    kept = None if before is None else empty(inputs, inputs.shape)
    final = _launch(sent, kept, inputs, weight, initial, leak, timeline, GIVEN, True, after, before)
    return sent if kept is None else kept, final


def bptt(
    grad_states: Tensor,
    weight: Tensor,
    grad_final: Tensor | None,
    leak: Tensor | None,
    activations: Tensor,
    nonlinearity: str,
    timeline: Timeline,
    keep_totals: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    deltas = empty(activations, activations.shape)
    totals = empty(activations, activations.shape) if keep_totals else None
    kind = NONLINEARITIES.index(nonlinearity)
    before = None if kind == IDENTITY else activations
    at_first = _launch(
        deltas,
        totals,
        grad_states,
        weight,
        grad_final,
        leak,
        timeline.flipped(),
        kind,
        before=before,
    )
    return deltas, totals, at_first
