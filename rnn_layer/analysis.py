"""A step as a dynamical system: spectra, Jacobians, Lyapunov exponents and fixed points.

T steps, B rows, I inputs, H units. Each function takes an `ElmanNetwork`, one layer of an `RNN` in
its forward direction, or a step as `scan` takes it. All work in float64 and leave the noise out.
`x` is that layer's or step's input. The H units of a step are those of its carries, side by side.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnn_layer.programs.primitives import sum_dtype
from rnn_layer.systems import System, system_of

__all__ = ["FixedPoints", "fixed_points", "jacobians", "lyapunov_exponents", "spectral_radius"]

Subject = Callable[..., Any]

MOST_EXACT_UNITS = 512
KRYLOV_SIZE = 160
SQUARINGS = 14


def _random(like: Tensor, *shape: int) -> Tensor:
    """Without touching the global generator."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


def spectral_radius(matrix: Tensor, *, exact: bool = True) -> Tensor:
    """The largest modulus of an eigenvalue of each matrix (..., H, H); NaN if it is not finite.

    >>> spectral_radius(torch.tensor([[0.0, -2.0], [2.0, 0.0]])).round(decimals=4)
    tensor(2.)

    Without `exact` it is far quicker, and within about 0.1%; above H=512, within about 2%.
    """
    if matrix.dim() < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise RuntimeError(
            f"spectral_radius needs square matrices, but got shape {tuple(matrix.shape)}"
        )
    finite = matrix.isfinite().all((-2, -1))  # LAPACK can crash on NaN
    safe = matrix.to(sum_dtype(matrix.dtype)).where(finite[..., None, None], 0)
    if exact:
        return torch.linalg.eigvals(safe).abs().amax(-1).where(finite, torch.nan)
    radii = [_estimated_radius(each) for each in safe.detach().reshape(-1, *safe.shape[-2:])]
    return safe.real.new_tensor(radii).view(finite.shape).where(finite, torch.nan)


def _estimated_radius(matrix: Tensor) -> float:
    if len(matrix) > MOST_EXACT_UNITS:
        return outer_eigenvalues(matrix).abs().max().item()
    # Gelfand's formula: the n-th root of the norm of the n-th power, with n = 2 ** SQUARINGS.
    log_radius = 0.0
    for k in range(SQUARINGS + 1):
        if (size := matrix.abs().max().item()) == 0:
            return 0.0
        norm = (matrix / size).norm().item()  # in two steps, because the squares could overflow
        log_radius += (math.log(size) + math.log(norm)) / 2**k
        matrix = matrix / size / norm
        matrix = matrix @ matrix
    return math.exp(log_radius)


def outer_eigenvalues(weight: Tensor) -> Tensor:
    """All eigenvalues; or, for a large matrix, Arnoldi's estimates of the outer ones."""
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


def jacobians(module: Subject, x: Any, h: Any, *, layer: int = 0) -> Tensor:
    """dh_next/dh (..., H, H) of one step from states h (..., H), with inputs x (..., I) or ids.

    >>> jacobians(RNN(3, 8), torch.randn(4, 3), torch.randn(4, 8)).shape
    torch.Size([4, 8, 8])

    For a step, h is a carry and x an x_t, each with B rows.
    """
    system = system_of(module, layer, h)
    _, jacobian = system.linearised(system.inputs(x), system.states("h", h))
    return jacobian(None).to(system.dtype_of(h))


