"""The large matrix products around the time loop, on the same tile as the loop.

They skip masked rows, which a BLAS cannot, and use the widest vectors on every vendor's processor.
"""

from typing import Any, NamedTuple

from torch import Tensor

from rnn_layer.kernels import reference
from rnn_layer.kernels.cpu.runtime import dense, empty, in_memory, launch, parts_for, workspace
from rnn_layer.kernels.cpu.simd import (
    TILE_VECTORS,
    VECTOR_BYTES,
    Flags,
    Integers,
    Reals,
    inlined,
    lanes_of,
    load,
    prefetch,
    store,
    zeros_like,
)
from rnn_layer.kernels.cpu.tile import (
    DEPTH_BLOCK,
    ROW_BLOCK,
    multiply_tile,
    new_indices,
    new_sums,
    new_table,
    pack_columns,
    pack_rows,
    share,
    tile_height,
)

BY_ROWS, BY_COLUMNS, BY_DEPTH = range(3)
COLUMN_BYTES = 2048  # so that a packed block of the right operand stays in the second-level cache
LEFT_PITCH = ROW_BLOCK + 16  # an odd number of cache lines
SCRATCH_BYTES = DEPTH_BLOCK * (COLUMN_BYTES + LEFT_PITCH * 8)
WORK_PER_THREAD = 1 << 19
FEWEST_ROWS = 4  # below this, packing the other operand costs more than the product
SMALLEST_WORK = 1 << 17  # below this, torch is done before a launch would be


class Product(NamedTuple):
    """out (rows, columns) = left (rows, depth) @ right (depth, columns). Strides are in elements."""

    out: Reals
    left: Reals
    left_row: int
    left_step: int
    right: Reals
    right_step: int
    right_column: int
    bias: Reals
    accumulate: int
    row_mask: Flags
    step_mask: Flags
    rows: int
    columns: int
    depth: int
    split: int  # BY_DEPTH writes one `out` for each part
    parts: int
    scratch: Reals


@inlined
def _pick(indices: Integers, limit: int, mask: Flags, start: int, stop: int) -> tuple[int, int]:
    """List up to `limit` indices that the mask keeps. Return their count and where to go on."""
    count = 0
    while start < stop and count < limit:
        indices[count] = start
        count += 1 if not mask or mask[start] else 0
        start += 1
    return count, start


