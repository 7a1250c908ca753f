"""Argument checks and the choice of precision, shared by `functional` and the modules."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnn_layer.autograd import ranges
from rnn_layer.equations.activations import ACTIVATIONS
from rnn_layer.kernels import plan
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.programs.primitives import sum_dtype

Lengths = Tensor | Sequence[int] | None
Leak = Tensor | Sequence[float] | float
Nonlinearity = str | Callable[[Tensor], Tensor]

_CASTABLE = torch.float32, torch.bfloat16, torch.float16  # by autocast
_REALS = *_CASTABLE, torch.float64
_NUMBERS: Any = float, int, numbers.Real  # the first two are quicker to test
_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


class Precision(NamedTuple):
    """The back end, device and dtypes of one call. They follow from a weight and from autocast."""

    backend: str
    working: torch.dtype
    result: torch.dtype
    given: torch.dtype | None  # what inputs must be; under autocast, None
    device: torch.device

    @classmethod
    def of(cls, weight: Tensor) -> "Precision":
        if torch.compiler.is_dynamo_compiling():
            import rnn_layer.dynamo  # noqa: F401

        device, dtype = weight.device, weight.dtype
        if dtype not in _REALS and not dtype.is_complex:
            raise TypeError(
                f"weights must be float32, float64, bfloat16 or float16, but got {dtype}"
            )
        if torch._C._is_any_autocast_enabled() and dtype in _CASTABLE:
            kind = device.type
            if kind != "meta" and torch.is_autocast_enabled(kind):
                result = torch.get_autocast_dtype(kind)
                return cls(*plan(device, result), result, None, device)
        return cls(*plan(device, dtype), dtype, dtype, device)

    def check(self, name: str, tensor: Any, shape: Sequence[int] | None = None) -> None:
        require_tensor(name, tensor, self.device, shape)
        dtype = tensor.dtype
        if dtype != self.given and (self.given or dtype not in _CASTABLE):
            raise RuntimeError(
                f"{name} has dtype {dtype}, but the weights need {self.given or self.result}"
            )

    def operand(self, name: str, tensor: Any, shape: Sequence[int] | None = None) -> Any:
        """A checked tensor in the working dtype. None stays None."""
        if tensor is None:
            return None
        self.check(name, tensor, shape)
        return cast(tensor, self.working)

    def state(self, name: str, tensor: Any, shape: Sequence[int]) -> Any:
        """A checked tensor in the dtype that states are carried in. None stays None."""
        if tensor is None:
            return None
        self.check(name, tensor, shape)
        return cast(tensor, sum_dtype(self.working))

    def summed(self, tensor: Tensor) -> Tensor:
        """A loss or a final state, for the caller: float32 under autocast."""
        return tensor if self.given is None else cast(tensor, self.given)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def require_tensor(
    name: str, tensor: Any, device: torch.device, shape: Sequence[int] | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(tensor).__name__}")
    if tensor.device != device:
        raise RuntimeError(f"{name} is on device {tensor.device}, but the weights are on {device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, and not sparse or nested")
    if shape is not None and tensor.shape != shape:
        raise RuntimeError(f"{name} must have shape {tuple(shape)}, but got {tuple(tensor.shape)}")


def require_matrix(name: str, tensor: Any) -> tuple[int, int]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(tensor).__name__}")
    if tensor.dim() != 2 or not tensor.numel():
        raise RuntimeError(
            f"{name} must be a matrix that is not empty, but has shape {tuple(tensor.shape)}"
        )
    return tensor.shape[0], tensor.shape[1]


def integers(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} must hold integers, but has dtype {tensor.dtype}")
    return cast(tensor, torch.int64)


def require_positive_int(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, but got {type(value).__name__}")
    if int(value) <= 0:
        raise ValueError(f"{name} must be greater than zero, but got {value}")


def require_nonlinearity(g: Any) -> None:
    if isinstance(g, type):
        raise TypeError(f"nonlinearity must be an instance, but got the class {g.__name__}")
    if not (g in ACTIVATIONS if isinstance(g, str) else callable(g)):
        raise ValueError(
            f"Unknown nonlinearity {g!r}. Select from {', '.join(ACTIVATIONS)}, or give a callable."
        )


def require_noise_std(noise_std: Any) -> None:
    if not isinstance(noise_std, _NUMBERS):
        raise TypeError(f"noise_std must be a number, but got {type(noise_std).__name__}")
    if not 0 <= noise_std < math.inf:
        raise ValueError(f"noise_std must be finite and not negative, but got {noise_std}")


def as_leak(leak: Any, units: int) -> Tensor | float:
    """A number or a tensor (H,), with all checked but the tensor's values."""
    if isinstance(leak, _NUMBERS):
        if not 0 < leak <= 1:
            raise ValueError(f"leak {leak} is out of range: it must be above 0 and at most 1")
        return float(leak)
    if not isinstance(leak, Tensor):
        try:
            leak = torch.tensor(leak, dtype=torch.get_default_dtype())
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"leak must be a number, or {units} of them, but got {type(leak).__name__}"
            ) from None
    if leak.shape != (units,) or not leak.is_floating_point():
        raise ValueError(
            f"leak must hold floats and have shape ({units},), but has {leak.dtype} and "
            f"{tuple(leak.shape)}"
        )
    return leak


def require_loss_options(
    reduction: str, label_smoothing: float, class_weight: Any, classes: int
) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but got {label_smoothing}")
    if class_weight is not None and not (
        isinstance(class_weight, Tensor) and class_weight.shape == (classes,)
    ):
        found = (
            tuple(class_weight.shape)
            if isinstance(class_weight, Tensor)
            else type(class_weight).__name__
        )
        raise ValueError(f"class_weight must be a tensor of shape ({classes},), but got {found}")


def leak_in_range(given: Any, units: int, precision: Precision) -> Tensor | float | None:
    """The checked leak, or None for a leak of 1."""
    leak = as_leak(given, units)
    if not isinstance(leak, Tensor):
        return None if leak == 1 else leak
    leak = leak if leak is given else leak.to(precision.device)
    require_tensor("leak", leak, precision.device)
    dtype = sum_dtype(precision.working)
    return ranges.in_range(leak if dtype.is_complex else cast(leak, dtype), 1, "leak")


def timeline(
    lengths: Lengths, resets: Tensor | None, steps: int, rows: int, device: torch.device
) -> Timeline:
    """The checked timeline of `rows` sequences. `resets` is time-major."""
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0")
    if resets is not None:
        require_tensor("resets", resets, device, (steps, rows))
        if resets.dtype != torch.bool:
            raise TypeError(
                f"resets must have dtype torch.bool, but got {resets.dtype}: use resets.bool()"
            )
    if lengths is None:
        return Timeline(None, resets)
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device="cpu")
        lengths = lengths if lengths.numel() else lengths.long()  # an empty list gives floats
    if lengths.shape != (rows,):
        raise ValueError(
            f"lengths must have shape ({rows},), one for each sequence, but got "
            f"{tuple(lengths.shape)}"
        )
    lengths = ranges.in_range(integers("lengths", lengths), steps, "length")
    return Timeline(lengths.to(device), resets)
