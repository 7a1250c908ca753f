"""The kernels in plain torch, for every device and dtype. `interface` documents the arguments.

Nothing here works in place, so autograd and `torch.func` can differentiate it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer.kernels.interface import Targets, negligible, sum_dtype
from rnn_layer.kernels.timeline import Timeline, masked

CHUNK_BYTES = 16 << 20


class Activation(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]  # g' as a function of g's output


ACTIVATIONS = {
    "tanh": Activation(torch.tanh, lambda g: 1 - g * g),
    "relu": Activation(torch.relu, lambda g: (~(g <= 0)).to(g.dtype)),
    "sigmoid": Activation(torch.sigmoid, lambda g: g * (1 - g)),
    # The default threshold of 20 is visible in float64.
    "softplus": Activation(lambda x: F.softplus(x, threshold=40), lambda g: -torch.expm1(-g)),
    "identity": Activation(lambda x: x, torch.ones_like),
}


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    spare: Tensor | None = None,
) -> Tensor:
    return masked(F.linear(masked(x, mask), weight, bias), mask)


def as_rows(values: Tensor) -> Tensor:
    return values.reshape(values.shape[:-1].numel(), values.shape[-1])


def outer(
    left: Tensor, right: Tensor, mask: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    dtype = sum_dtype(left.dtype)
    left, right = as_rows(masked(left, mask)).to(dtype), as_rows(masked(right, mask)).to(dtype)
    return left.T @ right if total is None else torch.addmm(total, left.T, right)


def outer_diagonal(
    left: Tensor, right: Tensor, mask: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    dtype = sum_dtype(left.dtype)
    sums = as_rows(masked(left, mask).to(dtype) * masked(right, mask)).sum(0)
    return sums if total is None else total + sums


def look_up(ids: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    columns = F.embedding(ids, weight.T)
    return columns if bias is None else columns + bias


def sum_by_id(left: Tensor, ids: Tensor, count: int) -> Tensor:
    rows = as_rows(left).to(sum_dtype(left.dtype))
    # The gradient of an embedding, which unlike `index_add` repeats bit for bit on a GPU.
    return torch.ops.aten.embedding_dense_backward(rows, ids.reshape(-1), count, -1, False).T


def step(
    drive: Tensor, weight: Tensor, previous: Tensor, leak: Tensor | float | None, nonlinearity: str
) -> tuple[Tensor, Tensor]:
    """One step: the new state, in the dtype of `previous`, and g's output."""
    if previous.dtype != drive.dtype:  # half precision: the sum is not rounded
        total = drive + F.linear(previous.to(drive.dtype), weight).to(previous.dtype)
    elif previous.dim() == 2:
        total = torch.addmm(drive, previous, weight.T)
    else:
        total = drive + F.linear(previous, weight)
    activation = ACTIVATIONS[nonlinearity].value(total)
    state = activation if leak is None else (1 - leak) * previous + leak * activation
    return state, activation


def _walk(
    advance: Callable[[int, Tensor], tuple[Tensor, ...]],
    state: Tensor,
    steps: int,
    timeline: Timeline,
) -> tuple[Tensor, list[Tensor]]:
    """Call `advance(t, state)` in order; its first result is the next state. Stack the results."""
    real = timeline.real(steps)
    results: list[tuple[Tensor, ...]] = [()] * steps
    for t in reversed(range(steps)) if timeline.reverse else range(steps):
        results[t] = advance(t, state)
        state = results[t][0] if real is None else results[t][0].where(real[t, :, None], state)
    return state, [masked(torch.stack(column), real) for column in zip(*results, strict=True)]


def _start(sequence: Tensor, initial: Tensor | None) -> Tensor:
    if initial is None:
        return sequence.new_zeros(sequence.shape[1:], dtype=sum_dtype(sequence.dtype))
    return initial