@torch.no_grad()
def lyapunov_exponents(
    module: Subject,
    x: Any,
    h0: Any = None,
    *,
    count: int | None = None,
    warmup: int = 0,
    layer: int = 0,
) -> Tensor:
    """The `count` largest exponents (B, count), in nats a step, along x (T, B, I) or ids (T, B).

    >>> exponents = lyapunov_exponents(RNN(3, 8), torch.randn(200, 1, 3), count=2, warmup=20)
    >>> bool(exponents.max() < 0)  # a fresh layer forgets
    True

    An orthonormal basis is carried through the Jacobians and renewed by QR at each step. The first
    `warmup` steps let it settle, and are left out of the mean. A step needs `h0`, and takes `xs` as
    x, or, if it reads none, the number of steps.
    """
    system = system_of(module, layer, h0)
    inputs, h = system.along(x, h0)
    units = h.shape[-1]
    count = units if count is None else count
    if not 0 < count <= units:
        raise ValueError(f"count {count} is out of range: it must be from 1 to {units}")
    if not 0 <= warmup < len(inputs):
        raise ValueError(f"warmup {warmup} is out of range: x has {len(inputs)} steps")
    # A random basis, because the axes can span a subspace that misses the fastest growth.
    basis, total = torch.linalg.qr(_random(h, units, count)).Q, h.new_zeros(count)
    for t, now in enumerate(inputs):
        h, jacobian = system.linearised(now, h)
        basis, stretch = torch.linalg.qr(jacobian(basis))
        if t >= warmup:
            total = total + stretch.diagonal(dim1=-2, dim2=-1).abs().log()
    return (total / (len(inputs) - warmup)).sort(descending=True).values


class FixedPoints(NamedTuple):
    """N distinct fixed points, in float64."""

    states: Any  # (N, H); for a step, a carry with N rows
    residuals: Tensor  # (N,) the largest distance, over the units, between g's output and the state
    eigenvalues: Tensor  # (N, H) of the step's Jacobian
    stable: Tensor  # (N,) every eigenvalue lies inside the unit circle


@torch.no_grad()
def fixed_points(
    module: Subject,
    x: Any,
    guesses: Any,
    *,
    tolerance: float = 1e-10,
    merge_distance: float = 1e-3,
    iterations: int = 200,
    layer: int = 0,
) -> FixedPoints:
    """Find fixed points, stable or not, under a constant input (I,) or id, from guesses (B, H).

    >>> found = fixed_points(RNN(3, 8), torch.zeros(3), torch.randn(16, 8))
    >>> found.stable.tolist()
    [True]

    All guesses take Levenberg-Marquardt steps together. Those that end with a residual above
    `tolerance` are dropped, so raise it to keep slow points too. For a step, the guesses are a
    carry, x is one row of an x_t, and the residual is how far a step moves the carry.
    """
    system = system_of(module, layer, guesses)
    h = system.states("guesses", guesses).clone()
    inputs = system.constant(x, h)
    h, residuals = _settle(system.without_leak(), inputs, h, min(tolerance, 1e-12), iterations)
    residuals, order = residuals.sort()
    h, residuals = h[order][residuals <= tolerance], residuals[residuals <= tolerance]
    distinct = ~(torch.cdist(h, h) < merge_distance).tril(-1).any(1)
    h = h[distinct]
    jacobian = system.linearised(inputs(len(h)), h)[1](None) if len(h) else torch.diag_embed(h)
    eigenvalues = torch.linalg.eigvals(jacobian)
    stable = (eigenvalues.abs() < 1).all(1)
    return FixedPoints(system.carry(h), residuals[distinct], eigenvalues, stable)


def _settle(
    system: System, inputs: Callable[[int], Any], h: Tensor, goal: float, iterations: int
) -> tuple[Tensor, Tensor]:
    """Move the states towards fixed points. Return them, and their residuals."""
    identity, damping = torch.diag(h.new_ones(h.shape[1])), h.new_full((len(h),), 1e-2)

    def residual(states: Tensor) -> Tensor:
        return system.linearised(inputs(len(states)), states)[0] - states

    for _ in range(iterations):
        (active,) = ((residual(h).abs().amax(1) > goal) & (damping < 1e8)).nonzero(as_tuple=True)
        if not len(active):
            break
        following, of_step = system.linearised(inputs(len(active)), h[active])
        error, jacobian = following - h[active], of_step(None) - identity
        curvature = jacobian.mT @ jacobian + damping[active, None, None] * identity
        moved = h[active] - torch.linalg.solve(curvature, jacobian.mT @ error[..., None])[..., 0]
        better = residual(moved).norm(dim=1) < error.norm(dim=1)
        h[active[better]] = moved[better]
        damping[active] = (damping[active] * torch.where(better, 0.2, 5.0)).clamp(min=1e-12)
    return h, residual(h).abs().amax(1)
