"""Recurrences that people write, as steps for `scan`. Each gives a step, its init and its xs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Each computes h Wᵀ.
SPELLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "@": lambda h, w: h @ w.T,
    "F.linear": F.linear,
    "addmm": lambda h, w: torch.addmm(w.new_zeros(len(w)), h, w.t()),
    "einsum": lambda h, w: torch.einsum("ij,bj->bi", w, h),
    "columns": lambda h, w: (w @ h.T).T,
    "matmul": lambda h, w: torch.matmul(w, h.unsqueeze(-1)).squeeze(-1),
}
ALPHA = 0.2
STEPS: dict[str, Callable[["Setting"], tuple[Any, Any, Any]]] = {}


class Setting:
    """Sizes, a way to spell products, a source of noise, and the tensors that get gradients."""

    def __init__(self, steps: int, rows: int, units: int, spelling: str = "@") -> None:
        self.steps, self.rows, self.units, self.times = steps, rows, units, SPELLINGS[spelling]
        self.noise: Callable[[Tensor], Tensor] = torch.randn_like
        self.uniform: Callable[[Tensor], Tensor] = torch.rand_like
        self.learned: list[Tensor] = []

    def tensor(self, *shape: int, scale: float = 0.5) -> Tensor:
        self.learned.append((scale * torch.randn(shape)).requires_grad_())
        return self.learned[-1]

    def matrix(self, outputs: int = 0, inputs: int = 0) -> Tensor:
        inputs = inputs or self.units
        return self.tensor(outputs or self.units, inputs, scale=0.7 / inputs**0.5)

    def module(self, module: nn.Module) -> nn.Module:
        self.learned += module.parameters()
        return module

    def vector(self) -> Tensor:
        return self.tensor(self.units)

    def state(self) -> Tensor:
        return self.tensor(self.rows, self.units)

    def drive(self) -> Tensor:
        return self.tensor(self.steps, self.rows, self.units)


def listed(make: Any) -> Any:
    STEPS[make.__name__] = make
    return make


def of_one_state(s: Setting, following: Callable[[Tensor, Any], Tensor], xs: Any = None) -> Any:
    return lambda h, x: (following(h, x),) * 2, s.state(), s.drive() if xs is None else xs


def current(s: Setting, recurrent: Callable[[Tensor], Tensor]) -> Any:
    return of_one_state(
        s, lambda v, d: (1 - ALPHA) * v + ALPHA * (recurrent(v) + d) + 0.1 * s.noise(v)
    )


@listed
def dales_law(s: Setting) -> Any:
    w, signs = s.matrix(), torch.where(torch.arange(s.units) % 5 > 0, 0.5, -2.0)
    return of_one_state(
        s,
        lambda h, d: (
            (1 - ALPHA) * h + ALPHA * F.relu(s.times(h, w.abs() * signs) + d + 0.1 * s.noise(h))
        ),
    )


@listed
def sparse_reservoir(s: Setting) -> Any:
    w, mask = s.matrix(), torch.rand(s.units, s.units) < 0.3
    return of_one_state(s, lambda h, d: torch.lerp(h, torch.tanh(s.times(h, w * mask) + d), ALPHA))


@listed
def relu_outside(s: Setting) -> Any:
    linear = s.module(nn.Linear(s.units, s.units))
    return of_one_state(s, lambda h, d: torch.relu(h * (1 - ALPHA) + (linear(h) + d) * ALPHA))


@listed
def current_form(s: Setting) -> Any:
    w = s.matrix()
    return current(s, lambda v: s.times(torch.tanh(v), w))


@listed
def learned_time_constants(s: Setting) -> Any:
    w, logit = s.matrix(), s.vector()
    return of_one_state(s, lambda v, d: v + logit.sigmoid() * (s.times(F.softplus(v), w) + d - v))


@listed
def noise_after_g(s: Setting) -> Any:
    w = s.matrix()
    return current(s, lambda v: s.times(torch.sigmoid(v) + 0.1 * s.noise(v), w))


@listed
def slopes_and_a_cube(s: Setting) -> Any:
    w, slopes = s.matrix(), s.vector()
    return current(s, lambda v: s.times(F.relu(slopes * v), w) - 0.1 * v**3)


@listed
def rectified_tanh(s: Setting) -> Any:
    w = s.matrix()
    return current(s, lambda v: s.times(v.relu().tanh(), w))


@listed
def low_rank(s: Setting) -> Any:
    m, n = s.tensor(s.units, 2, scale=1), s.tensor(2, s.units, scale=1)
    return current(s, lambda v: s.times(s.times(v.tanh(), n), m) / s.units)


@listed
def delayed_feedback(s: Setting) -> Any:
    w, readout, feedback = s.matrix(), s.matrix(2), s.matrix(s.units, 2)

    def step(carry: Any, x: Any) -> Any:
        (v, errors), (d, target) = carry, x
        v = v + ALPHA * (s.times(v.relu(), w) + d + s.times(errors[:, 0], feedback) - v)
        y = s.times(v.relu(), readout)
        return (v, torch.cat([errors[:, 1:], (target - y).unsqueeze(1)], 1)), y

    return step, (s.state(), torch.zeros(s.rows, 3, 2)), (s.drive(), s.tensor(s.steps, s.rows, 2))


@listed
def almost_linear(s: Setting) -> Any:
    a, w, b, bent = s.tensor(s.units, scale=0.2), s.matrix(), s.vector(), s.units // 3

    def following(z: Tensor, x: Any) -> Tensor:
        (t, data), z = x, z.clone()
        z[:, :2] = torch.where(t % 4 == 0, data, z[:, :2])
        phi = torch.cat([z[:, :-bent], F.relu(z[:, -bent:])], dim=1)
        return a * z + 0.5 * s.times(phi, w) + b

    return of_one_state(s, following, (torch.arange(s.steps), s.tensor(s.steps, s.rows, 2)))


@listed
def dendritic(s: Setting) -> Any:
    a, w, c, thresholds = (
        s.tensor(s.units, scale=0.2),
        s.matrix(),
        s.tensor(4, scale=0.2),
        s.tensor(s.units, 4),
    )
    return of_one_state(
        s, lambda z, d: a * z + s.times((c * F.relu(z.unsqueeze(-1) + thresholds)).sum(-1), w) + d
    )


@listed
def partly_linear(s: Setting) -> Any:
    w = s.matrix()

    def following(h: Tensor, d: Tensor) -> Tensor:
        product = s.times(h, w)
        return (1 - ALPHA) * product + ALPHA * torch.tanh(product + d + 0.1 * s.noise(h))

    return of_one_state(s, following)


@listed
def layer_norm(s: Setting) -> Any:
    w, norm = s.matrix(), s.module(nn.LayerNorm(s.units))
    return of_one_state(s, lambda h, d: F.relu(norm(s.times(h, w) + d) + 0.1 * s.noise(h)))


@listed
def independent(s: Setting) -> Any:
    w = s.tensor(s.units, scale=0.3)
    return of_one_state(s, lambda h, d: F.relu(w * h + d))


@listed
def zoneout(s: Setting) -> Any:
    w = s.vector()
    return of_one_state(s, lambda h, d: torch.where(s.uniform(h) < 0.2, h, torch.tanh(w * h + d)))


@listed
def fast_rnn(s: Setting) -> Any:
    w, a, b = s.matrix(), s.tensor(1, 1), s.tensor()
    return of_one_state(
        s, lambda h, d: b.sigmoid() * h + a.sigmoid() * torch.tanh(s.times(h, w) + d)
    )


@listed
def antisymmetric(s: Setting) -> Any:
    w = s.matrix()
    return of_one_state(
        s, lambda h, d: h + 0.1 * torch.tanh(s.times(h, w - w.T - 0.1 * torch.eye(s.units)) + d)
    )


@listed
def lipschitz(s: Setting) -> Any:
    a, w = s.matrix(), s.matrix()
    return of_one_state(
        s, lambda h, d: h + 0.02 * s.times(h, a) + 0.02 * torch.tanh(s.times(h, w) + d)
    )


@listed
def coupled_oscillators(s: Setting) -> Any:
    w = s.matrix(s.units, 2 * s.units)

    def step(carry: Any, d: Tensor) -> Any:
        y, z = carry
        z = z + 0.1 * (torch.tanh(s.times(torch.cat((y, z), 1), w) + d) - 2 * y - 1.5 * z)
        y = y + 0.1 * z
        return [y, z], y

    return step, [s.state(), s.state()], s.drive()


@listed
def one_mask_for_each_row(s: Setting) -> Any:
    w, mask = s.matrix(), F.dropout(torch.ones(s.rows, s.units), 0.3)
    return of_one_state(s, lambda h, d: torch.tanh(s.times(mask * h, w) + d))


@listed
def mod_relu(s: Setting) -> Any:
    q, b = s.matrix(), s.tensor(s.units, scale=0.1)

    def following(h: Tensor, d: Tensor) -> Tensor:
        total = s.times(h, q) + d
        return torch.sign(total) * F.relu(torch.abs(total) + b)

    return of_one_state(s, following)


class Spike(torch.autograd.Function):
    slope = 5.0

    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        ctx.save_for_backward(v)
        spikes = torch.zeros_like(v)
        spikes[v > 0] = 1.0
        return spikes

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0].clone() / (Spike.slope * ctx.saved_tensors[0].abs() + 1.0) ** 2


@listed
def spiking(s: Setting) -> Any:
    w = s.matrix()

    def step(carry: Any, d: Tensor) -> Any:
        spikes = Spike.apply(carry["membrane"] - 1.0)
        synapse = 0.8 * carry["synapse"] + d + s.times(spikes, w)
        membrane = (0.9 * carry["membrane"] + carry["synapse"]) * (1.0 - spikes.detach())
        return {"membrane": membrane, "synapse": synapse}, (spikes, membrane)

    return step, {"membrane": s.state(), "synapse": s.state()}, s.drive()


@listed
def irregular_time(s: Setting) -> Any:
    w, log_tau = s.matrix(), s.vector()

    def following(h: Tensor, x: Any) -> Tensor:
        h = h * torch.exp(-x["dt"][:, None] / log_tau.exp())
        return torch.tanh(s.times(h, w) + x["d"])

    return of_one_state(s, following, {"d": s.drive(), "dt": torch.rand(s.steps, s.rows)})


@listed
def reset_to_a_learned_state(s: Setting) -> Any:
    w, start = s.matrix(), s.vector()
    return of_one_state(
        s,
        lambda h, x: torch.tanh(s.times(torch.where(x[1].unsqueeze(1), start, h), w) + x[0]),
        (s.drive(), torch.rand(s.steps, s.rows) < 0.2),
    )


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, bound: float) -> Tensor:
        ctx.bound = bound
        return h

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        norms = grads[0].norm(dim=1, keepdim=True)
        return grads[0] * (ctx.bound / norms.clamp(min=ctx.bound)), None


@listed
def clipped_at_each_step(s: Setting) -> Any:
    w = s.matrix()
    return of_one_state(s, lambda h, d: ClipGradient.apply(torch.tanh(s.times(h, w) + d), 1.0))
