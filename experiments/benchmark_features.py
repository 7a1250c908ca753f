"""What the options cost, what higher derivatives gain, memory on long sequences, and start-up."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, func, nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

from experiments import memory, timing
from experiments.benchmark_layer import SHAPES
from rnn_layer import RNN, ElmanNetwork, scan

FIRST_CALL = """
import time, torch
start = time.perf_counter()
import rnn_layer
net, ids = rnn_layer.ElmanNetwork(65, 256, 65), torch.randint(65, (64, 32))
net(ids, ids)[0].backward()
print(time.perf_counter() - start)
"""


def option_costs(steps: int, rows: int, inputs: int, units: int) -> list[Any]:
    plain, leaky, x = (
        RNN(inputs, units),
        RNN(inputs, units, leak=0.3),
        torch.randn(steps, rows, inputs),
    )
    learned = RNN(inputs, units, leak=nn.Parameter(torch.full((units,), 0.3)))
    resets = torch.rand(steps, rows) < 0.02
    lengths = torch.linspace(0, steps, rows + 2)[1:-1].round().long()[torch.randperm(rows)]
    base, *others = timing.race(
        {
            "plain": timing.gradients(plain, lambda: plain(x)[0]),
            "leak": timing.gradients(leaky, lambda: leaky(x, resets=resets)[0]),
            "learned": timing.gradients(learned, lambda: learned(x, resets=resets)[0]),
            "lengths": timing.gradients(plain, lambda: plain(x, lengths=lengths)[0]),
        }
    ).values()
    return [f"{steps}, {rows}, {inputs}, {units}", base, *(f"{ms / base:.2f}×" for ms in others)]


def noise_costs(steps: int, rows: int, inputs: int, units: int) -> list[Any]:
    x, targets = torch.randn(steps, rows, inputs), torch.randint(17, (steps, rows))

    def runs(std: float) -> Iterator[Callable[[], Any]]:
        layer = RNN(inputs, units, noise_std=std)
        net = ElmanNetwork(inputs, units, 17, noise_std=std)
        read, mix = cell = nn.ModuleList([nn.Linear(inputs, units), nn.Linear(units, units)])

        def step(h: Tensor, x_t: Tensor) -> tuple[Tensor, Tensor]:
            s = read(x_t) + mix(h)
            h = torch.tanh(s + std * torch.randn_like(s) if std else s)
            return h, h

        yield timing.gradients(layer, lambda: layer(x)[0])
        yield timing.gradients(net, lambda: net(x, targets)[0])
        yield timing.gradients(cell, lambda: scan(step, torch.zeros(rows, units), x)[1])

    pairs = zip(runs(0.0), runs(0.1), strict=True)
    times = (timing.race({"plain": plain, "noisy": noisy}, 0.5, 10) for plain, noisy in pairs)
    return [f"{steps}, {rows}, {inputs}, {units}", *(t["noisy"] / t["plain"] for t in times)]


def streaming() -> Iterator[list[Any]]:
    ours, stock, cell = RNN(8, 32), nn.RNN(8, 32), nn.RNNCell(8, 32)
    x, h = torch.randn(1, 1, 8), torch.randn(1, 1, 32)
    x_t, h_t = x[0], h[0]
    runs = {
        "step": lambda: ours.step(x_t, h),
        "cell": lambda: cell(x_t, h_t),
        "RNN": lambda: ours(x, h),
        "nn.RNN": lambda: stock(x, h),
    }
    for recording in False, True:
        with torch.set_grad_enabled(recording):
            yield [
                "with autograd" if recording else "no_grad",
                *(1e3 * ms for ms in timing.race(runs).values()),
            ]


def higher_derivatives() -> Iterator[list[Any]]:
    ours, stock, x = (
        RNN(16, 64, batch_first=True),
        nn.RNN(16, 64, batch_first=True),
        torch.randn(16, 200, 16),
    )
    weights = {name: value.detach() for name, value in ours.named_parameters()}
    per_sample = func.vmap(
        func.grad(lambda w, row: func.functional_call(ours, w, row)[0].square().sum()), (None, 0)
    )

    def expanded_weights() -> None:
        for parameter in stock.parameters():
            parameter.grad_sample = None
        call_for_per_sample_grads(stock, batch_size=len(x))(x)[0].square().sum().backward()

    def penalty(module: nn.Module) -> Any:
        inputs = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(module(inputs)[0].square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(module.parameters()))

    for name, runs in {
        "per-sample gradients": {
            "ours": lambda: per_sample(weights, x),
            "a loop over rows": lambda: [
                torch.autograd.grad(stock(r)[0].square().sum(), list(stock.parameters())) for r in x
            ],
            "expanded weights": expanded_weights,
        },
        "gradient penalty": {
            "ours": lambda: penalty(ours),
            "double backward": lambda: penalty(stock),
        },
    }.items():
        times = timing.race(runs)
        mine, best = times.pop("ours"), min(times, key=times.__getitem__)
        yield [name, mine, times[best], best, times[best] / mine]


def long_sequence(kind: str, steps: int) -> Callable[[], Any]:
    ids = torch.randint(65, (steps, 32))
    if kind != "nn.RNN":
        net = ElmanNetwork(65, 256, 65, segment=200 if kind == "segment=200" else None)
        return lambda: net(ids, ids)[0].backward()
    stock, head, x = nn.RNN(65, 256), nn.Linear(256, 65), F.one_hot(ids, 65).float()

    def loss() -> Tensor:
        return F.cross_entropy(head(stock(x)[0]).flatten(0, 1), ids.flatten())

    return lambda: loss().backward()


def long_sequences() -> Iterator[list[Any]]:
    for kind in "nn.RNN", "unsegmented", "segment=200":
        times = timing.race(
            {str(steps): long_sequence(kind, steps) for steps in (2000, 20000)}, 0.5, 3
        )
        peaks = [memory.peak(long_sequence, (kind, 8), (kind, steps)) for steps in (2000, 20000)]
        yield [kind, *times.values(), *peaks]


def start_up() -> Iterator[list[Any]]:
    with tempfile.TemporaryDirectory() as cache:
        for name in "empty cache", "cached":
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            yield [
                name,
                float(subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment)),
            ]


TABLES = {
    "options": (
        [
            "T, B, I, H",
            "plain, ms",
            "leak, resets",
            "learned leak, resets",
            "half-empty batch",
        ],
        lambda: (option_costs(*shape) for shape in SHAPES),
    ),
    "noise": (
        ["with noise, over without", "RNN", "ElmanNetwork", "scan"],
        lambda: (noise_costs(*shape) for shape in SHAPES),
    ),
    "step": (["B=1, H=32, µs", "step", "nn.RNNCell", "RNN", "nn.RNN"], streaming),
    "derivatives": (
        ["T=200, B=16, H=64", "rnn-layer, ms", "nn.RNN, ms", "its best way", "ratio"],
        higher_derivatives,
    ),
    "long": (
        ["B=32, H=256, V=65", "T=2,000, ms", "T=20,000, ms", "T=2,000, MB", "T=20,000, MB"],
        long_sequences,
    ),
    "start": (["import and first step", "seconds"], start_up),
}


def main() -> None:
    parser = timing.options(__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    torch.manual_seed(0)
    for name in parser.parse_args().only:
        header, rows = TABLES[name]
        timing.print_table(header, rows())


if __name__ == "__main__":
    main()
