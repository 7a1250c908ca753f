"""The large matrix products around the time loop, on the same tile as the loop.

They skip masked rows, which a BLAS cannot, and use the widest vectors on every vendor's processor.
"""

import re
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch
from torch import Tensor

from rnn_layer.kernels import reference
from rnn_layer.kernels.cpu.pairs import operand_dtype, pair_along, pair_rows, paired
from rnn_layer.kernels.cpu.runtime import dense, empty, in_memory, launch, parts_for, workspace
from rnn_layer.kernels.cpu.simd import (
    LINE_BYTES,
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR_BYTES,
    Flags,
    Integers,
    Operands,
    Reals,
    Scratch,
    Table,
    clear,
    copy,
    inlined,
    lanes_of,
    pasted,
    prefetch,
)
from rnn_layer.kernels.cpu.tile import (
    DEPTH_BLOCK,
    ROW_BLOCK,
    multiply_tile,
    new_indices,
    new_sums,
    new_table,
    no_table,
    pack_columns,
    pack_rows,
    share,
    tile_height,
)

BY_ROWS, BY_COLUMNS, BY_DEPTH = range(3)
COLUMN_VECTORS = 2048 // VECTOR_BYTES  # a packed block then stays in the second-level cache
LEFT_PITCH = ROW_BLOCK + 16  # an odd number of cache lines
SCRATCH_BYTES = DEPTH_BLOCK * (COLUMN_VECTORS * VECTOR_BYTES + LEFT_PITCH * 8)
WORK_PER_THREAD = 1 << 19
FEWEST_ROWS = 4  # below this, packing the other operand costs more than the product
MOST_UNPACKED = 1 << 15  # rows of the result times the pitch of a right operand that is not packed
DEEPEST_UNPACKED = 4096  # a deeper weight comes from memory, and packing prefetches it
SMALLEST_WORK = 1 << 17  # below this, torch is done before a launch would be
SMALLEST_BLAS_SIDE = 256


def blas_is_faster(processor: str, torch_build: str) -> bool:
    """By a fixed rule and never by timing, so that results repeat. `processor` is LLVM's name."""
    # From Zen 4 on, our vectors are wider than those that MKL uses on AMD's processors.
    is_ours = re.fullmatch(r"znver(?![123]$)\d+", processor)
    return not is_ours and bool(re.search("BLAS_INFO=(mkl|accelerate)", torch_build))


PREFERS_BLAS = blas_is_faster(llvm.get_host_cpu_name(), torch.__config__.show())


def _suits_torch(rows: int, columns: int, depth: int, is_rounded: bool) -> bool:
    """For a product without a mask."""
    side = min(rows, columns, depth)
    return side == 1 or (PREFERS_BLAS and side >= SMALLEST_BLAS_SIDE and not is_rounded)


class Product(NamedTuple):
    """out (rows, columns) = left (rows, depth) @ right (depth, columns). Strides count numbers."""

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
    scratch: Scratch
    operands: Operands = None


@inlined
def _pick(indices: Integers, limit: int, mask: Flags, start: int, stop: int) -> tuple[int, int]:
    """List up to `limit` indices that the mask keeps. Return their count and where to go on."""
    count = 0
    while start < stop and count < limit:
        indices[count] = start
        count += 1 if not mask or mask[start] else 0
        start += 1
    return count, start


@inlined
def _pack_right(
    job: Product, panels: Reals, column: int, columns: int, steps: Integers, depth: int
) -> None:
    width = lanes_of(panels) * TILE_VECTORS
    if job.right_column == 1:
        pack_rows(panels, job.right + column, job.right_step, steps, depth, columns, width)
    else:
        source = job.right + (column * job.right_column + steps[0])
        pack_columns(panels, source, job.right_column, depth, columns)
    if paired(job.operands):
        pair_rows(panels, depth, columns, width)