def _multiply(jobs: Any, thread: int, threads: int) -> None:
    job = jobs[0]
    lanes = lanes_of(job.out)
    width, itemsize = lanes * TILE_VECTORS, VECTOR_BYTES // lanes
    block = COLUMN_BYTES // itemsize
    sums, lefts = new_sums(job.out), new_table(job.out)
    rows, steps = new_indices(job.out), new_indices(job.out)

    for part in range(thread, job.parts, threads):
        panels = job.scratch + part * (SCRATCH_BYTES // itemsize)
        left_block = panels + DEPTH_BLOCK * block
        out = job.out
        top, bottom, first, last, near, far = 0, job.rows, 0, job.columns, 0, job.depth
        if job.split == BY_ROWS:
            top = share(job.row_mask, job.rows, part, job.parts)
            bottom = share(job.row_mask, job.rows, part + 1, job.parts)
        elif job.split == BY_COLUMNS:
            vectors = (job.columns + lanes - 1) // lanes
            first = vectors * part // job.parts * lanes
            last = min(vectors * (part + 1) // job.parts * lanes, last)
        else:
            near = share(job.step_mask, job.depth, part, job.parts)
            far = share(job.step_mask, job.depth, part + 1, job.parts)
            out += part * job.rows * job.columns

        if job.row_mask:
            for row in range(top, bottom):
                if not job.row_mask[row]:
                    for j in range(first, last, lanes):
                        store(out + (row * job.columns + j), last - j, zeros_like(out))

        for column in range(first, last, block):
            columns = min(block, last - column)
            step = near
            while True:
                start = step
                depth, step = _pick(steps, DEPTH_BLOCK, job.step_mask, start, far)
                if job.right_column == 1:
                    source = job.right + column
                    pack_rows(panels, source, job.right_step, steps, depth, columns, width)
                else:
                    for j in range(0, columns, width):
                        source = job.right + ((column + j) * job.right_column + start)
                        count = min(width, columns - j)
                        pack_columns(panels + j * depth, source, job.right_column, depth, count)

                row = top
                while row < bottom:
                    height, row = _pick(rows, ROW_BLOCK, job.row_mask, row, bottom)
                    if job.left_row == 1 and not job.row_mask:
                        # A copy, because steps a power of two apart would share a few cache sets.
                        left_step, source = LEFT_PITCH, job.left + rows[0]
                        pack_rows(
                            left_block, source, job.left_step, steps, depth, height, left_step
                        )
                        for i in range(height):
                            lefts[i] = left_block + i
                    else:
                        left_step = job.left_step
                        for i in range(height):
                            lefts[i] = job.left + (rows[i] * job.left_row + start * left_step)

                    i = 0
                    while i < height:
                        tall = tile_height(height - i)
                        for j in range(0, columns, width):
                            wide = min(width, columns - j)
                            corner = out + (column + j)
                            for r in range(tall):
                                for n in range(0, wide, lanes):
                                    prefetch(corner + (rows[i + r] * job.columns + n))
                            vectors = (wide + lanes - 1) // lanes
                            panel = panels + j * depth
                            multiply_tile(sums, lefts + i, left_step, panel, tall, vectors, depth)
                            for r in range(tall):
                                target = corner + rows[i + r] * job.columns
                                for n in range(0, wide, lanes):
                                    value = load(sums + (r * width + n), lanes)
                                    if job.accumulate or start > near:
                                        value += load(target + n, wide - n)
                                    elif job.bias:
                                        value += load(job.bias + (column + j + n), wide - n)
                                    store(target + n, wide - n, value)
                        i += tall
                if step >= far:
                    break


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    spare: Tensor | None = None,
) -> Tensor:
    columns, depth = weight.shape
    shape = (*x.shape[:-1], columns)
    rows = x.shape[:-1].numel()
    work = rows * columns * depth
    if mask is None and (rows < FEWEST_ROWS or work < SMALLEST_WORK):
        return reference.linear(x, weight, bias)
    if 1 not in weight.stride() or not in_memory(weight):
        weight = dense(weight)
    out = empty(x, shape) if spare is None else spare[:rows]
    parts = parts_for(work + 16 * rows * columns, WORK_PER_THREAD)
    job = Product(
        out=out,
        left=dense(x),
        left_row=depth,
        left_step=1,
        right=weight,
        right_step=weight.stride(1),
        right_column=weight.stride(0),
        bias=dense(bias),
        accumulate=0,
        row_mask=dense(mask),
        step_mask=None,
        rows=rows,
        columns=columns,
        depth=depth,
        split=BY_ROWS if rows > columns or columns < 64 * parts else BY_COLUMNS,
        parts=parts,
        scratch=workspace(parts * SCRATCH_BYTES),
    )
    launch(_multiply, job, x.dtype)
    return out


def outer(
    left: Tensor, right: Tensor, mask: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    rows, columns, depth = left.shape[-1], right.shape[-1], left.shape[:-1].numel()
    work = rows * columns * depth
    if mask is None and work < SMALLEST_WORK:
        return reference.outer(left, right, None, total)
    if columns < 16 and rows > columns:  # the longer side fills the vectors better
        product = outer(right, left, mask).T
        return product.contiguous() if total is None else total.add_(product)
    parts = parts_for(work + 16 * (rows * columns + rows * depth), WORK_PER_THREAD)
    by_depth = parts > 1 and depth > 2 * parts * max(rows, columns)
    if by_depth:
        out = empty(left, (parts, rows, columns))
    else:
        out = empty(left, (rows, columns)) if total is None else dense(total)
    job = Product(
        out=out,
        left=dense(left),
        left_row=1,
        left_step=rows,
        right=dense(right),
        right_step=columns,
        right_column=1,
        bias=None,
        accumulate=int(total is not None and not by_depth),
        row_mask=None,
        step_mask=dense(mask),
        rows=rows,
        columns=columns,
        depth=depth,
        split=BY_DEPTH if by_depth else BY_ROWS if rows >= columns else BY_COLUMNS,
        parts=parts,
        scratch=workspace(parts * SCRATCH_BYTES),
    )
    launch(_multiply, job, left.dtype)
    if not by_depth:
        return out
    return out.sum(0) if total is None else total.add_(out.sum(0))
