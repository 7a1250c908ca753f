"""What a back end provides. Kernels know nothing of autograd and check no arguments.

T steps, B rows, H units, V classes, N rows of the head. Sequences and weights have the working
dtype. States that are carried, leaks and sums have `sum_dtype` of it.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rnn_layer.kernels.timeline import Timeline

NONLINEARITIES = ("tanh", "relu", "sigmoid", "softplus", "identity")


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def negligible(dtype: torch.dtype) -> float:
    """Gradients below this become zero, before their products turn denormal and slow."""
    return torch.finfo(sum_dtype(dtype)).tiny * 2**26


class Targets(NamedTuple):
    """The weighted target distribution of each row: y = mass * one_hot(ids) + spread."""

    ids: Tensor | None  # (N,) int64, in range even in masked rows; None leaves the first term out
    mass: Tensor | None  # (N,); None is 1
    spread: Tensor | None  # (V,) or (N, V); None is 0


class Kernels(Protocol):
    """A back end. `reference` states the meaning of each function in plain torch."""

    CHUNK_BYTES: int  # the most logits that the head holds at once

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        spare: Tensor | None = None,
    ) -> Tensor:
        """x Wᵀ + b, with zeros in the rows that `mask` leaves out. It may overwrite `spare`."""

    def outer(
        self, left: Tensor, right: Tensor, mask: Tensor | None = None, total: Tensor | None = None
    ) -> Tensor:
        """total + Σ left_n right_nᵀ over the rows n in `mask`. It may overwrite `total`."""

    def outer_diagonal(
        self, left: Tensor, right: Tensor, mask: Tensor | None = None, total: Tensor | None = None
    ) -> Tensor:
        """total + Σ left_n ⊙ right_n over the rows n in `mask`."""

    def look_up(self, ids: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`linear` for the one-hot rows that `ids` stand for."""

    def sum_by_id(self, left: Tensor, ids: Tensor, count: int) -> Tensor:
        """`outer` for the one-hot rows, of length `count`, that `ids` stand for."""

    def recur(
        self,
        drive: Tensor,
        weight: Tensor,
        initial: Tensor | None,
        leak: Tensor | None,
        nonlinearity: str,
        timeline: Timeline,
        overwrite: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Run h_t = (1 - leak) p_t + leak g(drive_t + W p_t).

        Returns every h_t, each row's final state and, with a leak, every output of g.
        """

    def scan(
        self,
        inputs: Tensor,
        weight: Tensor,
        initial: Tensor | None,
        leak: Tensor | None,
        after: Tensor | None,
        before: Tensor | None,
        timeline: Timeline,
    ) -> tuple[Tensor, Tensor]:
        """Run y_t = inputs_t + (1 - leak) y_prev + after_t ((before_prev y_prev) W).

        `initial` is added to each row's first y. Returns every y_t and each row's final one.
        """

    def bptt(
        self,
        grad_states: Tensor,
        weight: Tensor,
        grad_final: Tensor | None,
        leak: Tensor | None,
        activations: Tensor,
        nonlinearity: str,
        timeline: Timeline,
        keep_totals: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Equation (7): `scan` against the direction of `timeline`, with before = leak g'.

        Returns dL/d(drive_t), dL/dh_t if `keep_totals`, and dL/dh at each row's first step.
        """

    def cross_entropy(
        self,
        logits: Tensor,
        targets: Targets,
        mask: Tensor | None,
        scale: Tensor | None,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Each row's loss, and equation (1) times `scale` (N,). It may overwrite `logits`."""