def recur(
    drive: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    nonlinearity: str,
    timeline: Timeline,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    steps = len(drive)
    real = timeline.real(steps)
    drives = masked(drive, real).unbind()
    cuts = timeline.resets
    if cuts is not None and timeline.reverse:
        cuts = F.pad((cuts if real is None else cuts & real)[1:], (0, 0, 0, 1))

    def advance(t: int, state: Tensor) -> tuple[Tensor, ...]:
        previous = state if cuts is None else masked(state, ~cuts[t])
        results = step(drives[t], weight, previous, leak, nonlinearity)
        return results[:1] if leak is None else results

    final, stacks = _walk(advance, _start(drive, initial), steps, timeline)
    return stacks[0].to(drive.dtype), final, None if leak is None else stacks[1].to(drive.dtype)


def scan(
    inputs: Tensor,
    weight: Tensor,
    initial: Tensor | None,
    leak: Tensor | None,
    after: Tensor | None,
    before: Tensor | None,
    timeline: Timeline,
    flush: bool = True,  # autograd must not see it: it would zero the derivative at y = 0
) -> tuple[Tensor, Tensor]:
    steps, tiny = len(inputs), negligible(inputs.dtype)
    real, linked = timeline.real(steps), timeline.linked(steps)
    inputs = masked(inputs, real)

    def advance(t: int, y: Tensor) -> tuple[Tensor]:
        source = t + 1 if timeline.reverse else t - 1
        if 0 <= source < steps:
            sent = y if before is None else before[source] * y
            passed = (sent.to(weight.dtype) @ weight).to(y.dtype)
            passed = passed if after is None else after[t] * passed
            passed = passed if leak is None else passed + (1 - leak) * y
            passed = masked(passed, None if linked is None else linked[min(t, source)])
            # A row that has not begun still holds its initial value.
            y = passed if real is None else passed.where(real[source, :, None], y)
        y = y + inputs[t]
        return (y.masked_fill(y.abs() < tiny, 0) if flush else y,)

    final, (outputs,) = _walk(advance, _start(inputs, initial), steps, timeline)
    return outputs.to(inputs.dtype), final


def slopes(activations: Tensor, nonlinearity: str, leak: Tensor | None) -> Tensor:
    """dh_t/d(drive_t) = leak g'_t"""
    slope = ACTIVATIONS[nonlinearity].slope(activations)
    return slope if leak is None else (leak * slope).to(slope.dtype)


def bptt(
    grad_states: Tensor,
    weight: Tensor,
    grad_final: Tensor | None,
    leak: Tensor | None,
    activations: Tensor,
    nonlinearity: str,
    timeline: Timeline,
    keep_totals: bool,
    scan: Callable[..., tuple[Tensor, ...]] = scan,
) -> tuple[Tensor, Tensor | None, Tensor]:
    # (7)  dL/dh_t = (its own step's gradient) + W_hhᵀ (dL/dh_{t+1} ⊙ g'_{t+1})
    slope = slopes(activations, nonlinearity, leak)
    totals, at_first = scan(grad_states, weight, grad_final, leak, None, slope, timeline.flipped())
    return totals * slope, totals, at_first


def cross_entropy(
    logits: Tensor,
    targets: Targets,
    mask: Tensor | None,
    scale: Tensor | None,
    with_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    log_p = torch.log_softmax(logits, -1, dtype=sum_dtype(logits.dtype))
    ids, mass, spread = targets

    # L = -Σ_j y_j log ŷ_j
    losses = total = log_p.new_zeros(log_p.shape[0])
    if ids is not None:
        ids = ids.unsqueeze(1)
        total = mass = total + 1 if mass is None else mass
        losses = -mass * log_p.gather(1, ids).squeeze(1)
    if spread is not None:
        spread = masked(spread, mask) if spread.dim() == 2 else spread
        total = total + spread.sum(-1)
        losses = losses - (spread * log_p).sum(-1)
    losses = losses if mask is None else losses.where(mask, 0)
    if not with_gradient:
        return losses, None

    # (1)  dL/dz = (Σ_j y_j) ŷ - y, the product of (2) and (3)
    gradient = total.unsqueeze(1) * log_p.exp()
    if ids is not None and mass is not None:
        gradient = gradient.scatter_add(1, ids, -mass.unsqueeze(1))
    if spread is not None:
        gradient = gradient - spread
    if scale is not None:
        gradient = gradient * masked(scale.unsqueeze(1), mask)
    return losses, masked(gradient, mask).to(logits.dtype)
