"""The time loop. It takes each step through the stages of any program, as `plan` lays them out.

Threads either take some rows each through all of time, and never meet, or take some units each and
meet within every step. The second way suits few rows and weights too large for one core's cache.
"""

from typing import Annotated, Any, NamedTuple

from llvmlite import ir
from numba import types

from rnn_layer.kernels.cpu import sweeps
from rnn_layer.kernels.cpu.pairs import pair_along, pair_rows, paired
from rnn_layer.kernels.cpu.runtime import meet
from rnn_layer.kernels.cpu.simd import (
    I64,
    LINE_BYTES,
    TILE_VECTORS,
    VECTOR_BYTES,
    Integers,
    Operands,
    PointerType,
    Reals,
    Scratch,
    clear,
    copy,
    emits,
    helper,
    inlined,
    lanes_of,
    nothing,
    pasted,
    prefetch,
    same,
)
from rnn_layer.kernels.cpu.thin import multiply_thin
from rnn_layer.kernels.cpu.tile import (
    multiply_tile,
    new_indices,
    new_table,
    no_indices,
    no_table,
    pack_columns,
    pack_rows,
    share,
    tile_height,
)

SWEEP, PRODUCT, GATHER, SCATTER = range(4)
HOME, CARRY, TOTAL = range(3)
PREFETCH_WORK = 2048  # a smaller tile is over before a prefetch arrives


class Operand(NamedTuple):
    """A tensor of this call. Strides count bytes."""

    address: int
    by_step: int
    by_row: int


class Site(NamedTuple):
    """Where a value lies, for any call: in an operand or, with -1, among the rows' homes."""

    operand: int
    offset: int
    by_parity: int  # a home has two halves, and steps take turns with them
    kind: int = HOME


class Place(NamedTuple):
    """Where a value lies, for one thread and its present block of rows."""

    address: int
    by_step: int
    by_parity: int
    by_row: int


class Stage(NamedTuple):
    kind: int
    width: int
    meets: int  # it reads units that another thread may have written
    address: int = 0  # of a sweep's function, or of a gather's or scatter's units
    depth: int = 0
    source: int = 0  # places
    target: int = 0
    matrix: int = 0  # an operand, whose two strides are along the depth and along the width
    panels: int = -1  # where it is packed, in numbers; a thin one is not
    packs: int = 0  # no earlier stage has packed it
    reads_carry: int = 0  # so it is zero at a first step that starts from zeros
    serves_carries: int = 0  # and nothing else, so a last step may have no need of it
    prefetches: int = 0


class Span(NamedTuple):
    """A carry, an output, a total, or a sequence to prefetch."""

    place: int
    width: int
    initial: int = 0  # operands: what a carry starts from, and where it or a total ends up
    final: int = 0


class Job(NamedTuple):
    stages: Annotated[Any, Stage]
    sites: Annotated[Any, Site]
    spans: Annotated[Any, Span]  # carries, outputs, totals, and what to prefetch
    stage_count: int
    site_count: int
    carries_end: int
    outputs_end: int
    totals_end: int
    span_count: int
    home_bytes: int  # for one row
    rounded_row: int  # numbers in a row of paired operands
    tensors: Annotated[Any, Operand]
    lengths: Integers
    steps: int
    rows: int
    reverse: int
    starts_cold: int
    needs_finals: int
    pools_rows: int
    packs: int  # the matrices are used often enough to repay it
    splits_units: int
    block_rows: int
    parts: int
    panels: Scratch
    homes: Integers  # `block_rows` rows for each thread, or for all if they split the units
    places: Annotated[Any, Place]  # `site_count` for each thread
    rounded: Reals  # `block_rows` rows for each thread
    arrivals: Integers
    operands: Operands = None


@emits(same)
def _pointer(builder: ir.IRBuilder, like: ir.Value, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, like.type)


@emits(nothing)
def _sweep(
    builder: ir.IRBuilder,
    address: ir.Value,
    places: ir.Value,
    t: ir.Value,
    parity: ir.Value,
    rows: ir.Value,
    count: ir.Value,
    first: ir.Value,
    last: ir.Value,
) -> None:
    function = builder.inttoptr(address, sweeps.SIGNATURE.as_pointer())
    words = builder.bitcast(places, I64.as_pointer())
    builder.call(function, [words, t, parity, rows, count, first, last])


@inlined
def _at(like: Reals, place: Place, t: int, parity: int, row: int) -> Reals:
    moved = t * place.by_step + parity * place.by_parity + row * place.by_row
    return _pointer(like, place.address + moved)


@inlined
def _own_units(like: Reals, width: int, member: int, members: int) -> tuple[int, int]:
    """One thread's share, in whole panels."""
    if members == 1:
        return 0, width
    panel = lanes_of(like) * TILE_VECTORS
    panels = (width + panel - 1) // panel
    first, last = panels * member // members * panel, panels * (member + 1) // members * panel
    return first, min(last, width)


