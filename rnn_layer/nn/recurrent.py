"""What `RNN` and `ElmanNetwork` share: the activation, the leak and the noise."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rnn_layer import checks
from rnn_layer.autograd import ranges

if TYPE_CHECKING:
    from rnn_layer.nn.tracing import Trace


class Recurrent(nn.Module):
    hidden_size: int
    nonlinearity: str
    leak: Tensor | float
    noise_std: float
    _trace: "Trace | None" = None

    def _set_dynamics(
        self, nonlinearity: str, leak: Tensor | float, noise_std: float, device: Any
    ) -> None:
        checks.require_nonlinearity(nonlinearity)
        checks.require_noise_std(noise_std)
        checks.require_leak(leak, self.hidden_size)
        self.nonlinearity, self.noise_std, self._trace = nonlinearity, float(noise_std), None
        if not isinstance(leak, Tensor):
            self.leak = float(leak)
            return
        ranges.in_range(leak.detach(), 1, "leak")
        # A leak is not reset, so it must not lose its values to the meta device.
        leak_there = (
            leak if device is None or torch.device(device).type == "meta" else leak.to(device)
        )
        if not isinstance(leak, nn.Parameter):
            self.register_buffer("leak", leak_there)
        else:
            self.leak = (
                leak
                if leak_there is leak
                else nn.Parameter(leak_there.detach(), leak.requires_grad)
            )

    @property
    def effective_leak(self) -> Tensor | float:
        """The leak in use: the stored one, reflected at 0 and 1 until it lies between them.

        Unlike a clamp or a sigmoid, a reflection keeps a slope of ±1, so learning never sticks.
        """
        leak = self.leak
        if not isinstance(leak, Tensor):
            return leak
        folded = torch.where(leak < 0, -leak, leak) % 2
        folded = torch.where(folded > 1, 2 - folded, folded)
        return torch.where(folded == 0, folded + torch.finfo(leak.dtype).eps, folded)

    def _traced(self, run: Callable[..., Any], *arguments: Any) -> Any:
        """Call `run`; inside `trace`, with the call's record as one more argument."""
        return run(*arguments) if self._trace is None else self._trace.record(run, *arguments)

    def _dynamics_repr(self) -> str:
        leak = "per unit" if isinstance(self.leak, Tensor) else self.leak
        options = (
            ("nonlinearity", self.nonlinearity, "tanh"),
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