@inlined
def _find_left(
    job: Product,
    lefts: Table,
    block: Reals,
    rows: Integers,
    height: int,
    steps: Integers,
    depth: int,
) -> int:
    """Point `lefts` at the listed rows of the left operand, and return their stride."""
    if job.step_mask or job.left_step > (1 if paired(job.operands) else LEFT_PITCH):
        # A copy, because steps a power of two apart would share a few cache sets.
        pack_rows(block, job.left + rows[0], job.left_step, steps, depth, height, LEFT_PITCH)
        if paired(job.operands):
            pair_rows(block, depth, height, LEFT_PITCH)
        for i in range(height):
            lefts[i] = block + i
        return LEFT_PITCH
    for i in range(height):
        lefts[i] = job.left + (rows[i] * job.left_row + steps[0] * job.left_step)
        if paired(job.operands):
            pair_along(block + i * DEPTH_BLOCK // 2, lefts[i], depth)
            lefts[i] = block + i * DEPTH_BLOCK // 2
    return job.left_step


@inlined
def _fetch_left(job: Product, row: int, steps: Integers, first: int, last: int) -> None:
    """Prefetch some listed steps of the block that begins at `row`, in a transposed operand."""
    for k in range(first, last):
        for r in range(0, ROW_BLOCK, lanes_of(job.out) * LINE_BYTES // VECTOR_BYTES):
            prefetch(job.left + (row + r + steps[k] * job.left_step))


@pasted
def _multiply_part(
    job: Product,
    out: Reals,
    scratch: Reals,
    top: int,
    bottom: int,
    column: int,
    columns: int,
    near: int,
    far: int,
) -> None:
    """Rows `top` to `bottom` of one block of columns, summed over steps `near` to `far`."""
    lanes = lanes_of(out)
    width = lanes * TILE_VECTORS
    left_block = scratch + DEPTH_BLOCK * COLUMN_VECTORS * lanes
    lefts, rows, steps = new_table(out), new_indices(out), new_indices(out)
    targets, biases, edges, edge = new_table(out), new_table(out), new_table(out), new_sums(out)
    for r in range(TILE_ROWS):
        biases[r], edges[r] = job.bias + column, edge + r * width
    step, accumulates = near, job.accumulate
    is_ready = job.right_column == 1 and columns % lanes == 0
    is_ready &= (bottom - top) * job.right_step <= MOST_UNPACKED
    is_ready &= job.left_step > 1 or job.depth <= DEEPEST_UNPACKED
    while step < far or not accumulates:
        depth, step = _pick(steps, DEPTH_BLOCK, job.step_mask, step, far)
        if not depth:  # only a sum over masked steps, which has no bias
            for row in range(top, top if accumulates else bottom):
                clear(out + (row * job.columns + column), columns)
            return
        panels, pitch, spacing = job.right + (steps[0] * job.right_step + column), job.right_step, 1
        if not is_ready or job.step_mask or paired(job.operands):
            _pack_right(job, scratch, column, columns, steps, depth)
            panels, pitch, spacing = scratch, width, depth
        row = top
        while row < bottom:
            height, row = _pick(rows, ROW_BLOCK, job.row_mask, row, bottom)
            stride = _find_left(job, lefts, left_block, rows, height, steps, depth)
            tiles = (height + TILE_ROWS - 1) // TILE_ROWS * ((columns + width - 1) // width)
            ahead = depth // tiles + 1 if row < bottom and job.left_step > 1 else 0
            i, fetched = 0, 0  # each tile prefetches a few steps of the next block
            while i < height:
                tall = tile_height(height - i)
                for r in range(tall):
                    targets[r] = out + (rows[i + r] * job.columns + column)
                addends = targets if accumulates else biases if job.bias else no_table(out)
                for j in range(0, columns, width):
                    wide = min(width, columns - j)
                    is_ragged = wide & (lanes - 1)  # then the tile would write past the row's end
                    for r in range(tall):
                        for n in range(0, wide, lanes):
                            prefetch(targets[r] + (j + n))
                        if is_ragged and addends:
                            copy(edges[r], addends[r] + j, wide)
                    _fetch_left(job, row, steps, fetched, min(fetched + ahead, depth))
                    fetched += ahead
                    multiply_tile(
                        job.operands,
                        edges if is_ragged else targets,
                        edges if is_ragged and addends else addends,
                        0 if is_ragged else j,
                        lefts + i, stride, panels + j * spacing, pitch, tall, wide, depth,
                    )  # fmt: skip
                    for r in range(tall if is_ragged else 0):
                        copy(targets[r] + j, edges[r], wide)
                i += tall
        accumulates = 1


def _multiply(jobs: Any, thread: int, threads: int) -> None:
    job = jobs[0]
    lanes = lanes_of(job.out)
    for part in range(thread, job.parts, threads):
        out, scratch = job.out, job.scratch + part * (SCRATCH_BYTES // VECTOR_BYTES * lanes)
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

        for row in range(top, bottom if job.row_mask else top):
            if not job.row_mask[row]:
                clear(out + (row * job.columns + first), last - first)
        for column in range(first, last, COLUMN_VECTORS * lanes):
            columns = min(COLUMN_VECTORS * lanes, last - column)
            _multiply_part(job, out, scratch, top, bottom, column, columns, near, far)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    spare: Tensor | None = None,
    may_round: bool = False,
) -> Tensor:
    columns, depth = weight.shape
    shape = (*x.shape[:-1], columns)
    rows = x.shape[:-1].numel()
    work = rows * columns * depth
    operands = operand_dtype(x.dtype, may_round, min(rows, columns // 8), depth)
    if mask is None and (rows < FEWEST_ROWS or work < SMALLEST_WORK):
        return reference.linear(x, weight, bias)
    if 1 not in weight.stride() or not in_memory(weight):
        weight = dense(weight)
    out = spare if spare is not None and spare.shape == shape else empty(x, shape)
    if mask is None and _suits_torch(rows, columns, depth, operands != x.dtype):
        start = x.new_zeros(()) if bias is None else bias
        flat = out.view(rows, columns)
        torch.addmm(start, reference.as_rows(x), weight.T, beta=int(bias is not None), out=flat)
        return out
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
    launch(_multiply, job, operands)
    return out


def outer(
    left: Tensor,
    right: Tensor,
    mask: Tensor | None = None,
    total: Tensor | None = None,
    may_round: bool = False,
) -> Tensor:
    rows, columns, depth = left.shape[-1], right.shape[-1], left.shape[:-1].numel()
    work = rows * columns * depth
    operands = operand_dtype(left.dtype, may_round, min(rows, columns // 8), depth)
    if mask is None and (
        work < SMALLEST_WORK or _suits_torch(rows, columns, depth, operands != left.dtype)
    ):
        return reference.outer(left, right, None, total)
    if columns < 16 and rows > columns:  # the longer side fills the vectors better
        product = outer(right, left, mask, None, may_round).T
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
    launch(_multiply, job, operands)
    if not by_depth:
        return out
    return out.sum(0) if total is None else total.add_(out.sum(0))
