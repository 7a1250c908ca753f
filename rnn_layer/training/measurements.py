"""What `BPTTMonitor` measures for one layer and direction, without the global generator."""

import math

import torch
from torch import Tensor

from rnn_layer.kernels import reference
from rnn_layer.nn.tracing import Record

FLAT_SLOPE = 0.02  # of the activation's steepest; tanh is this flat beyond ±0.99
MOST_EXACT_UNITS = 512
KRYLOV_SIZE = 160
SQUARINGS = 14


def _random(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)


def _norms(values: Tensor) -> Tensor:
    # In float64, because the square of a vanishing gradient is zero in float32.
    return torch.linalg.vector_norm(values, dim=-1, dtype=torch.float64)


def _mean_over_rows(values: Tensor, real: Tensor) -> Tensor:
    return values.where(real, 0).sum(1) / real.sum(1)


def gradient_norms(record: Record) -> Tensor | None:
    """(T,): the norm of the total dL/dh_t, averaged over the rows that have a step t."""
    return None if record.totals is None else _mean_over_rows(_norms(record.totals), record.real())


def reach(record: Record) -> Tensor:
    """The mean share of the last step's gradient that is left 0, 1, 2, ... steps back."""
    states, real = record.states, record.real()
    start = _random(states, *states.shape[1:]).double()
    # Where the loss gives the last step no gradient, the random one stands in.
    if record.totals is not None:
        actual = record.timeline.flipped().first(record.totals).double()
        start = actual.where((actual.isfinite().all(1) & actual.any(1))[:, None], start)
    norms = _norms(record.carried_back(start / start.norm(dim=1, keepdim=True)))
    if not record.timeline.reverse:
        norms = norms.gather(
            0, (real.sum(0) - 1 - torch.arange(len(real), device=real.device)[:, None]).clamp(min=0)
        )
    return _mean_over_rows(norms, real)[real.any(1)]


def horizon(shares: Tensor, threshold: float) -> int:
    """Steps back until the share first falls below the threshold; if it never does, all of them."""
    below = (shares < threshold).nonzero()
    return int(below[0]) if len(below) else len(shares)


def saturation(record: Record) -> tuple[float, float]:
    """The share of activations at which g is flat, and of units at which it always is."""
    activations = record.real_rows(record.activations)
    steepest = 0.25 if record.nonlinearity == "sigmoid" else 1
    flat = reference.slopes(activations, record.nonlinearity, None) < FLAT_SLOPE * steepest
    per_unit = flat.sum(0, dtype=torch.int32) / len(flat)
    return per_unit.mean().item(), (per_unit == 1).float().mean().item()


def eigenvalues(weight: Tensor) -> Tensor:
    """All of them; or, for a large matrix, Arnoldi's estimates of the outer ones."""
    weight = weight.float()
    if not weight.isfinite().all():
        return torch.empty(0, dtype=torch.complex64)
    if len(weight) <= MOST_EXACT_UNITS:
        return torch.linalg.eigvals(weight.cpu())
    basis, images = weight.new_zeros(2, KRYLOV_SIZE, len(weight))
    vector = _random(weight, len(weight))
    for k in range(KRYLOV_SIZE):
        for _ in range(2):  # once leaves too much rounding error
            vector = vector - basis[:k].T @ (basis[:k] @ vector)
        if k and not vector.norm() > 1e-5 * images[k - 1].norm():  # the subspace is closed
            break
        basis[k] = vector / vector.norm()
        images[k] = vector = weight @ basis[k]
    return torch.linalg.eigvals((basis @ images.T).nan_to_num().cpu())


def spectral_radius(weight: Tensor) -> float:
    """An estimate that costs far less than all the eigenvalues do."""
    if not weight.isfinite().all():
        return math.nan
    if len(weight) > MOST_EXACT_UNITS:
        return eigenvalues(weight).abs().max().item()
    # Gelfand's formula: the n-th root of the norm of the n-th power, with n = 2 ** SQUARINGS.
    power, log_radius = weight.double(), 0.0
    for k in range(SQUARINGS + 1):
        norm = power.norm().item()
        if norm == 0:
            return 0.0
        log_radius += math.log(norm) / 2**k
        power = (power / norm).float()
        power = power @ power
    return math.exp(log_radius)
