"""Forward plus backward of `scan` in float32, beside the loop, JAX and torch's compiled scan."""

import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from experiments import steps as others
from experiments import timing
from rnn_layer import scan

SIZES = [(1000, 1, 32), (784, 16, 64), (200, 32, 128), (100, 64, 256)]
SIZES_OF_OTHERS = [(16, 1, 8), (16, 32, 128), (16, 4, 1024), (100, 64, 1024)]


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0] / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


IN_TORCH = SimpleNamespace(
    tanh=torch.tanh,
    sigmoid=torch.sigmoid,
    softplus=F.softplus,
    leaky=F.leaky_relu,
    spike=Spike.apply,
    thirds=lambda v: v.chunk(3, 1),
)


# Each takes the library's functions, the carries, the drive and its weights.


def elman(f: Any, c: Any, u: Any, w: Any) -> Any:
    return [h := f.tanh(u + c[0] @ w)], h


def leaky_relu(f: Any, c: Any, u: Any, w: Any) -> Any:
    return [h := f.leaky(u + c[0] @ w)], h


def current(f: Any, c: Any, u: Any, w: Any) -> Any:
    return [v := c[0] + 0.1 * (f.tanh(c[0]) @ w + u - c[0])], v


def learned_tau(f: Any, c: Any, u: Any, w: Any, p: Any) -> Any:
    return [v := c[0] + f.sigmoid(p) * (f.softplus(c[0]) @ w + u - c[0])], v


def rank_two(f: Any, c: Any, u: Any, n: Any, m: Any) -> Any:
    return [v := c[0] + 0.1 * (f.tanh(c[0]) @ n @ m + u - c[0])], v


def spiking(f: Any, c: Any, u: Any, w: Any) -> Any:
    v = 0.9 * c[1] + c[0] @ w + u
    s = f.spike(v - 1 - c[2])
    return [s, v - s, 0.95 * c[2] + 0.2 * s], s


def gru(f: Any, c: Any, u: Any, gates: Any) -> Any:
    (ur, uz, un), (hr, hz, hn) = f.thirds(u), f.thirds(c[0] @ gates)
    n = f.tanh(un + f.sigmoid(ur + hr) * hn)
    return [h := n + f.sigmoid(uz + hz) * (c[0] - n)], h


def plain_loop(step: Any, carry: Any, xs: Any) -> Any:
    slices, ys = [x.unbind() for x in tree_leaves(xs)], []
    for now in map(iter, zip(*slices, strict=True)):
        carry, y = step(
            carry, next(now) if isinstance(xs, Tensor) else tree_map(lambda _, n=now: next(n), xs)
        )
        ys.append(y)
    return carry, tree_map(lambda *each: torch.stack(each), *ys)


def in_jax(
    step: Any, carries: list[Tensor], upstream: Tensor, *leaves: Tensor
) -> Callable[[], Any]:
    import jax
    import jax.numpy as jnp

    spike = jax.custom_vjp(lambda v: (v > 0).astype(v.dtype))
    spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + 5 * abs(v)) ** 2,))
    names = {"softplus": jax.nn.softplus, "leaky": jax.nn.leaky_relu, "sigmoid": jax.nn.sigmoid}
    f = SimpleNamespace(**names, tanh=jnp.tanh, spike=spike, thirds=lambda v: jnp.split(v, 3, 1))

    @jax.jit
    def both(carries: Any, upstream: Any, leaves: Any) -> Any:
        def run(u: Any, *weights: Any) -> Any:
            return jax.lax.scan(lambda c, x: step(f, c, x, *weights), carries, u)[1]

        ys, pull_back = jax.vjp(run, *leaves)
        return ys, pull_back(upstream)

    arrays = jax.tree.map(lambda t: jnp.asarray(t.detach().numpy()), (carries, upstream, leaves))
    return lambda: jax.block_until_ready(both(*arrays))


