"""The options that shape a layer's step, checked once for a call, and how a layer then runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnn_layer import checks, onnx_export
from rnn_layer import nonlinearity as callables
from rnn_layer.autograd import routing
from rnn_layer.autograd.recurrence import Recurrence
from rnn_layer.checks import Leak, Lengths, Nonlinearity, Precision
from rnn_layer.equations import elman, recorded
from rnn_layer.equations.activations import ACTIVATIONS
from rnn_layer.equations.bptt import Layer
from rnn_layer.kernels import reference
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.plain_loops import is_brief, plain_loop
from rnn_layer.programs import noise
from rnn_layer.programs.primitives import sum_dtype


class Dynamics(NamedTuple):
    """The checked options that all layers and directions of a call share."""

    precision: Precision
    nonlinearity: Nonlinearity
    program: str | None  # g as the kernels take it; None if it needs the plain loop
    g_constants: tuple[Tensor, ...]
    needs_keys: bool
    leak: Tensor | None
    noise_std: float
    timeline: Timeline

    def layer(
        self,
        x: Tensor,
        weight_ih: Tensor | None,
        biases: tuple[Tensor, ...],
        weight_hh: Tensor,
        initial: Tensor | None,
        reverse: bool = False,
    ) -> Layer:
        """The record of one layer, whose tensors have been checked and cast."""
        return Layer(
            x,
            weight_ih,
            biases,
            weight_hh,
            initial,
            self.leak,
            self.program or "",
            self.g_constants,
            noise.new_keys(x.shape[0], x.shape[1], x.device) if self.needs_keys else None,
            self.noise_std,
            self.timeline.flipped() if reverse else self.timeline,
            self.precision.backend,
        )

    def run(self, layer: Layer, trace: Any = None, index: int = 0) -> Sequence[Tensor]:
        """Every state, and each row's final one."""
        if routing.in_onnx_export():
            return onnx_export.rnn_node(layer) or self._run_plainly(layer)
        if self.program is None or (trace is None and self._unrolls(layer)):
            return self._run_plainly(layer)
        observer = None if trace is None else trace.observer(index)
        return Recurrence.apply(keeping(layer, observer), observer)

    def _unrolls(self, layer: Layer) -> bool:
        """A compiler does best with a few steps of plain torch, if its sizes are fixed at those."""
        if not torch.compiler.is_compiling():
            return False
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        precision, (steps, rows) = self.precision, layer.x.shape[:2]
        return (
            isinstance(self.nonlinearity, str)
            and not self.noise_std  # Dynamo cannot trace its cached series
            and precision.backend == "auto"
            and precision.given == sum_dtype(precision.working)  # or the state would be rounded
            and not routing.is_exporting()
            and statically_known_true(is_brief(steps, rows * layer.weight_hh.numel()))
        )

    def _run_plainly(self, layer: Layer) -> Sequence[Tensor]:
        x, weight_ih, biases, weight_hh, initial, leak = layer[:6]
        bias = sum(biases[1:], biases[0]) if biases else None
        steps, units, g = x.shape[0], weight_hh.shape[0], function_of(self.nonlinearity)
        if weight_ih is not None and x.dim() == 2:
            x = reference.look_up(x, weight_ih, bias)
        elif weight_ih is not None:
            x = reference.linear(x, weight_ih, bias, layer.timeline.real(steps))
        if layer.keys is not None and layer.noise_std:
            uniform = noise.uniform(layer.keys, recorded.NOISE_COUNTERS, units, sum_dtype(x.dtype))
            x = x + (layer.noise_std * noise.normal(uniform)).to(x.dtype)
        cuts, dtype, given = layer.timeline.cuts(), x.dtype, self.precision.given or x.dtype

        def step(carries: list[Tensor], inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            reset = None if cuts is None else inputs[1]
            h = elman.step(
                carries[0], inputs[0], weight_hh, lambda s: g(s.to(given)).to(dtype), leak, reset
            ).h
            return [h.to(dtype)], [h.to(dtype)]

        start = x.new_zeros(x.shape[1], units) if initial is None else initial.to(dtype)
        inputs = [x] if cuts is None else [x, cuts.unsqueeze(2)]
        (final,), (states,) = plain_loop(step, [start], inputs, steps, layer.timeline)
        return states, final.to(sum_dtype(dtype))


def function_of(nonlinearity: Nonlinearity) -> Callable[[Tensor], Tensor]:
    return ACTIVATIONS[nonlinearity].g if isinstance(nonlinearity, str) else nonlinearity


def keeping(layer: Layer, observer: Any, *others: Tensor | None) -> Layer:
    """The layer, told to keep what a backward pass or an observer will read."""
    if observer is None and not routing.any_wanted(
        (*layer[:6], *layer.biases, *layer.g_constants, *others)
    ):
        return layer
    return layer.keeping(True, routing.any_wanted((layer.leak,)))


def checked(
    precision: Precision,
    weight_hh: Tensor,
    steps: int,
    rows: int,
    nonlinearity: Nonlinearity,
    leak: Leak,
    noise_std: float,
    lengths: Lengths,
    resets: Tensor | None,
) -> Dynamics:
    checks.require_nonlinearity(nonlinearity)
    checks.require_noise_std(noise_std)
    timeline = checks.timeline(lengths, resets, steps, rows, precision.device)
    leaks = checks.leak_in_range(leak, weight_hh.shape[0], precision)
    if isinstance(leaks, float):
        leaks = weight_hh.new_full(weight_hh.shape[:1], leaks, dtype=sum_dtype(precision.working))
    found: Any = nonlinearity, (), False
    if not isinstance(nonlinearity, str):
        found = callables.recorded(nonlinearity, weight_hh, rows, precision)
    program, constants, draws = found or (None, (), False)
    needs_keys = draws or noise_std > 0
    return Dynamics(
        precision, nonlinearity, program, constants, needs_keys, leaks, float(noise_std), timeline
    )
