"""Choose the time loop's tiles from the device's properties, and launch it."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from rnn_layer.kernels import reference
from rnn_layer.kernels.cuda.loop import time_loop
from rnn_layer.kernels.interface import negligible, sum_dtype
from rnn_layer.kernels.timeline import Timeline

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


def _tiles_for(sequence: Tensor) -> Tiles | None:
    return choose_tiles(
        chip_of(sequence.device), sequence.shape[1], sequence.shape[2], sequence.dtype
    )


def _run(
    tiles: Tiles,
    inputs: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    timeline: Timeline,
    nonlinearity: str,
    keep: bool,
    is_linear: bool = True,
    after: Tensor | None = None,
    before: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return what each step sends, what it keeps if asked, and the final values."""
    steps, rows, units = inputs.shape
    waits = tiles.N != tiles.K
    sent, kept = inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape) if keep else None
    state = inputs.new_zeros((rows, units), dtype=sum_dtype(inputs.dtype))
    if initial is not None:
        state.copy_(initial)
    entering = (
        dense(initial.to(inputs.dtype)) if waits and initial is not None and not is_linear else None
    )
    tensors = [
        dense(t) for t in (inputs, weight, leak, after, before, timeline.lengths, timeline.resets)
    ]
    tf32 = (
        inputs.dtype == torch.float32
        and tiles.M > 1
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    together = rows_per_launch(chip_of(inputs.device), tiles, rows, units)
    # The interpreter runs blocks one after another, so there they can meet only between launches.
    span = 1 if waits and triton.knobs.runtime.interpret else steps
    with torch.cuda.device_of(inputs):
        for first_row in range(0, rows, together):
            grid = (
                triton.cdiv(min(together, rows - first_row), tiles.M),
                triton.cdiv(units, tiles.N),
            )
            arrivals = inputs.new_zeros(32 * grid[0], dtype=torch.int64) if waits else None
            for first_step in range(0, steps, span):
                time_loop[grid](
                    sent, kept, state, entering, *tensors, arrivals,
                    steps, rows, units, first_row, first_step, first_step + span,
                    is_linear, timeline.reverse, nonlinearity, tf32, negligible(inputs.dtype),
                    **tiles._asdict(), num_stages=1,
                    launch_cooperative_grid=waits, enable_fp_fusion=True,
                )  # fmt: skip
    return sent, kept, state


def recur(
    drive: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    nonlinearity: str,
    timeline: Timeline,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    arguments = drive, weight, initial, leak
    if (tiles := _tiles_for(drive)) is None:
        return reference.recur(*arguments, nonlinearity, timeline)
    states, activations, final = _run(
        tiles, *arguments, timeline, nonlinearity, leak is not None, False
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
) -> tuple[Tensor, Tensor]:
    if (tiles := _tiles_for(inputs)) is None:
        return reference.scan(inputs, weight, initial, leak, after, before, timeline)
    sent, kept, final = _run(
        tiles,
        inputs,
        weight.T,
        initial,
        leak,
        timeline,
        "given",
        before is not None,
        True,
        after,
        before,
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
) -> tuple[Tensor, Tensor | None, Tensor]:
    if (tiles := _tiles_for(activations)) is None:
        return reference.bptt(
            grad_states, weight, grad_final, leak, activations, nonlinearity, timeline, keep_totals
        )
    return _run(
        tiles,
        grad_states,
        weight.T,
        grad_final,
        leak,
        timeline.flipped(),
        nonlinearity,
        keep_totals,
        before=activations,
    )
