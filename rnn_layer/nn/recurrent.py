"""What `RNN` and `ElmanNetwork` share: the activation, the leak and the noise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rnn_layer import checks
from rnn_layer.autograd import ranges
from rnn_layer.checks import Leak, Nonlinearity
from rnn_layer.nonlinearity import name_of
from rnn_layer.tracing import Trace


class Recurrent(nn.Module):
    hidden_size: int
    nonlinearity: Any  # a name or a callable
    leak: Tensor | float
    noise_std: float
    _trace: Trace | None = None

    def _set_dynamics(
        self, nonlinearity: Nonlinearity, leak: Leak, noise_std: float, device: Any, dtype: Any
    ) -> None:
        checks.require_nonlinearity(nonlinearity)
        checks.require_noise_std(noise_std)
        checked = checks.as_leak(leak, self.hidden_size)
        # Neither is ever reset, so they must not lose their values to the meta device.
        device = None if device is None or torch.device(device).type == "meta" else device
        if isinstance(nonlinearity, nn.Module):
            nonlinearity.to(device, dtype)
        self.nonlinearity, self.noise_std, self._trace = nonlinearity, float(noise_std), None
        if not isinstance(checked, Tensor):
            self.leak = checked
            return
        if checked.grad_fn is not None:
            raise ValueError(
                "leak was computed from a tensor that learns, and would not follow it: give a "
                "Parameter, and compute the leak from it with torch.nn.utils.parametrize"
            )
        ranges.in_range(checked.detach(), 1, "leak")
        there = checked.to(device)
        if not isinstance(checked, nn.Parameter):
            self.register_buffer("leak", there)
        else:
            self.leak = (
                checked if there is checked else nn.Parameter(there.detach(), checked.requires_grad)
            )

    @property
    def effective_leak(self) -> Tensor | float:
        """The leak in use. A Parameter is reflected at 0 and 1 until it lies between them.

        Unlike a clamp or a sigmoid, a reflection keeps a slope of ±1, so learning never sticks.
        """
        leak = self.leak
        if "leak" not in self._parameters or not isinstance(leak, Tensor):
            return leak
        folded = torch.where(leak < 0, -leak, leak) % 2
        folded = torch.where(folded > 1, 2 - folded, folded)
        return torch.where(folded == 0, folded + torch.finfo(leak.dtype).eps, folded)

    def _traced(self, run: Callable[..., Any], *arguments: Any) -> Any:
        """Call `run`; inside `trace`, with the call's record as one more argument."""
        return run(*arguments) if self._trace is None else self._trace.record(run, *arguments)

    def _dynamics_repr(self) -> str:
        leak = "per unit" if isinstance(self.leak, Tensor) else self.leak
        g = self.nonlinearity  # a module has a line of its own
        options = (
            ("nonlinearity", "tanh" if isinstance(g, nn.Module) else name_of(g), "tanh"),
            ("leak", leak, 1),
            ("noise_std", self.noise_std, 0),
        )
        return "".join(f", {name}={value}" for name, value, default in options if value != default)


def time_major(name: str, tensor: Any, batch_first: bool) -> Any:
    """Swap the first two axes of a batch-first tensor. None stays None."""
    if tensor is not None and not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(tensor).__name__}")
    return (
        tensor.transpose(0, 1)
        if batch_first and tensor is not None and tensor.dim() > 1
        else tensor
    )


def as_fx_leaf(module: nn.Module, x: Any, *arguments: Any, **keywords: Any) -> Any:
    """One node for the module, which is what `torch.fx` makes of torch's own."""
    path = x.tracer.path_of_module(module)
    if not path:
        raise TypeError(
            f"torch.fx can trace a model that holds {type(module).__name__}, but not it"
        )
    given = {name: value for name, value in keywords.items() if value is not None}
    return x.tracer.create_proxy("call_module", path, (x, *arguments), given)
