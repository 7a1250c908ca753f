"""The time loop: one product per step, with two endings, the recurrence and the linear scan.

Threads either take some rows each through all of time, and never meet, or take some units each and
meet after every step. The second way suits few rows and weights too large for one core's cache.
"""

import array
from typing import Any, NamedTuple

from torch import Tensor

from rnn_layer.kernels.cpu import elementary
from rnn_layer.kernels.cpu.pairs import operand_dtype, pair_along, pair_rows, paired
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
    Operands,
    Reals,
    Scratch,
    Vector,
    clear,
    inlined,
    lanes_of,
    load,
    pasted,
    prefetch,
    store,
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
PREFETCH_WORK = 4096  # a smaller tile is over before a prefetch arrives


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
    panels: Scratch  # the packed weight
    zeros: Reals  # one row
    rounded: Reals  # ROW_BLOCK rows for each thread, if the operands are paired
    rounded_row: int
    arrivals: Integers
    operands: Operands = None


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


@inlined
def _pack_weight(job: Loop, first: int, last: int) -> None:
    units, width = job.units, lanes_of(job.sent) * TILE_VECTORS
    target, source = job.panels + first * units, job.weight + first * job.weight_column
    if job.weight_column == 1:
        pack_rows(target, source, job.weight_step, no_indices(), units, last - first, width)
    else:
        pack_columns(target, source, job.weight_column, units, last - first)
    if paired(job.operands):
        pair_rows(target, units, last - first, width)
    clear(job.zeros + first, last - first)


@inlined
def _origin(job: Loop, step: int, t: int, row: int, length: int) -> tuple[int, Reals]:
    """How a row comes to a real step, and the vector that it multiplies by the weight there."""
    t_before = t + 1 if job.reverse else t - 1
    if step > 0 and t_before < length:
        if job.resets and job.resets[max(t, t_before) * job.rows + row]:
            return CUT, job.zeros
        return LINKED, job.sent + (t_before * job.rows + row) * job.units
    if job.is_linear or not job.initial or (job.resets and not job.reverse and job.resets[row]):
        return FRESH, job.zeros
    return FRESH, job.initial + row * job.units


@inlined
def _end_recurrence(job: Loop, total: Vector, previous: Reals, n: int) -> tuple[Vector, Vector]:
    """h = (1 - leak) p + leak g(drive + W p). Returns h and g's output."""
    g = _activate(job.nonlinearity, total)
    if not job.leak:
        return g, g
    leak = load(job.leak + n, job.units - n)
    return (1 - leak) * load(previous + n, job.units - n) + leak * g, g


@inlined
def _end_scan(
    job: Loop, product: Vector, u: Vector, origin: int, state: Reals, at: int, n: int
) -> tuple[Vector, Vector]:
    """y = u + (1 - leak) y_prev + after ((before y_prev) W). Returns before * y, and y."""
    count = job.units - n
    if origin != LINKED:
        product = load(state, count) if origin == FRESH else zeros_like(state)
    else:
        if job.after:
            product *= load(job.after + at, count)
        if job.leak:
            product += (1 - load(job.leak + n, count)) * load(state, count)
    sent = y = elementary.flush(product + u)
    if job.before:
        sent = _times_slope(job.nonlinearity, y, load(job.before + at, count))
    if job.leak and job.nonlinearity != GIVEN:
        sent *= load(job.leak + n, count)
    return elementary.flush(sent), y


@inlined
def _end_row(
    job: Loop, sums: Reals, t: int, row: int, origin: int, source: Reals, first: int, last: int
) -> None:
    lanes, inputs = lanes_of(sums), job.inputs + (t * job.input_step + row * job.input_row)
    for n in range(first, last, lanes):
        count, at = last - n, (t * job.rows + row) * job.units + n
        product, u = load(sums + (n - first), lanes), load(inputs + n, count)
        state = job.final + (row * job.units + n)
        if job.is_linear:
            sent, kept = _end_scan(job, product, u, origin, state, at, n)
        else:
            sent, kept = _end_recurrence(job, product + u, source, n)
        store(state, count, kept if job.is_linear else sent)
        store(job.sent + at, count, sent)
        if job.kept:
            store(job.kept + at, count, kept)


@inlined
def _prefetch_row(job: Loop, t: int, row: int, first: int, last: int) -> None:
    at = (t * job.rows + row) * job.units
    for n in range(first, last, lanes_of(job.sent)):
        prefetch(job.inputs + (t * job.input_step + row * job.input_row + n))
        if job.before:
            prefetch(job.sent + (at + n))
            prefetch(job.before + (at + n))


