"""The recurrence and its derivatives. Numbers refer to docs/derivation.md.

T steps, B rows, I inputs, H units. `delta` is dL/d(drive), which is dL/dh ⊙ leak g'.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer.kernels import reference
from rnn_layer.kernels.interface import Kernels, sum_dtype
from rnn_layer.kernels.timeline import Timeline, masked


class Layer(NamedTuple):
    """One layer in one direction. The first six fields can have gradients."""

    x: Tensor  # (T, B, I); ids (T, B); or, with no `weight_ih`, the drive (T, B, H)
    weight_ih: Tensor | None
    bias: Tensor | None
    weight_hh: Tensor
    initial: Tensor | None
    leak: Tensor | None
    noise: Tensor | None
    lengths: Tensor | None
    resets: Tensor | None
    reverse: bool
    nonlinearity: str
    backend: str

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.lengths, self.resets, self.reverse)


class PerInput(NamedTuple):
    """A gradient or a tangent for each differentiable field of `Layer`."""

    x: Tensor | None = None
    weight_ih: Tensor | None = None
    bias: Tensor | None = None
    weight_hh: Tensor | None = None
    initial: Tensor | None = None
    leak: Tensor | None = None


class Observer(Protocol):
    """Is shown the states of one call, and later their total gradients."""

    def saw_forward(self, layer: Layer, states: Tensor, activations: Tensor | None) -> None: ...

    def saw_backward(self, totals: Tensor) -> None: ...


def project(
    kernels: Kernels, x: Tensor, weight: Tensor | None, bias: Tensor | None, real: Tensor | None
) -> Tensor:
    """W_ih x_t + b for every step at once."""
    if weight is None:
        return x
    if x.is_floating_point():
        return kernels.linear(x, weight, bias, real)
    return kernels.look_up(x, weight, bias)


def drive(kernels: Kernels, layer: Layer) -> Tensor:
    """Everything inside g but the recurrent term."""
    real = layer.timeline.real(layer.x.shape[0])
    projected = project(kernels, layer.x, layer.weight_ih, layer.bias, real)
    return projected if layer.noise is None else projected + layer.noise


def forward(kernels: Kernels, layer: Layer) -> tuple[Tensor, Tensor, Tensor | None]:
    """Every state, each row's final state and, with a leak, every output of g."""
    drives = drive(kernels, layer)
    return kernels.recur(
        drives,
        layer.weight_hh,
        layer.initial,
        layer.leak,
        layer.nonlinearity,
        layer.timeline,
        overwrite=drives is not layer.x,
    )


def recompute_activations(layer: Layer, states: Tensor) -> Tensor:
    """g's outputs as a differentiable function of the states, with no time loop."""
    if layer.leak is None:
        return states
    drives = masked(drive(reference, layer), layer.timeline.real(states.shape[0]))
    previous = layer.timeline.previous(states, layer.initial)
    return reference.step(drives, layer.weight_hh, previous, None, layer.nonlinearity)[1]