def compiled_scan(step: Any, carries: list[Tensor], u: Tensor) -> Any:
    from torch._higher_order_ops import scan as torchs

    # It refuses a tensor that is returned twice.
    return torchs(lambda c, x: tree_map(torch.clone, step(c, x)), carries, u)


def measure(step: Any, steps: int, rows: int, units: int, compiles: bool) -> dict[str, float]:
    shapes = {
        "w": (units, units),
        "p": (units,),
        "n": (units, 2),
        "m": (2, units),
        "gates": (units, 3 * units),
    }
    names = step.__code__.co_varnames[3 : step.__code__.co_argcount]
    weights = [(torch.randn(shapes[name]) * 0.5 / units**0.5).requires_grad_() for name in names]
    u = torch.randn(steps, rows, units * (3 if step is gru else 1), requires_grad=True)
    carries = [torch.zeros(rows, units) for _ in range(3 if step is spiking else 1)]
    upstream = torch.randn(steps, rows, units)

    def body(c: Any, x: Tensor) -> Any:
        return step(IN_TORCH, c, x, *weights)

    def both(loop: Any) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(loop(body, carries, u)[1], [u, *weights], upstream)

    start = time.perf_counter()
    grads, first = both(scan)(), 1e3 * (time.perf_counter() - start)
    for ours, plain in zip(grads, both(plain_loop)(), strict=True):
        assert (ours - plain).norm() < (0.1 if step is spiking else 1e-4) * plain.norm()
    runs = {"scan": both(scan), "JAX": in_jax(step, carries, upstream, u, *weights)}
    times = timing.race(runs, 0.6, 6) | timing.race({"loop": both(plain_loop)}, 0.2, 2)
    if compiles:
        torch.compiler.reset()
        times |= timing.race(
            {"compiled": both(torch.compile(compiled_scan, fullgraph=True))}, 0.2, 2
        )
    return times | {"first call": first}


def against_the_loop(name: str, *sizes: int) -> float:
    setting = others.Setting(*sizes)
    call = others.STEPS[name](setting)
    upstream = [torch.randn_like(y) for y in tree_leaves(scan(*call)[1])]

    def both(loop: Any) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(tree_leaves(loop(*call)[1]), setting.learned, upstream)

    ours, plain = timing.race({"scan": both(scan), "loop": both(plain_loop)}, 0.1, 2).values()
    return plain / ours


def beside_jax(compiles: bool) -> None:
    rows, ratios = [], {True: [], False: []}
    for step in elman, leaky_relu, current, learned_tau, rank_two, spiking, gru:
        for sizes in SIZES:
            times = measure(step, *sizes, compiles)
            ratios[sizes[1] > 1].append(times["JAX"] / times["scan"])
            rows.append(
                [step.__name__, str(sizes)[1:-1], *times.values(), ratios[sizes[1] > 1][-1]]
            )
    timing.print_table(["step", "T, B, H", *(f"{name}, ms" for name in times), "× JAX"], rows)
    for is_batch, each in ratios.items():
        mean, sign = statistics.geometric_mean(each), ">" if is_batch else "="
        print(f"B {sign} 1: {mean:.2f}× JAX, at worst {min(each):.2f}×")


def main() -> None:
    parser = timing.options(__doc__)
    parser.add_argument("--only", choices=["jax", "loop"])
    parser.add_argument("--compiled", action="store_true", help="also time torch's compiled scan")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    against_the_loop("current_form", 16, 4, 128)  # compiles the kernels that all steps share
    if arguments.only != "loop":
        beside_jax(arguments.compiled)
    if arguments.only != "jax":
        table = (
            [name, *(against_the_loop(name, *s) for s in SIZES_OF_OTHERS)] for name in others.STEPS
        )
        timing.print_table(
            ["× the plain loop, at T, B, H", *(str(s)[1:-1] for s in SIZES_OF_OTHERS)], table
        )


if __name__ == "__main__":
    main()
