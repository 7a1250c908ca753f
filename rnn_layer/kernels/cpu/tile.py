"""The register tile that every product is made of, and the packing of its operands.

The right operand is packed into panels: TILE_VECTORS vectors side by side, for all of the depth.
The left operand is read one number at a time, through a table with a pointer for each row.
"""

import itertools
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rnn_layer.kernels.cpu import pairs
from rnn_layer.kernels.cpu.simd import (
    I32,
    I64,
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR_BYTES,
    Integers,
    PointerType,
    Reals,
    call,
    emits,
    helper,
    inlined,
    lanes_of,
    load,
    nothing,
    on_stack,
    prefetch,
    read,
    splat,
    suffix,
    vector_of,
    write,
    zeros_like,
)

SUM_BLOCK = 128  # longer runs of additions lose more to rounding than torch's products do
ROW_BLOCK = 16 * TILE_ROWS
DEPTH_BLOCK = 256
PREFETCH_ROWS = 8

new_sums = on_stack(TILE_ROWS * TILE_VECTORS * VECTOR_BYTES // 8, lambda reals: reals)
new_table = on_stack(ROW_BLOCK, PointerType)
new_indices = on_stack(max(ROW_BLOCK, DEPTH_BLOCK), lambda _: PointerType(types.int64))


@emits(lambda: PointerType(types.int64))
def no_indices(builder: ir.IRBuilder) -> ir.Value:
    return I64.as_pointer()(None)


@emits(PointerType)
def no_table(builder: ir.IRBuilder, like: ir.Value) -> ir.Value:
    return like.type.as_pointer()(None)


def _emit_run(
    builder: ir.IRBuilder,
    multiply_add: Callable[..., ir.Value],
    starts: list[ir.Value],
    left_step: ir.Value,
    panel: ir.Value,
    pitch: ir.Value,
    across: int,
    first: ir.Value,
    last: ir.Value,
) -> list[ir.Value]:
    """Emit the innermost loop, from `first` to `last`. Return its sums, which stay in registers."""
    vector = vector_of(panel.type.pointee)
    entry, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    k, before = builder.phi(I64), [builder.phi(vector) for _ in range(len(starts) * across)]
    line = builder.gep(panel, [builder.mul(k, pitch)])
    right = [read(builder, builder.gep(line, [I64(j * vector.count)])) for j in range(across)]
    offset, sums = builder.mul(k, left_step), list[ir.Value]()
    for start in starts:
        factor = splat(builder, builder.load(builder.gep(start, [offset])), vector.count)
        for part in right:
            sums.append(multiply_add(builder, factor, part, before[len(sums)]))
    following = builder.add(k, I64(1))
    k.add_incoming(first, entry)
    k.add_incoming(following, body)
    for phi, value in zip(before, sums, strict=True):
        phi.add_incoming(vector(None), entry)
        phi.add_incoming(value, body)
    builder.cbranch(builder.icmp_signed("<", following, last), body, after)
    builder.position_at_end(after)
    return sums


def _cells(
    builder: ir.IRBuilder, table: ir.Value, offset: ir.Value, height: int, across: int
) -> list[ir.Value]:
    rows = [
        builder.gep(builder.load(builder.gep(table, [I64(i)])), [offset]) for i in range(height)
    ]
    lanes = vector_of(rows[0].type.pointee).count
    return [builder.gep(row, [I64(j * lanes)]) for row in rows for j in range(across)]


def _multiply_add(builder: ir.IRBuilder, *terms: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.{suffix(terms[0].type)}", terms[0].type, *terms)


@emits(nothing)
def multiply_tile(
    builder: ir.IRBuilder,
    operands: ir.Value,
    targets: ir.Value,
    addends: ir.Value,
    offset: ir.Value,
    left: ir.Value,
    left_step: ir.Value,
    panel: ir.Value,
    pitch: ir.Value,
    rows: ir.Value,
    columns: ir.Value,
    depth: ir.Value,
) -> None:
    """targets[i][offset:] = addends[i][offset:] + Σ_k left[i][k * left_step] * panel[k * pitch :]

    It writes whole vectors, and has a loop for each tile shape. `addends` may be null, and the
    depth must not be zero.
    """
    vector, multiply_add = vector_of(panel.type.pointee), _multiply_add
    if pairs.is_paired(operands):
        multiply_add, depth = pairs.multiply_add, builder.lshr(builder.add(depth, I64(1)), I64(1))
    vectors = builder.udiv(builder.add(columns, I64(vector.count - 1)), I64(vector.count))
    done = builder.append_basic_block()
    shapes = builder.switch(builder.add(builder.mul(rows, I64(TILE_VECTORS)), vectors), done)

    for height, across in itertools.product(range(1, TILE_ROWS + 1), range(1, TILE_VECTORS + 1)):
        case = builder.append_basic_block()
        shapes.add_case(I64(height * TILE_VECTORS + across), case)
        builder.position_at_end(case)
        starts = [builder.load(builder.gep(left, [I64(i)])) for i in range(height)]
        with cgutils.for_range_slice(builder, I64(0), depth, I64(SUM_BLOCK)) as (first, _):
            last = call(builder, "llvm.smin.i64", I64, builder.add(first, I64(SUM_BLOCK)), depth)
            run = _emit_run(
                builder, multiply_add, starts, left_step, panel, pitch, across, first, last
            )
            before = builder.select(builder.icmp_signed("==", first, I64(0)), addends, targets)
            bare = builder.block
            with builder.if_then(cgutils.is_not_null(builder, before)):
                terms = zip(_cells(builder, before, offset, height, across), run, strict=True)
                sums, added = [builder.fadd(read(builder, at), v) for at, v in terms], builder.block
            merged = [builder.phi(vector) for _ in run]
            for phi, alone, both in zip(merged, run, sums, strict=True):
                phi.add_incoming(alone, bare)
                phi.add_incoming(both, added)
            for at, phi in zip(
                _cells(builder, targets, offset, height, across), merged, strict=True
            ):
                write(builder, at, phi)
        builder.branch(done)
    builder.position_at_end(done)


@emits(nothing)
def _transpose_square(
    builder: ir.IRBuilder, target: ir.Value, source: ir.Value, stride: ir.Value
) -> None:
    """Transpose lanes x lanes numbers into a panel, by interleaving the rows log2(lanes) times."""
    lanes = vector_of(source.type.pointee).count
    half = lanes // 2
    rows = [read(builder, builder.gep(source, [builder.mul(stride, I64(i))])) for i in range(lanes)]
    orders = [
        ir.VectorType(I32, lanes)([start + i // 2 + i % 2 * lanes for i in range(lanes)])
        for start in (0, half)
    ]
    for _ in range(lanes.bit_length() - 1):
        rows = [
            builder.shuffle_vector(rows[i], rows[i + half], order)
            for i in range(half)
            for order in orders
        ]
    for i, row in enumerate(rows):
        write(builder, builder.gep(target, [I64(i * lanes * TILE_VECTORS)]), row)


@helper
def pack_rows(
    panels: Reals,
    source: Reals,
    stride: int,
    picked: Integers,
    depth: int,
    columns: int,
    width: int,
) -> None:
    """Fill panels of `width` from contiguous rows, `stride` apart: the picked ones, or else all."""
    lanes = lanes_of(panels)
    for k in range(depth):
        later = min(k + PREFETCH_ROWS, depth - 1)
        row = source + (picked[k] if picked else k) * stride
        coming = source + (picked[later] if picked else later) * stride
        for start in range(0, columns, width):
            line = panels + (start * depth + k * width)
            for j in range(start, min(start + width, columns), lanes):
                prefetch(coming + j)
                write(line + (j - start), load(row + j, columns - j))


@helper
def pack_columns(panels: Reals, source: Reals, stride: int, depth: int, columns: int) -> None:
    """Fill panels from contiguous columns, `stride` apart."""
    lanes = lanes_of(panels)
    width = lanes * TILE_VECTORS
    for j in range(0, columns, lanes):
        target, column = panels + (j // width * width * depth + j % width), source + j * stride
        squares = depth - depth % lanes if j + lanes <= columns else 0
        for k in range(0, squares, lanes):
            _transpose_square(target + k * width, column + k, stride)
        for k in range(squares, depth):
            write(target + k * width, zeros_like(target))
            for i in range(min(lanes, columns - j)):
                target[k * width + i] = column[i * stride + k]


@inlined
def tile_height(rows: int) -> int:
    """Rows for the next tile, so that the last tiles are even and none is left nearly empty."""
    if rows >= 3 * TILE_ROWS:
        return TILE_ROWS
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    return (rows + tiles - 1) // tiles


@helper
def share(costs: Integers, count: int, part: int, parts: int) -> int:
    """Where `part` of `parts` begins, if each is to cost the same. Null costs are all equal."""
    if not costs or part == 0 or part == parts:
        return count * part // parts
    total = 0
    for i in range(count):
        total += int(costs[i])
    remaining, start = total * part // parts, 0
    while remaining > 0:
        remaining -= int(costs[start])
        start += 1
    return start
