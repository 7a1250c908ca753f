"""The replacement for `torch.nn.RNN`. T steps, B rows, I inputs, H units, D directions."""

import math
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from rnn_layer.autograd import replay
from rnn_layer.checks import Leak, Lengths, Nonlinearity
from rnn_layer.nn import fused
from rnn_layer.nn.recurrent import Recurrent, as_fx_leaf
from rnn_layer.nn.stack import Stack, require_step
from rnn_layer.nonlinearity import is_fixed

Model = TypeVar("Model", bound=nn.Module)


class RNN(Recurrent, nn.RNNBase):
    """`torch.nn.RNN`, faster, and with lengths, resets, a leak and noise in its time loop.

    >>> rnn = RNN(3, 8, num_layers=2, leak=0.5)
    >>> output, h_n = rnn(torch.randn(5, 4, 3), lengths=[5, 2, 0, 3])
    >>> output.shape, h_n.shape
    (torch.Size([5, 4, 8]), torch.Size([2, 4, 8]))

    The arguments up to `dtype`, the state dict's keys and the seeded initial weights are those of
    `nn.RNN`. `nonlinearity` may also be "sigmoid", "softplus", "identity", or any elementwise
    callable or module. `leak` is a float in (0, 1] or a tensor (H,), learned if it is a Parameter.
    `noise_std` applies in training mode.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Nonlinearity = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        leak: Leak = 1.0,
        noise_std: float = 0.0,
        **unsupported: Any,
    ) -> None:
        if "proj_size" in unsupported:
            raise ValueError("proj_size argument is only supported for LSTM, not RNN or GRU")
        vars(self)["_dynamics"] = nonlinearity, leak, noise_std, device, dtype
        super().__init__(
            "RNN_TANH", input_size, hidden_size, num_layers, bias, batch_first, dropout,
            bidirectional, device=device, dtype=dtype, **unsupported,
        )  # fmt: skip

    def _init_flat_weights(self) -> None:
        # The base class calls this between making the weights and `reset_parameters`, in which a
        # subclass may read the leak.
        if dynamics := vars(self).pop("_dynamics", None):
            self._set_dynamics(*dynamics)
            self.mode = f"RNN_{dynamics[0].upper() if isinstance(dynamics[0], str) else 'CUSTOM'}"
        self.flatten_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters():
            if "leak" not in name and not name.startswith("nonlinearity."):
                nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """For cuDNN. Our own kernels take the weights wherever they are."""
        weights: list[Any] = [self._parameters.get(name) for name in self._flat_weights_names]
        if fused.has_operator(self.nonlinearity) and all(type(w) is nn.Parameter for w in weights):
            fused.flatten(Stack(*self._read()[0]), weights)

    # The base class caches this list, where a parametrized weight goes stale and stops deepcopy.
    @property
    def _flat_weights(self) -> list[Tensor]:  # type: ignore[override]
        return [getattr(self, name) for name in self._flat_weights_names]

    def _update_flat_weights(self) -> None:
        pass

    __setattr__ = nn.Module.__setattr__  # type: ignore[assignment]
    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__
    _replicate_for_data_parallel = nn.Module._replicate_for_data_parallel

    def extra_repr(self) -> str:
        return super().extra_repr() + self._dynamics_repr()

    @overload
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        *,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        """Map input (T, B, I) and hx (layers * D, B, H) to output (T, B, D * H) and h_n.

        Past its entry in `lengths` (B,), a row outputs zeros and keeps its state. True in `resets`
        (T, B) stops the state and its gradient between that step and the one before.
        """
        if isinstance(input, Proxy):
            return as_fx_leaf(self, input, hx, lengths=lengths, resets=resets)
        if self._trace is not None:
            return self._trace.record(self._forward, input, hx, lengths, resets)
        return self._forward(input, hx, lengths, resets)

    def _forward(
        self, input: Any, hx: Any, lengths: Lengths, resets: Tensor | None, trace: Any = None
    ) -> Any:
        options, leak, weights = self._read()
        if isinstance(input, PackedSequence):
            if lengths is not None or resets is not None:
                raise ValueError("lengths and resets cannot be given with a PackedSequence")
            return Stack(*options).packed(input, hx, leak, *weights, trace=trace)
        tensors: Any = input, hx, lengths, resets, leak, *weights
        if trace is None and is_fixed(self.nonlinearity):
            return replay.call(_dense, options, tensors)
        return Stack(*options).dense(*tensors, trace=trace)

    def _read(self) -> tuple[tuple[Any, ...], Tensor | None, list[Any]]:
        """The fields of `Stack`, a leak that is a tensor, and the weights.

        Each is read once, because a parametrization computes it anew at every access.
        """
        try:
            weights: list[Any] = [self._parameters[name] for name in self._flat_weights_names]
        except KeyError:
            weights = self._flat_weights
        leak: Any = self.effective_leak
        is_number, trains = type(leak) is float, self.training
        options = (
            self.input_size, self.hidden_size, self.bias, self.batch_first, self.bidirectional,
            self.nonlinearity, leak if is_number else None,
            self.dropout if trains else 0.0, self.noise_std if trains else 0.0,
        )  # fmt: skip
        return options, None if is_number else leak, weights

    def step(self, x_t: Tensor, h: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Advance by one step: map x_t (B, I) and h (layers, B, H) to y (B, H) and the next h.

        >>> rnn, h = RNN(3, 8), None
        >>> for x_t in torch.randn(5, 4, 3):
        ...     y, h = rnn.step(x_t, h)
        """
        if self._trace is not None or self._forward_pre_hooks:  # pruning renews weights in a hook
            require_step(self, x_t)
            output, h = self(x_t.unsqueeze(int(self.batch_first)), h)
            return output.squeeze(int(self.batch_first)), h
        options, leak, weights = self._read()
        is_plain = leak is None and type(self.nonlinearity) is str and weights[1].is_cpu
        if is_plain and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return replay.call(_step, options, (x_t, h, *weights))
        return Stack(*options).step(x_t, h, leak, *weights)


def _dense(options: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, Tensor]:
    return Stack(*options).dense(*tensors)


def _step(options: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, Tensor]:
    return Stack(*options).step_in_kernels(*tensors)


def convert(model: Model) -> Model:
    """Turn each `nn.RNN` in `model` into an `RNN`, in place, and return `model`.

    >>> model = convert(nn.Sequential(nn.Linear(2, 3), nn.RNN(3, 8)))
    >>> isinstance(model[1], RNN)
    True

    Parameters, hooks and references to the layers all stay valid. Subclasses are left alone.
    """
    for module in model.modules():
        if type(module) is nn.RNN:
            nonlinearity = module.mode.removeprefix("RNN_").lower()
            del module._flat_weights
            converted: Any = module
            converted.__class__ = RNN
            converted._set_dynamics(nonlinearity, 1.0, 0.0, None, None)
    return model
