"""The replacement for `torch.nn.RNN`. T steps, B rows, I inputs, H units, D directions."""

import functools
import math
from typing import Any, TypeVar, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rnn_layer import checks
from rnn_layer.autograd.bptt import Layer
from rnn_layer.checks import Lengths, Precision
from rnn_layer.functional import run_layer
from rnn_layer.kernels import reference
from rnn_layer.kernels.interface import sum_dtype
from rnn_layer.nn.packed import run_packed
from rnn_layer.nn.recurrent import Recurrent, time_major

Model = TypeVar("Model", bound=nn.Module)

_SHARED_ATTRIBUTES = (*nn.RNN.__constants__, "_all_weights", "_flat_weights_names")


class RNN(Recurrent):
    """`torch.nn.RNN`, faster, and with lengths, resets, a leak and noise in its time loop.

    >>> rnn = RNN(3, 8, num_layers=2, leak=0.5)
    >>> output, h_n = rnn(torch.randn(5, 4, 3), lengths=[5, 2, 0, 3])
    >>> output.shape, h_n.shape
    (torch.Size([5, 4, 8]), torch.Size([2, 4, 8]))

    The arguments up to `dtype`, the state dict's keys and the seeded initial weights are those of
    `nn.RNN`. `nonlinearity` may also be "sigmoid", "softplus" or "identity". `leak` is a float in
    (0, 1] or a tensor (H,), learned if it is a Parameter. `noise_std` applies in training mode.
    """

    mode: str
    input_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int
    _all_weights: list[list[str]]
    _flat_weights_names: list[str]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        leak: Tensor | float = 1.0,
        noise_std: float = 0.0,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        # Building a stock layer gives its checks, its names and its use of the generator.
        stock = nn.RNN(
            input_size, hidden_size, num_layers, "tanh", bias, batch_first, dropout, bidirectional,
            device=device, dtype=dtype, **unsupported,
        )  # fmt: skip
        for name in _SHARED_ATTRIBUTES:
            setattr(self, name, getattr(stock, name))
        for name, parameter in stock.named_parameters():
            self.register_parameter(name, parameter)
        self._set_dynamics(nonlinearity, leak, noise_std, device)
        self.mode = f"RNN_{nonlinearity.upper()}"

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters():
            if "leak" not in name:
                nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels take the weights wherever they are."""

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    check_input = nn.RNN.check_input
    check_hidden_size = nn.RNN.check_hidden_size
    check_forward_args = nn.RNN.check_forward_args
    get_expected_hidden_size = nn.RNN.get_expected_hidden_size
    permute_hidden = nn.RNN.permute_hidden

    def extra_repr(self) -> str:
        return nn.RNN.extra_repr(self) + self._dynamics_repr()  # type: ignore[arg-type]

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
        return self._traced(self._forward, input, hx, lengths, resets)

    def _forward(
        self,
        input: Any,
        hx: Tensor | None,
        lengths: Lengths,
        resets: Tensor | None,
        trace: Any = None,
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        # Read each weight once: a parametrization computes it anew at every access.
        weights = self.all_weights
        precision = Precision.of(weights[0][1])
        run = functools.partial(self._run_layers, weights, self.effective_leak, precision, trace)

        if isinstance(input, PackedSequence):
            if lengths is not None or resets is not None:
                raise ValueError("lengths and resets cannot be given with a PackedSequence")
            if input.data.dim() != 2:
                raise RuntimeError(f"input must have 2 dimensions, got {input.data.dim()}")
            self._check_call(precision, input.data, hx, int(input.batch_sizes[0]))
            if hx is not None and input.sorted_indices is not None:
                hx = hx.index_select(1, input.sorted_indices)
            data, h_n = run_packed(run, input, hx)
            if trace is not None:
                trace.row_order = input.unsorted_indices
            h_n = (
                h_n
                if input.unsorted_indices is None
                else h_n.index_select(1, input.unsorted_indices)
            )
            return PackedSequence(data, *input[1:]), h_n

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
            self._check_call(precision, x, hx, 1)
            output, h_n = run(x, hx, lengths, resets)
            return output.squeeze(1), h_n.squeeze(1).clone()
        x = time_major("input", input, self.batch_first)
        self._check_call(precision, x, hx, x.shape[1])
        output, h_n = run(x, hx, lengths, time_major("resets", resets, self.batch_first))
        return output.transpose(0, 1) if self.batch_first else output, h_n

    def _check_call(self, precision: Precision, x: Tensor, hx: Tensor | None, rows: int) -> None:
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
            expected = len(self._all_weights), rows, self.hidden_size
            if hx.shape != expected:
                raise RuntimeError(f"Expected hidden size {expected}, got {list(hx.shape)}")

    def _run_layers(
        self,
        weights: list[list[Tensor]],
        leak: Tensor | float,
        precision: Precision,
        trace: Any,
        x: Tensor,
        hx: Tensor | None,
        lengths: Lengths,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        (steps, rows, _), units, directions = x.shape, self.hidden_size, 1 + self.bidirectional
        lengths, resets, _ = checks.timeline(lengths, resets, steps, rows, precision.device)
        checks.require_nonlinearity(self.nonlinearity)
        leaks = checks.leak_per_unit(leak, units, precision)
        x = checks.cast(x, precision.working).contiguous()
        hx = None if hx is None else checks.cast(hx, sum_dtype(precision.working))
        outputs: list[Tensor] = []
        finals = []
        for index, (weight_ih, weight_hh, *biases) in enumerate(weights):
            names = self._all_weights[index]
            noisy = self.training and self.noise_std
            layer = Layer(
                x,
                precision.operand(names[0], weight_ih, (units, x.shape[2])),
                precision.operand(names[2], biases[0] + biases[1], (units,)) if biases else None,
                precision.operand(names[1], weight_hh, (units, units)),
                None if hx is None else hx[index],
                leaks,
                self._noise((steps, rows, units), x) if noisy else None,
                lengths,
                resets,
                index % directions == 1,
                self.nonlinearity,
                precision.backend,
            )
            output, final = run_layer(layer, None if trace is None else trace.observer(index))
            outputs.append(output)
            finals.append(final)
            if len(outputs) == directions:
                x, outputs = torch.cat(outputs, 2) if self.bidirectional else output, []
                if self.dropout and self.training and index + 1 < len(weights):
                    x = F.dropout(x, self.dropout)
        return checks.cast(x, precision.result), precision.summed(torch.stack(finals))

    def _noise(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        # Drawn in full precision, so that back ends that work in different dtypes agree.
        noise = torch.randn(shape, dtype=sum_dtype(like.dtype), device=like.device)
        return checks.cast(noise.mul_(self.noise_std), like.dtype)

    def step(self, x_t: Tensor, h: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Advance by one step: map x_t (B, I) and h (layers, B, H) to y (B, H) and the next h.

        >>> rnn, h = RNN(3, 8), None
        >>> for x_t in torch.randn(5, 4, 3):
        ...     y, h = rnn.step(x_t, h)
        """
        if self.bidirectional:
            raise RuntimeError("step needs one direction: a bidirectional RNN reads the future")
        if not isinstance(x_t, Tensor) or x_t.dim() != 2:
            found = tuple(x_t.shape) if isinstance(x_t, Tensor) else type(x_t).__name__
            raise ValueError(
                f"x_t must be a tensor of shape (B, {self.input_size}), but got {found}"
            )
        if (
            self._trace is not None or self._forward_pre_hooks
        ):  # pruning renews its weights in a hook
            output, h = self(x_t.unsqueeze(int(self.batch_first)), h)
            return output.squeeze(int(self.batch_first)), h

        leak, states = self.effective_leak, []
        for index, names in enumerate(self._all_weights):
            weight_ih, weight_hh, *biases = [getattr(self, name) for name in names]
            if index == 0:
                precision = Precision.of(weight_hh)
                self._check_call(precision, x_t, h, x_t.shape[0])
                dtype = precision.given or torch.float32
            elif self.dropout:
                x_t = F.dropout(x_t, self.dropout, self.training)
            drive = F.linear(x_t, weight_ih, biases[0] + biases[1] if biases else None)
            if self.training and self.noise_std:
                drive = drive + self._noise(drive.shape, drive)
            previous = (
                torch.zeros_like(drive, dtype=dtype) if h is None else checks.cast(h[index], dtype)
            )
            unleaky = not isinstance(leak, Tensor) and leak == 1
            state, _ = reference.step(
                drive, weight_hh, previous, None if unleaky else leak, self.nonlinearity
            )
            states.append(checks.cast(state, dtype))
            x_t = checks.cast(state, precision.result)
        return x_t, torch.stack(states)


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
            del module._flat_weights, module._flat_weight_refs
            converted: Any = module
            converted.__class__ = RNN
            converted._set_dynamics(nonlinearity, 1.0, 0.0, None)
    return model
