"""Muon for a recurrent network's hidden matrices, and AdamW for the rest, as one optimiser.

Muon (Jordan et al., 2024) steps along the momentum with its singular values evened out, so that a
matrix learns as fast in its weak directions as in its strong ones.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rnn_layer import kernels
from rnn_layer.programs.primitives import sum_dtype

MOMENTUM = 0.95
RATE_FACTOR = 2  # Muon's rate over AdamW's
ITERATIONS = 3  # the usual five learn no better here
QUINTIC = 3.4445, -4.7750, 2.0315  # s -> a s + b s³ + c s⁵ takes (0, 1] quickly to near 1


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values of 0.7 to 1.2 but for the very smallest."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T.contiguous()).T
    # On some processors these products are twice as fast as torch's.
    linear = kernels.load(kernels.plan(matrix.device, matrix.dtype)[0], matrix.device).linear
    (a, b, c), tiny = QUINTIC, torch.finfo(matrix.dtype).tiny
    x = matrix / matrix.norm().clamp(min=tiny)
    for iteration in range(ITERATIONS):
        gram = linear(x, x)
        if not iteration:  # its norm bounds the largest singular value more tightly than x's does
            bound = gram.norm().clamp(min=tiny)
            x, gram = x.div_(bound.sqrt()), gram.div_(bound)
        polynomial = linear(gram, gram).mul_(c).add_(gram, alpha=b)
        polynomial.diagonal().add_(a)
        x = linear(polynomial, x.T)
    return x


class Muon(torch.optim.Optimizer):
    """Groups that are `orthogonal` take Muon's steps, and the others AdamW's."""

    def __init__(self, groups: Any, lr: float, weight_decay: float, fused: bool) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "fused": fused, "orthogonal": False}
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            (self._muon if group["orthogonal"] else self._adamw)(weights, group)
        return loss

    def _muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        rate = RATE_FACTOR * group["lr"]
        for weight in weights:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
            direction = orthogonalised(ahead.to(sum_dtype(weight.dtype)))
            stretch = max(1, weight.shape[0] / weight.shape[1]) ** 0.5  # rows of the same length
            weight.mul_(1 - rate * group["weight_decay"]).sub_(direction, alpha=rate * stretch)

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight] = {
                    "step": torch.zeros((), device=weight.device if group["fused"] else "cpu"),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }
        means, squares, steps = (
            [self.state[weight][name] for weight in weights]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            weights, [weight.grad for weight in weights], means, squares, [], steps,
            fused=group["fused"] or None, amsgrad=False, beta1=0.9, beta2=0.999, lr=group["lr"],
            weight_decay=group["weight_decay"], eps=1e-8, maximize=False,
        )  # fmt: skip
