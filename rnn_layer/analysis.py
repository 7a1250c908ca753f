"""The recurrence as a dynamical system: spectra, Jacobians, Lyapunov exponents and fixed points.

T steps, B rows, I inputs, H units. Each function takes an `ElmanNetwork`, or one layer of an `RNN`
in its forward direction, and leaves the noise out. `x` is that layer's input.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer import checks
from rnn_layer.autograd.ranges import in_range
from rnn_layer.kernels import reference
from rnn_layer.kernels.interface import sum_dtype
from rnn_layer.nn.elman import ElmanNetwork
from rnn_layer.nn.rnn import RNN

__all__ = ["FixedPoints", "fixed_points", "jacobians", "lyapunov_exponents", "spectral_radius"]


class _System(NamedTuple):
    """h -> (1 - leak) h + leak g(drive + W h), in float64."""

    weight_ih: Tensor
    bias: Tensor
    weight_hh: Tensor
    leak: Tensor
    nonlinearity: str

    @classmethod
    def of(cls, module: RNN | ElmanNetwork, layer: int) -> "_System":
        if not isinstance(module, RNN | ElmanNetwork):
            raise TypeError(
                f"expected an RNN or ElmanNetwork of rnn_layer, but got {type(module).__name__}"
            )
        layers = module.num_layers if isinstance(module, RNN) else 1
        if not 0 <= layer < layers:
            raise ValueError(f"layer {layer} is out of range: it must be from 0 to {layers - 1}")
        if isinstance(module, RNN):
            names = module._all_weights[layer * (1 + module.bidirectional)]
        else:
            names = ["weight_ih", "weight_hh", "bias_h"]
        weight_ih, weight_hh, *biases = (getattr(module, name).double() for name in names)
        zeros = weight_hh.new_zeros(module.hidden_size)
        return cls(
            weight_ih,
            sum(biases, zeros),
            weight_hh,
            zeros + module.effective_leak,
            module.nonlinearity,
        )

    def drive(self, x: Tensor) -> Tensor:
        inputs = self.weight_ih.shape[1]
        if not x.is_floating_point():
            ids = in_range(checks.integers("x", x), inputs - 1, "input id")
            return reference.look_up(ids, self.weight_ih, self.bias)
        if x.shape[-1:] != (inputs,):
            raise RuntimeError(f"x must have shape (..., {inputs}), but got {tuple(x.shape)}")
        return F.linear(x.double(), self.weight_ih, self.bias)

    def states(self, name: str, h: Tensor) -> Tensor:
        if h.shape[-1:] != self.leak.shape:
            raise RuntimeError(
                f"{name} must have shape (..., {len(self.leak)}), but got {tuple(h.shape)}"
            )
        return h.double()

    def advance(self, drive: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and its slope with respect to the drive."""
        state, activation = reference.step(drive, self.weight_hh, h, self.leak, self.nonlinearity)
        return state, reference.slopes(activation, self.nonlinearity, self.leak)

    def jacobian(self, slope: Tensor) -> Tensor:
        return torch.diag(1 - self.leak) + slope.unsqueeze(-1) * self.weight_hh


def spectral_radius(matrix: Tensor) -> Tensor:
    """The largest modulus of an eigenvalue of each matrix (..., H, H); NaN if it is not finite.

    >>> spectral_radius(torch.tensor([[0.0, -2.0], [2.0, 0.0]])).round(decimals=4)
    tensor(2.)
    """
    if matrix.dim() < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise RuntimeError(
            f"spectral_radius needs square matrices, but got shape {tuple(matrix.shape)}"
        )
    finite = matrix.isfinite().all((-2, -1))  # LAPACK can crash on NaN
    safe = matrix.to(sum_dtype(matrix.dtype)).where(finite[..., None, None], 0)
    return torch.linalg.eigvals(safe).abs().amax(-1).where(finite, torch.nan)


def jacobians(module: RNN | ElmanNetwork, x: Tensor, h: Tensor, *, layer: int = 0) -> Tensor:
    """dh_next/dh (..., H, H) of one step from states h (..., H), with inputs x (..., I) or ids.

    >>> jacobians(RNN(3, 8), torch.randn(4, 3), torch.randn(4, 8)).shape
    torch.Size([4, 8, 8])
    """
    system = _System.of(module, layer)
    _, slope = system.advance(system.drive(x), system.states("h", h))
    return system.jacobian(slope).to(h.dtype)


