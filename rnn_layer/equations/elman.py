"""One step of the Elman layer, forward and back. Numbers refer to docs/derivation.md.

Both are plain torch on (B, H) tensors. `bptt` records them, and each back end runs those records.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rnn_layer.programs.builder import flush


class Step(NamedTuple):
    h: Tensor
    s: Tensor  # g's input
    a: Tensor  # g's output
    p: Tensor  # the state that the step started from


def step(
    p: Tensor,
    drive: Tensor,
    weight_hh: Tensor,
    g: Callable[[Tensor], Tensor],
    leak: Tensor | float | None = None,
    reset: Tensor | None = None,
) -> Step:
    """h_t = (1 - λ) p + λ g(W_hh p + drive), where p is h_{t-1}, or zero at a reset."""
    if reset is not None:
        p = torch.where(reset, 0, p)
    s = drive + p @ weight_hh.T
    a = g(s)
    h = a if leak is None else (1 - leak) * p + leak * a
    return Step(h, s, a, p)


class StepBack(NamedTuple):
    earlier: Tensor  # what this step sends to dL/dh_{t-1}
    total: Tensor  # dL/dh_t
    delta: Tensor  # dL/ds_t; (9) to (12) are sums over these


def step_back(
    later: Tensor,
    own: Tensor,
    weight_hh: Tensor,
    times_slope: Callable[[Tensor], Tensor],
    leak: Tensor | None = None,
    reset: Tensor | None = None,
) -> StepBack:
    """Run from T down to 1. `own` is what the loss gives h_t directly, and `later` the rest."""
    total = flush(own + later)  # (7)
    delta = flush(times_slope(total if leak is None else leak * total))  # (8), for tanh
    earlier = delta @ weight_hh
    if leak is not None:
        earlier = earlier + (1 - leak) * total
    if reset is not None:
        earlier = torch.where(reset, 0, earlier)
    return StepBack(earlier, total, delta)
