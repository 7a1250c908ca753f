"""Forward plus backward of RNN in float32, beside nn.RNN, a loop of addmm and JAX's lax.scan."""

import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from experiments import timing
from rnn_layer import RNN

SHAPES = [
    (1000, 1, 8, 32),
    (784, 16, 1, 64),
    (200, 32, 32, 128),
    (100, 64, 64, 256),
    (64, 32, 128, 512),
    (35, 20, 256, 1024),
]


def addmm_loop(stock: nn.Module, x: Tensor) -> Tensor:
    weight_ih, weight_hh, bias_ih, bias_hh = stock.parameters()
    h, states, transposed = x.new_zeros(x.shape[1], len(weight_hh)), [], weight_hh.T
    for drive in nn.functional.linear(x, weight_ih, bias_ih + bias_hh):
        h = torch.addmm(drive, h, transposed).tanh()
        states.append(h)
    return torch.stack(states)


def jax_scan(stock: nn.RNN, x: Tensor) -> Callable[[], Any]:
    import jax
    import jax.numpy as jnp

    def states(weights: Any, x: Any) -> Any:
        weight_ih, weight_hh, bias_ih, bias_hh = weights

        def step(h: Any, drive: Any) -> Any:
            h = jnp.tanh(drive + h @ weight_hh.T)
            return h, h

        return jax.lax.scan(
            step, jnp.zeros((x.shape[1], len(weight_hh))), x @ weight_ih.T + bias_ih + bias_hh
        )[1]

    @jax.jit
    def both(weights: Any, x: Any, upstream: Any) -> Any:
        output, pull_back = jax.vjp(lambda w: states(w, x), weights)
        return output, pull_back(upstream)

    *weights, inputs, upstream = (
        jnp.asarray(t.detach().numpy())
        for t in (*stock.parameters(), x, torch.randn_like(stock(x)[0]))
    )
    return lambda: jax.block_until_ready(both(weights, inputs, upstream))


def measure(steps: int, rows: int, inputs: int, units: int) -> dict[str, float]:
    stock, ours, x = nn.RNN(inputs, units), RNN(inputs, units), torch.randn(steps, rows, inputs)
    ours.load_state_dict(stock.state_dict())
    torch.testing.assert_close(ours(x), stock(x))
    runs = {
        "nn.RNN": timing.gradients(stock, lambda: stock(x)[0]),
        "addmm loop": timing.gradients(stock, lambda: addmm_loop(stock, x)),
    }
    if importlib.util.find_spec("jax"):
        runs["JAX"] = jax_scan(stock, x)
    return timing.race(runs | {"rnn-layer": timing.gradients(ours, lambda: ours(x)[0])}, 1.5, 15)


def main() -> None:
    arguments = timing.options(__doc__, "layer.png").parse_args()
    torch.manual_seed(0)
    rates = timing.product_rates()
    times = {shape: measure(*shape) for shape in SHAPES}
    table, ratios = [], []
    for (steps, rows, inputs, units), row in times.items():
        *peers, ours = row.values()
        limit = 2 * steps * rows * units * (3 * units + 2 * inputs) / max(rates.values()) / 1e6
        ratios.append(min(peers) / ours)
        table.append(
            [
                f"{steps}, {rows}, {inputs}, {units}",
                *peers,
                ours,
                ratios[-1],
                limit,
                f"{limit / ours:.0%}",
            ]
        )
    timing.print_table(["T, B, I, H", *row, "× best peer", "limit", "of limit"], table)
    print(
        f"Times in ms. Geometric mean over the best peer: {statistics.geometric_mean(ratios):.2f}×"
    )
    print(
        "Matrix-product rates:",
        ", ".join(f"{name} {rate:.0f} GFLOP/s" for name, rate in rates.items()),
    )
    labelled = {"T={}, B={}\nI={}, H={}".format(*shape): row for shape, row in times.items()}
    title = f"Forward plus backward, float32, {torch.get_num_threads()} CPU cores"
    timing.plot_speedups(labelled, "nn.RNN", title, arguments.plot)


if __name__ == "__main__":
    main()