@helper
def _pack(
    operands: Operands, panels: Reals, matrix: Operand, depth: int, first: int, last: int
) -> None:
    width, size = lanes_of(panels) * TILE_VECTORS, _itemsize(panels)
    target, source = (
        panels + first * depth,
        _pointer(panels, matrix.address + first * matrix.by_row),
    )
    if matrix.by_row == size:
        pack_rows(target, source, matrix.by_step // size, no_indices(), depth, last - first, width)
    else:
        pack_columns(target, source, matrix.by_row // size, depth, last - first)
    if paired(operands):
        pair_rows(target, depth, last - first, width)


@inlined
def _itemsize(like: Reals) -> int:
    return VECTOR_BYTES // lanes_of(like)


@helper
def _transfer(
    kind: int, units: Integers, source: Reals, target: Reals, depth: int, width: int
) -> None:
    if kind == SCATTER:
        clear(target, width)
        for k in range(depth):
            target[units[k]] += source[k]
    else:
        for n in range(width):
            target[n] = source[units[n]]


@pasted
def _multiply(
    job: Job,
    stage: Stage,
    places: Any,
    thread: int,
    step: int,
    t: int,
    active: Integers,
    count: int,
    first: int,
    last: int,
) -> None:
    """One product, for the active rows and for units `first` to `last`."""
    like, parity, depth = job.panels, step & 1, stage.depth
    lefts, targets = new_table(like), new_table(like)
    source, target = places[stage.source], places[stage.target]
    for i in range(count):
        lefts[i] = _at(like, source, t, parity, active[i])
        targets[i] = _at(like, target, t, parity, active[i])
    if step == 0 and job.starts_cold and stage.reads_carry:
        for i in range(count):
            clear(targets[i] + first, last - first)
        return
    if stage.panels < 0 or not job.packs:
        matrix, size = job.tensors[stage.matrix], _itemsize(like)
        right, by_step = _pointer(like, matrix.address), matrix.by_step // size
        multiply_thin(
            targets, lefts, count, right, by_step, matrix.by_row // size, depth, first, last
        )
        return
    for i in range(count if paired(job.operands) else 0):
        rounded = job.rounded + (thread * job.block_rows + i) * job.rounded_row
        pair_along(rounded, lefts[i], depth)
        lefts[i] = rounded

    width, coming = lanes_of(like) * TILE_VECTORS, t - 1 if job.reverse else t + 1
    panels = (last - first + width - 1) // width
    for p in range(panels):
        # Alternating the order finds the last step's panels still in the cache.
        j = first + (panels - 1 - p if parity else p) * width
        wide, panel, i = min(width, last - j), job.panels + (stage.panels + j * depth), 0
        while i < count:
            tall = tile_height(count - i)
            if stage.prefetches and wide * tall * depth > PREFETCH_WORK:
                for k in range(job.totals_end, job.span_count):
                    for r in range(i, i + tall):
                        ahead = _at(like, places[job.spans[k].place], coming, 0, active[r]) + j
                        for n in range(0, wide, LINE_BYTES // _itemsize(like)):
                            prefetch(ahead + n)
            multiply_tile(
                job.operands, targets + i, no_table(like), j, lefts + i, 1, panel, width, tall,
                wide, depth,
            )  # fmt: skip
            i += tall


@emits(lambda _: types.int64)
def _address(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, I64)


@emits(lambda _: PointerType(types.float64))
def _doubles(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.DoubleType().as_pointer())


@helper
def _locate(jobs: Any, places: Any, thread: int, top: int) -> None:
    """Find each site, for the block of rows that begins at `top`."""
    job = jobs[0]
    homes = (
        _address(job.homes) + (0 if job.splits_units else thread) * job.block_rows * job.home_bytes
    )
    for i in range(job.site_count):
        site = job.sites[i]
        if site.operand >= 0:
            tensor = job.tensors[site.operand]
            places[i] = Place(tensor.address + site.offset, tensor.by_step, 0, tensor.by_row)
            continue
        # With units split, another thread may still be reading what the last step left in a home.
        by_parity = site.by_parity if site.kind == CARRY or job.splits_units else 0
        by_row = 0 if site.kind == TOTAL and job.pools_rows else job.home_bytes
        places[i] = Place(homes - top * by_row + site.offset, 0, by_parity, by_row)


@helper
def _begin(
    jobs: Any, places: Any, top: int, bottom: int, member: int, members: int, clears: int
) -> None:
    """Put the initial carries of some rows in their homes, and zeros in the totals'."""
    job = jobs[0]
    like = job.panels
    for k in range(job.carries_end):
        span = job.spans[k]
        first, last = _own_units(like, span.width, member, members)
        initial = job.tensors[span.initial]
        for i in range(2 * top, 2 * bottom):  # a row may begin at a step of either parity
            home = _at(like, places[span.place], 0, i & 1, i >> 1) + first
            if job.starts_cold:
                clear(home, last - first)
            else:
                copy(
                    home,
                    _pointer(like, initial.address + (i >> 1) * initial.by_row) + first,
                    last - first,
                )
    for k in range(job.outputs_end, job.totals_end if clears else 0):
        place = places[job.spans[k].place]
        first, last = _own_units(like, job.spans[k].width, member, members)
        for row in range(top, top + 1 if job.pools_rows else bottom):
            clear(_doubles(place.address + row * place.by_row) + first, last - first)


@helper
def _end(jobs: Any, places: Any, top: int, bottom: int, member: int, members: int) -> None:
    """Copy the final carries of some rows from their homes."""
    job = jobs[0]
    for k in range(job.carries_end):
        span = job.spans[k]
        first, last = _own_units(job.panels, span.width, member, members)
        final = job.tensors[span.final]
        for row in range(top, bottom):
            ends = job.lengths[row] if job.lengths and not job.reverse else job.steps
            home = _at(job.panels, places[span.place], 0, ends & 1, row) + first
            copy(
                _pointer(job.panels, final.address + row * final.by_row) + first, home, last - first
            )


@helper
def _round_totals(
    jobs: Any, places: Any, top: int, bottom: int, member: int, members: int, terms: int
) -> None:
    """Totals run in float64, because each is one long sum. Pooled, each thread has a term."""
    job = jobs[0]
    for k in range(job.outputs_end, job.totals_end):
        span = job.spans[k]
        place, final = places[span.place], job.tensors[span.final]
        first, last = _own_units(job.panels, span.width, member, members)
        for row in range(top, bottom):
            sums = _doubles(place.address + row * place.by_row)
            target = _pointer(job.panels, final.address + row * final.by_row)
            for term in range(1, terms):
                for n in range(first, last):
                    sums[n] += sums[term * job.block_rows * job.home_bytes // 8 + n]
            for n in range(first, last):
                target[n] = sums[n]


def run(jobs: Any, thread: int, threads: int) -> None:
    job = jobs[0]
    threads = min(threads, job.parts)
    if thread >= threads:
        return
    like, places, active = job.panels, job.places + thread * job.site_count, new_indices(job.panels)
    for s in range(job.stage_count if job.packs else 0):
        stage = job.stages[s]
        first, last = _own_units(like, stage.width, thread, threads)
        if stage.packs and first < last:
            matrix = job.tensors[stage.matrix]
            _pack(job.operands, job.panels + stage.panels, matrix, stage.depth, first, last)
    expected = threads
    meet(job.arrivals, expected)

    member, members, start, stop = thread, threads, 0, job.rows
    if not job.splits_units:
        member, members = 0, 1
        start = share(job.lengths, job.rows, thread, threads)
        stop = share(job.lengths, job.rows, thread + 1, threads)
    blocks = max(1, (stop - start + job.block_rows - 1) // job.block_rows)
    for block in range(blocks):
        top = start + (stop - start) * block // blocks
        bottom = start + (stop - start) * (block + 1) // blocks
        _locate(jobs, places, thread, top)
        _begin(jobs, places, top, bottom, member, members, int(block == 0 or not job.pools_rows))
        for step in range(job.steps):
            t, count = job.steps - 1 - step if job.reverse else step, 0
            for row in range(top, bottom):
                if not job.lengths or t < job.lengths[row]:
                    active[count] = row
                    count += 1
                    continue
                for k in range(job.carries_end, job.outputs_end):
                    span = job.spans[k]
                    first, last = _own_units(like, span.width, member, members)
                    clear(_at(like, places[span.place], t, 0, row) + first, last - first)
            for s in range(job.stage_count if count else 0):
                stage = job.stages[s]
                if stage.meets and members > 1:
                    expected += members
                    meet(job.arrivals, expected)
                first, last = _own_units(like, stage.width, member, members)
                if first >= last:
                    continue
                if stage.kind == SWEEP:
                    _sweep(stage.address, places, t, step & 1, active, count, first, last)
                elif stage.kind != PRODUCT:
                    for i in range(count):
                        source = _at(like, places[stage.source], t, step & 1, active[i])
                        target = _at(like, places[stage.target], t, step & 1, active[i])
                        units = _pointer(active, stage.address)
                        _transfer(stage.kind, units, source, target, stage.depth, stage.width)
                elif job.needs_finals or not stage.serves_carries or step + 1 < job.steps:
                    _multiply(job, stage, places, thread, step, t, active, count, first, last)

        if members > 1:
            expected += members
            meet(job.arrivals, expected)
        if job.needs_finals:
            _end(jobs, places, top, bottom, member, members)
        if not job.pools_rows:
            _round_totals(jobs, places, top, bottom, member, members, 1)
        if members > 1 and block + 1 < blocks:  # which will use the same homes
            expected += members
            meet(job.arrivals, expected)
    if job.pools_rows and job.totals_end > job.outputs_end:
        meet(job.arrivals, expected + threads)
        _round_totals(jobs, places, 0, int(thread == 0), 0, 1, threads // members)
