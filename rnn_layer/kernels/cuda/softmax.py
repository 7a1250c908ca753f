"""Softmax cross-entropy, a block for each row, with the gradient written over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rnn_layer.kernels.cuda.launch import dense
from rnn_layer.kernels.interface import Targets, sum_dtype

MOST_LANES = 4096


@triton.jit
def softmax_rows(
    Logits: tl.tensor,
    Losses: tl.tensor,
    Ids: tl.tensor,
    Mass: tl.tensor,
    Spread: tl.tensor,
    Mask: tl.tensor,
    Scale: tl.tensor,
    classes: int,
    spread_row: int,
    WITH_GRADIENT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    summed: tl.constexpr = Losses.dtype.element_ty
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    Logits += row * classes
    highest = tl.full([LANES], float("-inf"), summed)
    for start in range(0, classes, LANES):
        highest = tl.maximum(
            highest,
            tl.load(Logits + start + lanes, start + lanes < classes, float("-inf")).to(summed),
        )
    peak = tl.max(highest, 0)

    # L = -Σ_j y_j log ŷ_j = (Σ_j y_j) log Σ_j exp(z_j) - Σ_j y_j z_j, for z shifted by its peak
    exps, spreads, products = (
        tl.zeros([LANES], summed),
        tl.zeros([LANES], summed),
        tl.zeros([LANES], summed),
    )
    for start in range(0, classes, LANES):
        j = start + lanes
        shifted = tl.load(Logits + j, j < classes, float("-inf")).to(summed) - peak
        exps += tl.exp(shifted)
        if Spread is not None:
            y = tl.load(Spread + row * spread_row + j, j < classes, 0.0)
            spreads += y
            products += y * tl.where(y == 0, 0, shifted)
    normaliser, total, loss = tl.sum(exps, 0), tl.sum(spreads, 0), -tl.sum(products, 0)
    if Ids is not None:
        target = tl.load(Ids + row)
        mass = 1.0 if Mass is None else tl.load(Mass + row)
        total += mass
        loss -= mass * (tl.load(Logits + target).to(summed) - peak)
    counts = True if Mask is None else tl.load(Mask + row) != 0
    tl.store(Losses + row, tl.where(counts, loss + total * tl.log(normaliser), 0))

    if WITH_GRADIENT:  # (1)  dL/dz = (Σ_j y_j) ŷ - y
        tl.debug_barrier()  # every thread has read the target's logit before it is overwritten
        for start in range(0, classes, LANES):
            j = start + lanes
            gradient = tl.exp(tl.load(Logits + j, j < classes, float("-inf")).to(summed) - peak) * (
                total / normaliser
            )
            if Spread is not None:
                gradient -= tl.load(Spread + row * spread_row + j, j < classes, 0.0)
            if Ids is not None:
                gradient = tl.where(j == target, gradient - mass, gradient)
            if Scale is not None:
                gradient *= tl.load(Scale + row)
            tl.store(
                Logits + j, tl.where(counts, gradient, 0).to(Logits.dtype.element_ty), j < classes
            )


def cross_entropy(
    logits: Tensor, targets: Targets, mask: Tensor | None, scale: Tensor | None, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    (rows, classes), logits = logits.shape, dense(logits)
    losses = logits.new_empty(rows, dtype=sum_dtype(logits.dtype))
    spread_row = classes if targets.spread is not None and targets.spread.dim() == 2 else 0
    lanes = min(MOST_LANES, triton.next_power_of_2(classes))
    with torch.cuda.device_of(logits):
        softmax_rows[rows,](
            logits, losses, *map(dense, (*targets, mask, scale)),
            classes, spread_row, with_gradient, lanes,
            num_warps=max(1, min(8, lanes // 256)), enable_fp_fusion=True,
        )  # fmt: skip
    return losses, logits if with_gradient else None
