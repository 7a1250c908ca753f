"""Adversarial training: a step learns from inputs that were moved the way that hurts most."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer.kernels.timeline import Timeline, masked

SEQUENCE = 0, 2  # the axes of one row


def pushed(
    x: Tensor, lengths: Tensor | None, share: float, loss: Callable[[Tensor], Tensor]
) -> Tensor:
    """Each row of x (T, B, I), moved up the loss's gradient by a share of its own length."""
    probe = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(probe), probe)
    size = masked(x.detach(), Timeline(lengths).real(len(x))).norm(dim=SEQUENCE, keepdim=True)
    return x + share * size * F.normalize(gradient, dim=SEQUENCE)  # type: ignore[arg-type]