@pasted
def _advance(
    job: Loop, thread: int, step: int, top: int, bottom: int, first: int, last: int
) -> None:
    """One step of up to ROW_BLOCK rows, for units `first` to `last`."""
    units, width = job.units, lanes_of(job.sent) * TILE_VECTORS
    t = job.steps - 1 - step if job.reverse else step
    sums, sources, lefts = new_sums(job.sent), new_table(job.sent), new_table(job.sent)
    active, origins = new_indices(job.sent), new_indices(job.sent)

    count = 0
    for row in range(top, bottom):
        length = job.lengths[row] if job.lengths else job.steps
        if t >= length:
            at = (t * job.rows + row) * units + first
            clear(job.sent + at, last - first)
            clear(job.kept + at, last - first if job.kept else 0)
            continue
        origin, source = _origin(job, step, t, row, length)
        active[count], origins[count], sources[count], lefts[count] = row, origin, source, source
        if paired(job.operands):
            lefts[count] = job.rounded + (thread * ROW_BLOCK + count) * job.rounded_row
            pair_along(lefts[count], source, units)
        count += 1
    depth = units if step > 0 or (job.initial and not job.is_linear) else 0

    panels = (last - first + width - 1) // width
    for p in range(panels):
        # Alternating the order finds the last step's panels still in the cache.
        j = first + (panels - 1 - p if step % 2 else p) * width
        end, panel, i = min(j + width, last), job.panels + j * units, 0
        while i < count:
            tall = tile_height(count - i)
            for r in range(i, i + tall if (end - j) * tall * units > PREFETCH_WORK else i):
                _prefetch_row(job, t, active[r], j, end)
            multiply_tile(job.operands, sums, lefts + i, 1, panel, tall, end - j, depth)
            for r in range(i, i + tall):
                _end_row(job, sums + (r - i) * width, t, active[r], origins[r], sources[r], j, end)
            i += tall


def _run(jobs: Any, thread: int, threads: int) -> None:
    job = jobs[0]
    threads = min(threads, job.parts)
    if thread >= threads:
        return
    units, lanes = job.units, lanes_of(job.sent)
    width = lanes * TILE_VECTORS
    panels = (units + width - 1) // width
    first = panels * thread // threads * width
    last = min(panels * (thread + 1) // threads * width, units)
    _pack_weight(job, first, last)
    expected = threads
    meet(job.arrivals, expected)

    top, bottom = 0, job.rows
    if not job.splits_units:
        first, last = 0, units
        top = share(job.lengths, job.rows, thread, threads)
        bottom = share(job.lengths, job.rows, thread + 1, threads)
    for row in range(top, bottom):
        initial = job.initial + row * units if job.initial else job.zeros
        for n in range(first, last, lanes):
            store(job.final + (row * units + n), last - n, load(initial + n, last - n))

    blocks = (bottom - top + ROW_BLOCK - 1) // ROW_BLOCK
    for block in range(blocks):
        start = top + (bottom - top) * block // blocks
        stop = top + (bottom - top) * (block + 1) // blocks
        for step in range(job.steps):
            _advance(job, thread, step, start, stop, first, last)
            if job.splits_units:
                expected += threads
                meet(job.arrivals, expected)


def _share_out(steps: int, rows: int, units: int, itemsize: int) -> tuple[int, bool]:
    """How many threads to use, and whether they split the units instead of the rows."""
    parts = parts_for(steps * (rows + 2) * units * (units + 64), WORK_PER_THREAD)
    weight_bytes = units * units * itemsize
    by_rows = max(1, min(parts, rows))
    # Each thread needs enough of the weight to outlast a meeting.
    by_units = min(parts, units * itemsize // PANEL_BYTES, weight_bytes // (64 << 10))
    too_large_for_cache = weight_bytes >= 768 << 10 and rows < 48 * parts
    if by_units > by_rows or (by_units == by_rows > 1 and too_large_for_cache):
        return by_units, True
    return by_rows, False


def _launch(
    sent: Tensor,
    kept: Tensor | None,
    inputs: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    timeline: Timeline,
    nonlinearity: int,
    may_round: bool,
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
    parts, splits_units = _share_out(steps, rows, units, itemsize)
    operands = operand_dtype(inputs.dtype, may_round, rows, units)
    row_bytes = -(-units * itemsize // PANEL_BYTES) * PANEL_BYTES
    rounded_rows = parts * ROW_BLOCK if operands != inputs.dtype else 0
    memory = workspace(row_bytes * (units + 1 + rounded_rows))
    zeros = memory.data_ptr() + row_bytes * units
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
        parts=parts,
        panels=memory,
        zeros=zeros,
        rounded=zeros + row_bytes,
        rounded_row=row_bytes // itemsize,
        arrivals=arrivals.buffer_info()[0],
    )
    launch(_run, job, operands)
    return final


def recur(
    drive: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    nonlinearity: str,
    timeline: Timeline,
    overwrite: bool = False,
    may_round: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    states = drive if overwrite and drive.is_contiguous() else empty(drive, drive.shape)
    activations = None if leak is None else empty(drive, drive.shape)
    kind = NONLINEARITIES.index(nonlinearity)
    final = _launch(
        states, activations, drive, weight.T, initial, leak, timeline, kind, may_round, False
    )
    return states, final, activations


def scan(
    inputs: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    after: Tensor | None,
    before: Tensor | None,
    timeline: Timeline,
    may_round: bool = False,
) -> tuple[Tensor, Tensor]:
    sent = empty(inputs, inputs.shape)
    kept = None if before is None else empty(inputs, inputs.shape)
    final = _launch(
        sent, kept, inputs, weight, initial, leak, timeline, GIVEN, may_round, True, after, before
    )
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
    may_round: bool = False,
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
        may_round,
        before=before,
    )
    return deltas, totals, at_first
