"""The register tile that every product is made of, and the packing of its operands.

The right operand is packed into panels: TILE_VECTORS vectors side by side, for all of the depth.
The left operand is read one number at a time, through a table with a pointer for each row.
"""

import itertools

from llvmlite import ir
from numba import types
from numba.core import cgutils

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


@emits(nothing)
def multiply_tile(
    builder: ir.IRBuilder,
    sums: ir.Value,
    left: ir.Value,
    left_step: ir.Value,
    panel: ir.Value,
    rows: ir.Value,
    vectors: ir.Value,
    depth: ir.Value,
) -> None:
    """sums[i, :] = Σ_k left[i][k * left_step] * panel[k, :], with a loop for each tile shape."""
    vector = vector_of(panel.type.pointee)
    lanes, width = vector.count, vector.count * TILE_VECTORS
    done = builder.append_basic_block()
    shapes = builder.switch(builder.add(builder.mul(rows, I64(TILE_VECTORS)), vectors), done)

    for height, across in itertools.product(range(1, TILE_ROWS + 1), range(1, TILE_VECTORS + 1)):
        case = builder.append_basic_block()
        shapes.add_case(I64(height * TILE_VECTORS + across), case)
        builder.position_at_end(case)
        starts = [builder.load(builder.gep(left, [I64(i)])) for i in range(height)]
        cells = list(itertools.product(range(height), range(across)))
        outputs = [builder.gep(sums, [I64(i * width + j * lanes)]) for i, j in cells]
        for output in outputs:
            write(builder, output, vector(None))

        with cgutils.for_range_slice(builder, I64(0), depth, I64(SUM_BLOCK)) as (first, _):
            last = call(builder, "llvm.smin.i64", I64, builder.add(first, I64(SUM_BLOCK)), depth)
            entry, body, after = builder.block, *(builder.append_basic_block() for _ in range(2))
            builder.branch(body)
            builder.position_at_end(body)
            k, partial = builder.phi(I64), [builder.phi(vector) for _ in cells]
            line, offset = builder.mul(k, I64(width)), builder.mul(k, left_step)
            right = [
                read(builder, builder.gep(panel, [builder.add(line, I64(j * lanes))]))
                for j in range(across)
            ]
            updated = []
            for i, start in enumerate(starts):
                factor = splat(builder, builder.load(builder.gep(start, [offset])), lanes)
                for j in range(across):
                    terms = factor, right[j], partial[i * across + j]
                    updated.append(call(builder, f"llvm.fmuladd.{suffix(vector)}", vector, *terms))
            following = builder.add(k, I64(1))
            for phi, initial, then in zip(
                [k, *partial],
                [first] + [vector(None)] * len(cells),
                [following, *updated],
                strict=True,
            ):
                phi.add_incoming(initial, entry)
                phi.add_incoming(then, body)
            builder.cbranch(builder.icmp_signed("<", following, last), body, after)
            builder.position_at_end(after)
            for output, value in zip(outputs, updated, strict=True):
                write(builder, output, builder.fadd(read(builder, output), value))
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
def pack_columns(panel: Reals, source: Reals, stride: int, depth: int, columns: int) -> None:
    """Fill one panel from a matrix whose columns are contiguous, `stride` apart."""
    lanes = lanes_of(panel)
    width = lanes * TILE_VECTORS
    for j in range(0, columns, lanes):
        squares = depth - depth % lanes if j + lanes <= columns else 0
        for k in range(0, squares, lanes):
            _transpose_square(panel + (k * width + j), source + (j * stride + k), stride)
        for k in range(squares, depth):
            write(panel + (k * width + j), load(source, 0))
            for i in range(j, min(j + lanes, columns)):
                panel[k * width + i] = source[i * stride + k]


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
