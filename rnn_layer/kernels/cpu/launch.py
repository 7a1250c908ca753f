"""Check a loop's tensors, share its work out among the threads, and launch it."""

import functools
from typing import Any

import torch
from torch import Tensor

from rnn_layer.kernels import around
from rnn_layer.kernels.cpu import loop as kernel
from rnn_layer.kernels.cpu import products, sweeps
from rnn_layer.kernels.cpu.pairs import operand_dtype
from rnn_layer.kernels.cpu.plan import Plan, plan
from rnn_layer.kernels.cpu.runtime import dense, empty, in_memory, launch, parts_for, workspace
from rnn_layer.kernels.cpu.simd import TILE_ROWS
from rnn_layer.kernels.cpu.tile import ROW_BLOCK
from rnn_layer.kernels.interface import Loop, Results
from rnn_layer.programs import stages
from rnn_layer.programs.program import parse

WORK_PER_THREAD = 1 << 18
FEWEST_PACKED_USES = 4
MOST_BLOCK_BYTES = 512 << 10  # for a block of rows, so that it stays in the second-level cache
_ABSENT = None, 0, 0


def _largest_inner_matrix(steps: int, rows: int) -> float:
    """A product of the inputs may stay in the loop if it is small, or not worth a launch."""
    if steps * rows < FEWEST_PACKED_USES:
        return float("inf")
    if steps <= 2:
        return 1 << 16
    return 1 << 14 if rows >= 8 else 1 << 9


def _share_out(layout: Plan, steps: int, rows: int) -> tuple[int, bool]:
    """How many threads to use, and whether they split the units instead of the rows."""
    parts = parts_for(steps * (rows + 2) * layout.work, WORK_PER_THREAD)
    weight_bytes, by_rows = layout.weights * layout.itemsize, max(1, min(parts, rows))
    # Each thread needs enough of the weights to outlast a meeting.
    by_units = min(parts, layout.shareable_panels, weight_bytes // (64 << 10))
    too_large_for_cache = weight_bytes >= 768 << 10 and rows < 48 * parts
    if by_units > by_rows or (by_units == by_rows > 1 and too_large_for_cache):
        return by_units, True
    return by_rows, False


def _require(tensor: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    # The last check: an exported program calls the operators with whatever it is given.
    if tensor.dtype is not dtype or tensor.shape != shape:
        raise RuntimeError(
            f"expected a tensor of dtype {dtype} and shape {shape}, but got {tensor.dtype} and "
            f"{tuple(tensor.shape)}"
        )


def _by_rows(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[Any, int, int]:
    """As a `kernel.Operand`, a tensor that broadcasts to (T, B, units) or to (B, units)."""
    is_shared = tensor.shape == shape[-1:]
    if not is_shared and tensor.shape != shape:
        tensor = tensor.expand(shape)
    _require(tensor, dtype, tensor.shape)
    strides = 0, 0, *tensor.stride()
    if (strides[-1] != 1 and shape[-1] > 1) or not in_memory(tensor):
        is_repeated = tensor.dim() == 3 and not any(strides) and tensor.numel()  # as from a sum
        return _by_rows(dense(tensor[0, 0] if is_repeated else tensor), dtype, shape)
    return tensor, strides[-3] * dtype.itemsize, strides[-2] * dtype.itemsize


def _matrix(
    tensor: Tensor, dtype: torch.dtype, transposed: bool, depth: int, width: int, is_thin: bool
) -> tuple[Any, int, int]:
    _require(tensor, dtype, (width, depth) if transposed else (depth, width))
    by_step, by_column = tensor.stride()[::-1] if transposed else tensor.stride()
    if (by_step != 1 and (is_thin or by_column != 1)) or not in_memory(tensor):
        tensor, by_step, by_column = dense(tensor if transposed else tensor.T), 1, depth
    return tensor, by_step * dtype.itemsize, by_column * dtype.itemsize


def time_loop(loop: Loop, may_round: bool = False) -> Results:
    frame = loop.frame
    (steps, rows, _), dtype = frame.shape, frame.dtype
    inner = stages.inner(parse(loop.program), _largest_inner_matrix(steps, rows))
    named, linear = inner.named, functools.partial(products.linear, may_round=may_round)
    layout, size = plan(named.program, dtype.itemsize), dtype.itemsize
    widths, sequences = layout.widths, around.inner_sequences(inner, loop, linear)

    table: list[Any] = []  # in the order that `Plan` gives
    for sequence, width in zip(sequences, widths["sequence"], strict=True):
        table += _by_rows(sequence, dtype, (steps, rows, width))
    for k, width in zip(named.constants, widths["constant"], strict=True):
        table += _by_rows(loop.constants[k], dtype, (rows, width))
    if named.program.reads_keys:
        shape = steps, rows, 1 + named.program.draws
        _require(loop.keys, torch.int32, shape)
        table += _by_rows(dense(loop.keys), torch.int32, shape)
    for k, transposed, depth, width, is_thin in layout.matrices:
        table += _matrix(loop.matrices[named.matrices[k]], dtype, transposed, depth, width, is_thin)
    for k, width in enumerate(widths["final"]):
        table += _by_rows(loop.initial[k], dtype, (rows, width)) if loop.initial else _ABSENT
    spares = {
        k: sequences[i]
        for k, i in layout.overwrites.items()
        if type(named.sequences[i]) is not int or sequences[i] is loop.spare
    }
    results = Results(
        [empty(frame, (rows, width)) for width in widths["final"] if loop.needs_finals],
        [
            spares[k] if k in spares else empty(frame, (steps, rows, w))
            for k, w in enumerate(widths["output"])
        ],
        [empty(frame, (width,) if loop.pools_rows else (rows, width)) for width in widths["total"]],
    )
    table += () if loop.needs_finals else _ABSENT * len(widths["final"])
    for result in (*results.finals, *results.outputs, *results.totals):
        table += result, rows * result.shape[-1] * size, result.shape[-1] * size
    if loop.lengths is not None:
        _require(loop.lengths, torch.int64, (rows,))

    parts, splits_units = _share_out(layout, steps, rows)
    packs = steps * rows >= FEWEST_PACKED_USES
    operands = operand_dtype(dtype, may_round, rows, layout.depth)
    fitting = max(TILE_ROWS if layout.depth else 1, MOST_BLOCK_BYTES // layout.row_bytes)
    block_rows = max(1, min(rows, ROW_BLOCK, fitting))
    homes = layout.panel_bytes if packs else 0
    rounded = homes + (1 if splits_units else parts) * block_rows * layout.home_bytes
    places = rounded + (parts * block_rows * layout.rounded_bytes if operands != dtype else 0)
    memory = workspace(places + parts * layout.site_count * 8 * sweeps.PLACE_WORDS)
    job = kernel.Job._make((
        *layout.header, table, dense(loop.lengths), steps, rows, int(loop.reverse),
        int(not loop.initial), int(loop.needs_finals), int(loop.pools_rows), int(packs),
        int(splits_units), block_rows, parts, memory, (memory, homes), (memory, places),
        (memory, rounded), [0], None,
    ))  # fmt: skip
    launch(kernel.run, job, operands, layout)
    return around.whole_results(inner, loop, linear, results)