def backward(
    kernels: Kernels,
    layer: Layer,
    states: Tensor,
    activations: Tensor | None,
    grad_states: Tensor | None,
    grad_final: Tensor | None,
    needs: Sequence[bool],
    keep_totals: bool = False,
) -> tuple[PerInput, Tensor | None]:
    """The gradients that `needs` asks for, in the order of `PerInput`, and the total dL/dh_t."""
    x, weight_ih, _, weight_hh, initial, leak = layer[:6]
    needs_x, needs_weight_ih, needs_bias, needs_weight_hh, needs_initial, needs_leak = needs[:6]
    timeline, steps, dtype = layer.timeline, states.shape[0], sum_dtype(states.dtype)
    real = timeline.real(steps)
    activations = states if activations is None else activations
    if grad_states is None:
        grad_states = states.new_zeros(states.shape[2]).expand_as(states)

    # (7) and (8), the only sequential part
    deltas, totals, total_at_first = kernels.bptt(
        grad_states,
        weight_hh,
        grad_final,
        leak,
        activations,
        layer.nonlinearity,
        timeline,
        keep_totals or needs_leak,
    )
    grads: dict[str, Tensor] = {}
    linked = timeline.linked(steps)
    reads_initial = None if initial is None else timeline.reads_initial()

    def with_previous(product: Callable[..., Tensor], values: Tensor) -> Tensor:
        """Σ_t product(values_t, p_t), without forming p."""
        total = product(timeline.receivers(values), timeline.senders(states), linked)
        if initial is None:
            return total
        return product(timeline.first(values), initial.to(states.dtype), reads_initial, total)

    # (9) and (11)  dL/d[W_hh | W_ih] = Σ_t delta_t [p_t, x_t]ᵀ
    if needs_weight_hh:
        grads["weight_hh"] = with_previous(kernels.outer, deltas)
    if needs_weight_ih and weight_ih is not None:
        if x.is_floating_point():
            grads["weight_ih"] = kernels.outer(deltas, x, real)
        else:
            grads["weight_ih"] = kernels.sum_by_id(deltas, x, weight_ih.shape[1])

    # (10) and (12)  dL/db = Σ_t delta_t
    if needs_bias:
        grads["bias"] = deltas.sum((0, 1), dtype=dtype)

    # dL/dx_t = W_ihᵀ delta_t
    if needs_x:
        grads["x"] = (
            deltas if weight_ih is None else kernels.linear(deltas, weight_ih.T, None, real)
        )

    # dL/dh_0 is one more step of (7). An empty row's final state is its initial one.
    if needs_initial and initial is not None:
        passed = kernels.linear(timeline.first(deltas), weight_hh.T).to(dtype)
        passed = passed if leak is None else passed + (1 - leak) * total_at_first
        passed, nonempty = masked(passed, reads_initial), timeline.nonempty()
        grads["initial"] = (
            passed if nonempty is None else passed.where(nonempty[:, None], total_at_first)
        )

    # dL/dleak = Σ_t dL/dh_t ⊙ (g_t - p_t)
    if needs_leak and totals is not None:
        renewed = kernels.outer_diagonal(totals, activations)
        grads["leak"] = renewed - with_previous(kernels.outer_diagonal, totals)
    return PerInput(**grads), totals


def tangents(
    kernels: Kernels, layer: Layer, states: Tensor, dots: PerInput
) -> tuple[Tensor, Tensor]:
    """Forward mode: the tangents of the states and of the final state."""
    timeline, leak = layer.timeline, layer.leak
    real = timeline.real(states.shape[0])
    previous = timeline.previous(states, layer.initial)
    activations = recompute_activations(layer, states)
    slope = reference.slopes(activations, layer.nonlinearity, leak)

    # What moves each step apart from the step before it, inside g and outside
    inside = outside = torch.zeros_like(states)
    if dots.x is not None:
        inside = inside + project(kernels, dots.x, layer.weight_ih, None, real)
    if dots.weight_ih is not None:
        inside = inside + project(kernels, layer.x, dots.weight_ih, None, real)
    if dots.bias is not None:
        inside = inside + dots.bias
    if dots.weight_hh is not None:
        inside = inside + F.linear(previous, dots.weight_hh)
    if dots.initial is not None:
        entering = timeline.previous(outside, dots.initial)
        inside = inside + F.linear(entering, layer.weight_hh)
        outside = outside if leak is None else (1 - leak) * entering
    if dots.leak is not None:
        outside = outside + dots.leak * (activations - previous)

    inputs = (slope * masked(inside, real) + outside).to(states.dtype)
    dot_states, dot_final = kernels.scan(
        inputs, layer.weight_hh.T, None, leak, slope, None, timeline
    )
    nonempty = timeline.nonempty()
    if dots.initial is not None and nonempty is not None:
        dot_final = dot_final.where(nonempty[:, None], dots.initial)
    return dot_states, dot_final
