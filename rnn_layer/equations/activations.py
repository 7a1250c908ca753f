"""The activations that have a name. To add one, add an entry to the table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Activation(NamedTuple):
    g: Callable[..., Any]
    # (d, a) -> d ⊙ g', from g's output a. Without it, the slope is derived from g, at g's input.
    times_slope: Callable[..., Any] | None = None
    onnx: str | None = None  # its name in ONNX's RNN operator, if it has one


ACTIVATIONS = {
    "tanh": Activation(torch.tanh, lambda d, a: d * (1 - a * a), "Tanh"),
    "relu": Activation(torch.relu, lambda d, a: torch.where(a <= 0, 0, d), "Relu"),
    "sigmoid": Activation(torch.sigmoid, lambda d, a: d * a * (1 - a), "Sigmoid"),
    # The default threshold of 20 is visible in float64.
    "softplus": Activation(
        lambda s: F.softplus(s, threshold=40), lambda d, a: d * -torch.expm1(-a), "Softplus"
    ),
    "identity": Activation(lambda s: s, lambda d, a: d, "Affine"),
}
