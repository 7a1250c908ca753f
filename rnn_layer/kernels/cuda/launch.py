"""Choose a program's kernel, and its tiles from the device's properties, and launch it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rnn_layer.kernels import around, reference
from rnn_layer.kernels.cuda import loop as in_time
from rnn_layer.kernels.cuda import rows as by_rows
from rnn_layer.kernels.interface import Loop, Results
from rnn_layer.programs import stages
from rnn_layer.programs.primitives import negligible, sum_dtype
from rnn_layer.programs.program import make, parse
from rnn_layer.programs.stages import Inner

REGISTER_BYTES = 64 << 10  # of weights that one block can hold beside its other values


class Chip(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # for one block


class Tiles(NamedTuple):
    K: int
    N: int
    M: int
    num_warps: int


def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":  # the interpreter
        return Chip(8, 99 << 10)
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def choose_tiles(chip: Chip, rows: int, units: int, dtype: torch.dtype) -> Tiles | None:
    """None where the weights cannot stay on the chip."""
    depth = max(16, triton.next_power_of_2(units))
    if depth * depth * sum_dtype(dtype).itemsize <= REGISTER_BYTES:
        return Tiles(depth, depth, 1, 4)
    if dtype == torch.float64:
        return None
    fitting = [
        Tiles(depth, n, m, 8 if n == depth else 4)
        for n, m in [(256, 16), (16, 16), (32, 16), (64, 16), (64, 32)]
        if (n < 256 or n == depth)
        and (n + m) * depth * dtype.itemsize + 4 * n * m <= chip.shared_bytes
        and triton.cdiv(units, n) <= chip.multiprocessors
    ]
    # The first that needs the fewest launches. Blocks that never wait need only one.
    return min(
        fitting,
        key=lambda tiles: triton.cdiv(rows, rows_per_launch(chip, tiles, rows, units)),
        default=None,
    )


def rows_per_launch(chip: Chip, tiles: Tiles, rows: int, units: int) -> int:
    """Blocks that wait for each other must all run at once: one on each multiprocessor."""
    return (
        max(1, rows)
        if tiles.N == tiles.K
        else chip.multiprocessors // triton.cdiv(units, tiles.N) * tiles.M
    )


def dense(tensor: Tensor | None) -> Any:
    if tensor is not None and tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return None if tensor is None else tensor.resolve_neg().contiguous()


def time_loop(loop: Loop) -> Results:
    """What neither kernel can run, or what does not fit on the chip, goes to the reference."""
    frame = loop.frame
    inner = stages.inner(parse(loop.program), 0, True)
    units = in_time.units_of(inner.named.program)
    tiles = units and choose_tiles(chip_of(frame.device), frame.shape[1], units, frame.dtype)
    width = by_rows.units_of(inner.named.program)
    if not (tiles or width) or not frame.shape[1]:
        return reference.time_loop(loop)
    sequences = [dense(x) for x in around.inner_sequences(inner, loop, reference.linear)]
    inputs: list[Any] = [each for x in sequences for each in (x, x.shape[2])]
    for name in inner.named.constants:
        k, start, count = (name, 0, None) if isinstance(name, int) else name
        constant = dense(torch.atleast_2d(loop.constants[k])[:, start:][:, :count])
        inputs += constant, constant.shape[1] if len(constant) > 1 else 0
    with torch.cuda.device_of(frame):
        if tiles and units:
            results = _run_in_time(inner, loop, inputs, units, tiles)
        else:
            results = _run_by_rows(inner, loop, inputs, width or 1)
    return around.whole_results(inner, loop, reference.linear, results)


def _run_in_time(inner: Inner, loop: Loop, inputs: list[Any], units: int, tiles: Tiles) -> Results:
    program, frame = inner.named.program, loop.frame
    (steps, rows, _), dtype = frame.shape, sum_dtype(frame.dtype)
    ((k, transposed),) = (node.detail for node in program.nodes if node.op == "product")
    matrix = loop.matrices[inner.named.matrices[k]]
    weight, lengths = dense(matrix if transposed else matrix.T), dense(loop.lengths)
    carries = [frame.new_zeros((rows, units), dtype=dtype) for _ in program.carries]
    for carry, initial in zip(carries, loop.initial, strict=False):
        carry.copy_(initial)
    outputs = [frame.new_empty((steps, rows, units)) for _ in program.outputs]
    totals = [frame.new_zeros((rows, units), dtype=torch.float64) for _ in program.totals]
    waits, exact = tiles.N != tiles.K, torch.backends.cuda.matmul.fp32_precision != "tf32"
    sent = frame.new_empty((2, rows, units)) if waits else None
    tf32 = frame.dtype == torch.float32 and tiles.M > 1 and not exact
    spans = [(0, steps, True, True)]
    if waits and triton.knobs.runtime.interpret:  # its blocks can meet only between launches
        spans = [(t, t + 1, sends, not sends) for t in range(steps) for sends in (True, False)]
    together = rows_per_launch(chip_of(frame.device), tiles, rows, units)
    for first_row in range(0, rows, together):
        grid = triton.cdiv(min(together, rows - first_row), tiles.M), triton.cdiv(units, tiles.N)
        arrivals = frame.new_zeros(32 * grid[0], dtype=torch.int64) if waits else None
        for first_step, last_step, sends, receives in spans:
            in_time.kernel(program)[grid](
                *inputs, *carries, *outputs, *totals, weight, sent, lengths, arrivals,
                steps, rows, units, first_row, first_step, last_step,
                loop.reverse, sends, receives, tf32, negligible(dtype),
                **tiles._asdict(), num_stages=1,
                launch_cooperative_grid=waits, enable_fp_fusion=True,
            )  # fmt: skip
    return Results(
        carries, outputs, [(t.sum(0) if loop.pools_rows else t).to(dtype) for t in totals]
    )


def _run_by_rows(inner: Inner, loop: Loop, inputs: list[Any], units: int) -> Results:
    """Totals are sums of outputs. Next to wide ones, an output of width 1 keeps full precision."""
    program, frame = inner.named.program, loop.frame
    (steps, rows, _), dtype = frame.shape, sum_dtype(frame.dtype)
    written = list(dict.fromkeys(program.totals).keys() - program.outputs)
    whole = make(program.nodes, (), (*program.outputs, *written), ())
    outputs = [
        frame.new_empty((steps, rows, width), dtype=frame.dtype if width == units else dtype)
        for width in whole.widths(whole.outputs)
    ]
    made = [
        x
        for x, name in zip(inputs[::2], inner.named.sequences, strict=False)
        if type(name) is not int
    ]
    for k, output in enumerate(outputs):  # each lane is read before it is written
        if made and units > 1 and (made[0].shape, made[0].dtype) == (output.shape, output.dtype):
            outputs[k], made = made[0], []
    lanes = min(by_rows.MOST_LANES, triton.next_power_of_2(units))
    by_rows.kernel(whole)[steps * rows,](
        *inputs, *outputs, dense(loop.keys), dense(loop.lengths), rows, units,
        tl.float64 if dtype == torch.float64 else tl.float32, negligible(dtype), lanes,
        num_warps=max(1, min(8, lanes // 256)), enable_fp_fusion=True,
    )  # fmt: skip
    axes = (0, 1) if loop.pools_rows else 0
    totals = [outputs[whole.outputs.index(i)].sum(axes, dtype=dtype) for i in program.totals]
    return Results([], outputs[: len(program.outputs)], totals)
