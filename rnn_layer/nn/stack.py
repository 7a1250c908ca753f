"""What a call of `RNN` computes, as a function of its options and tensors alone.

T steps, B rows, I inputs, H units. The weights come in one flat list, as `nn.RNN` orders them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnn_layer import checks, dynamics
from rnn_layer.autograd import replay, routing
from rnn_layer.checks import Lengths, Nonlinearity, Precision
from rnn_layer.equations import elman
from rnn_layer.nn import fused
from rnn_layer.nn.packed import run_packed
from rnn_layer.nn.recurrent import time_major
from rnn_layer.nonlinearity import is_fixed, require_elementwise_once
from rnn_layer.programs.primitives import sum_dtype


def walk_layers(
    advance: Callable[[int, Any, Any], Sequence[Tensor]],
    layers: Sequence[Any],
    x: Any,
    directions: int = 1,
    dropout: float = 0.0,
) -> tuple[Tensor, list[Tensor]]:
    """The last layer's output, and the state of each layer and direction.

    `advance(index, layers[index], x)` gives those two for one of them, for one step or for all.
    """
    outputs: list[Tensor] = []
    states = []
    for index, layer in enumerate(layers):
        if dropout and index and not outputs:
            x = F.dropout(x, dropout)
        output, state = advance(index, layer, x)
        outputs.append(output)
        states.append(state)
        if len(outputs) == directions:
            x, outputs = torch.cat(outputs, -1) if directions > 1 else output, []
    return x, states


def require_step(options: Any, x_t: Any) -> None:
    if options.bidirectional:
        raise RuntimeError("step needs one direction: a bidirectional RNN reads the future")
    if not isinstance(x_t, Tensor) or x_t.dim() != 2:
        found = tuple(x_t.shape) if isinstance(x_t, Tensor) else type(x_t).__name__
        raise ValueError(
            f"x_t must be a tensor of shape (B, {options.input_size}), but got {found}"
        )


class Stack(NamedTuple):
    """The options of one call. Outside training, its dropout and noise are zero."""

    input_size: int
    hidden_size: int
    bias: bool
    batch_first: bool
    bidirectional: bool
    nonlinearity: Nonlinearity
    leak: Any  # a number; None if a tensor is given
    dropout: float
    noise_std: float

    def dense(
        self,
        input: Tensor,
        hx: Tensor | None,
        lengths: Lengths,
        resets: Tensor | None,
        leak: Tensor | None,
        *weights: Tensor,
        trace: Any = None,
    ) -> tuple[Tensor, Tensor]:
        precision = Precision.of(weights[1])
        checks.require_tensor("input", input, precision.device)
        if input.dim() not in (2, 3):
            raise ValueError(
                f"RNN: Expected input to be 2D or 3D, got {input.dim()}D tensor instead"
            )
        if isinstance(hx, Tensor) and hx.dim() != input.dim():
            raise RuntimeError(
                f"For {input.dim()}-D input, hx should also be {input.dim()}-D but got "
                f"{hx.dim()}-D tensor"
            )
        if resets is not None:
            checks.require_tensor("resets", resets, precision.device, input.shape[:-1])
        if input.dim() == 2:
            x = input.unsqueeze(1)
            hx, resets = (t.unsqueeze(1) if isinstance(t, Tensor) else t for t in (hx, resets))
        else:
            x = time_major("input", input, self.batch_first)
            resets = time_major("resets", resets, self.batch_first)
        self._check(precision, x, hx, x.shape[1], weights)
        if fused.suits(self, precision, (x, hx, *weights), (lengths, resets, leak, trace)):
            output, h_n = fused.run(self, self._on_our_loop, weights, x, hx, None)
        else:
            output, h_n = self._layers(precision, weights, leak, trace, x, hx, lengths, resets)
        if input.dim() == 2:
            return output.squeeze(1), h_n.squeeze(1).clone()
        return routing.unviewed(output.transpose(0, 1)) if self.batch_first else output, h_n

    def packed(
        self,
        input: PackedSequence,
        hx: Tensor | None,
        leak: Tensor | None,
        *weights: Tensor,
        trace: Any = None,
    ) -> tuple[PackedSequence, Tensor]:
        data, batch_sizes, order, inverse = input
        if data.dim() != 2:
            raise RuntimeError(f"input must have 2 dimensions, got {data.dim()}")
        precision = Precision.of(weights[1])
        self._check(precision, data, hx, int(batch_sizes[0]), weights)
        hx = hx if hx is None or order is None else hx.index_select(1, order)
        if fused.suits(self, precision, (data, hx, *weights), (leak, trace)):
            data, h_n = fused.run(self, self._on_our_loop, weights, data, hx, batch_sizes)
        else:

            def run(x: Tensor, hx: Tensor | None, lengths: Lengths) -> Any:
                if trace is None and is_fixed(self.nonlinearity):
                    return replay.call(_padded, self, (x, hx, lengths, leak, *weights))
                return self._layers(precision, weights, leak, trace, x, hx, lengths)

            data, h_n = run_packed(run, data, batch_sizes, hx)
        if trace is not None:
            trace.row_order = inverse
        h_n = h_n if inverse is None else h_n.index_select(1, inverse)
        return PackedSequence(data, batch_sizes, order, inverse), h_n

    def step_in_kernels(
        self, x_t: Tensor, h: Tensor | None, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        precision = self._check_step(x_t, h, weights)
        output, h = self._layers(precision, weights, None, None, x_t.unsqueeze(0), h)
        return routing.unviewed(output[0]), h

    def step(
        self, x_t: Tensor, h: Tensor | None, leak: Tensor | None, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Under ordinary autograd."""
        precision = self._check_step(x_t, h, weights)
        checks.require_nonlinearity(self.nonlinearity)
        checks.require_noise_std(self.noise_std)
        if not isinstance(self.nonlinearity, str):
            require_elementwise_once(self.nonlinearity, weights[1], x_t.shape[0], precision)
        g, dtype = dynamics.function_of(self.nonlinearity), precision.given or torch.float32
        leaks = checks.leak_in_range(
            self.leak if leak is None else leak, self.hidden_size, precision
        )

        def advance(index: int, layer: Sequence[Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
            drive = checks.cast(
                F.linear(x, layer[0], layer[2] + layer[3] if self.bias else None), dtype
            )
            if self.noise_std:
                drive = drive + self.noise_std * torch.randn_like(drive)
            p = torch.zeros_like(drive) if h is None else checks.cast(h[index], dtype)
            state = elman.step(p, drive, layer[1], g, leaks).h
            return checks.cast(state, precision.result), checks.cast(state, dtype)

        y, states = walk_layers(advance, self.by_layer(weights), x_t, 1, self.dropout)
        return y, torch.stack(states)

    def by_layer(self, weights: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """The weights of each layer and direction."""
        count = 4 if self.bias else 2
        return [weights[start : start + count] for start in range(0, len(weights), count)]

    def _check_step(self, x_t: Any, h: Tensor | None, weights: Sequence[Tensor]) -> Precision:
        require_step(self, x_t)
        precision = Precision.of(weights[1])
        self._check(precision, x_t, h, x_t.shape[0], weights)
        return precision

    def _check(
        self, precision: Precision, x: Tensor, hx: Any, rows: int, weights: Sequence[Tensor]
    ) -> None:
        if precision.given is not None and x.dtype != precision.given:
            raise ValueError(
                f"RNN input dtype ({x.dtype}) does not match weight dtype ({precision.given})"
            )
        precision.check("input", x)
        if x.shape[-1] != self.input_size:
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {self.input_size}, got "
                f"{x.shape[-1]}"
            )
        if hx is not None:
            precision.check("hx", hx)
            expected = len(weights) // (4 if self.bias else 2), rows, self.hidden_size
            if hx.shape != expected:
                raise RuntimeError(f"Expected hidden size {expected}, got {list(hx.shape)}")

    def _on_our_loop(
        self, batch_sizes: Tensor | None, x: Tensor, hx: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        run = functools.partial(self._layers, Precision.of(weights[1]), weights, None, None)
        return run(x, hx) if batch_sizes is None else run_packed(run, x, batch_sizes, hx)

    def _layers(
        self,
        precision: Precision,
        weights: Sequence[Tensor],
        leak: Tensor | None,
        trace: Any,
        x: Tensor,
        hx: Tensor | None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        (steps, rows, _), units, directions = x.shape, self.hidden_size, 1 + self.bidirectional
        precision.check("weight_hh_l0", weights[1], (units, units))
        options = self.nonlinearity, self.leak if leak is None else leak, self.noise_std
        shared = dynamics.checked(precision, weights[1], steps, rows, *options, lengths, resets)
        hx = None if hx is None else checks.cast(hx, sum_dtype(precision.working))

        def advance(index: int, tensors: Sequence[Tensor], x: Tensor) -> Sequence[Tensor]:
            reverse = index % directions == 1
            suffix = f"l{index // directions}{'_reverse' * reverse}"
            biases = zip(("bias_ih_", "bias_hh_"), tensors[2:], strict=False)
            layer = shared.layer(
                x,
                precision.operand("weight_ih_" + suffix, tensors[0], (units, x.shape[2])),
                tuple([precision.operand(name + suffix, bias, (units,)) for name, bias in biases]),
                precision.operand("weight_hh_" + suffix, tensors[1], (units, units)),
                None if hx is None else hx[index],
                reverse,
            )
            return shared.run(layer, trace, index)

        x = checks.cast(x, precision.working)
        x, finals = walk_layers(advance, self.by_layer(weights), x, directions, self.dropout)
        return checks.cast(x, precision.result), precision.summed(routing.stacked(finals))


def _padded(
    stack: Stack, x: Tensor, hx: Any, lengths: Lengths, leak: Any, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    return stack._layers(Precision.of(weights[1]), weights, leak, None, x, hx, lengths)