@torch.no_grad()
def lyapunov_exponents(
    module: RNN | ElmanNetwork,
    x: Tensor,
    h0: Tensor | None = None,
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
    `warmup` steps let it settle, and are left out of the mean.
    """
    system = _System.of(module, layer)
    drives, units = system.drive(x), len(system.leak)
    count = units if count is None else count
    if drives.dim() != 3:
        raise RuntimeError(
            f"x must hold floats (T, B, I) or ids (T, B), but has shape {tuple(x.shape)}"
        )
    if not 0 < count <= units:
        raise ValueError(f"count {count} is out of range: it must be from 1 to {units}")
    if not 0 <= warmup < len(drives):
        raise ValueError(f"warmup {warmup} is out of range: x has {len(drives)} steps")
    h = torch.zeros_like(drives[0]) if h0 is None else system.states("h0", h0)
    # A random basis, because the axes can span a subspace that misses the fastest growth.
    random = torch.randn(units, count, dtype=h.dtype, generator=torch.Generator().manual_seed(0))
    basis, total = torch.linalg.qr(random.to(h.device)).Q, drives.new_zeros(drives.shape[1], count)
    for t, drive in enumerate(drives):
        h, slope = system.advance(drive, h)
        moved = (1 - system.leak[:, None]) * basis + slope[..., None] * (system.weight_hh @ basis)
        basis, stretch = torch.linalg.qr(moved)
        if t >= warmup:
            total += stretch.diagonal(dim1=-2, dim2=-1).abs().log()
    return (total / (len(drives) - warmup)).sort(descending=True).values


class FixedPoints(NamedTuple):
    """N distinct fixed points, in float64."""

    states: Tensor  # (N, H)
    residuals: Tensor  # (N,) the largest distance, over the units, between g's output and the state
    eigenvalues: Tensor  # (N, H) of the step's Jacobian
    stable: Tensor  # (N,) every eigenvalue lies inside the unit circle


@torch.no_grad()
def fixed_points(
    module: RNN | ElmanNetwork,
    x: Tensor,
    guesses: Tensor,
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
    `tolerance` are dropped, so raise it to keep slow points too.
    """
    system = _System.of(module, layer)
    drive, h = system.drive(x), system.states("guesses", guesses).clone()
    if drive.dim() != 1 or h.dim() != 2:
        raise RuntimeError(
            f"expected one input and guesses (B, H), but got {tuple(x.shape)} and {tuple(h.shape)}"
        )
    # The leak moves no fixed point, and a small one would hide the residual.
    unleaky = system._replace(leak=torch.ones_like(system.leak))
    identity, damping = torch.diag(unleaky.leak), h.new_full((len(h),), 1e-2)

    def residual(states: Tensor) -> tuple[Tensor, Tensor]:
        following, slope = unleaky.advance(drive, states)
        return following - states, slope

    for _ in range(iterations):
        (active,) = (
            (residual(h)[0].abs().amax(1) > min(tolerance, 1e-12)) & (damping < 1e8)
        ).nonzero(as_tuple=True)
        if not len(active):
            break
        error, slope = residual(h[active])
        jacobian = unleaky.jacobian(slope) - identity
        curvature = jacobian.mT @ jacobian + damping[active, None, None] * identity
        moved = h[active] - torch.linalg.solve(curvature, jacobian.mT @ error[..., None])[..., 0]
        better = residual(moved)[0].norm(dim=1) < error.norm(dim=1)
        h[active[better]] = moved[better]
        damping[active] = (damping[active] * torch.where(better, 0.2, 5.0)).clamp(min=1e-12)

    residuals, order = residual(h)[0].abs().amax(1).sort()
    h, residuals = h[order][residuals <= tolerance], residuals[residuals <= tolerance]
    distinct = ~(torch.cdist(h, h) < merge_distance).tril(-1).any(1)
    h = h[distinct]
    eigenvalues = torch.linalg.eigvals(system.jacobian(system.advance(drive, h)[1]))
    return FixedPoints(h, residuals[distinct], eigenvalues, (eigenvalues.abs() < 1).all(1))
