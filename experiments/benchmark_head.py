"""Loss plus gradients of SoftmaxHead in float32, beside stock PyTorch's three ways."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from experiments import memory, timing
from rnn_layer import SoftmaxHead

SHAPES = [(2240, 256, 10000), (4096, 128, 50257), (2048, 256, 65), (8192, 64, 17)]


def stock_loss(h: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(h, weight, bias), targets)


def chunked(rows: int) -> Callable[..., Tensor]:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows)
    return lambda h, weight, bias, targets: F.linear_cross_entropy(
        h, weight, targets, linear_bias=bias, options=options
    )


def prepare(
    rows: int, units: int, classes: int, peer: Callable[..., Tensor] | None = None
) -> Callable[[], Any]:
    head, h = SoftmaxHead(units, classes), torch.randn(rows, units, requires_grad=True)
    targets, leaves = torch.randint(classes, (rows,)), [h, head.weight, head.bias]
    return lambda: torch.autograd.grad(
        head(h, targets) if peer is None else peer(*leaves, targets), leaves
    )


def measure(shape: tuple[int, int, int]) -> dict[str, float]:
    runs = {
        "eager": prepare(*shape, stock_loss),
        "compiled": prepare(*shape, torch.compile(stock_loss, dynamic=False)),
    }
    if hasattr(F, "linear_cross_entropy"):
        tries = {
            str(rows): prepare(*shape, chunked(rows))
            for rows in (64, 128, 256, 512, 2048, 8192)
            if rows <= shape[0]
        }
        tuned = timing.race(tries, 0.2, 1)
        runs["chunked"] = tries[min(tuned, key=tuned.__getitem__)]
    return timing.race(runs | {"rnn-layer": prepare(*shape)})


def main() -> None:
    arguments = timing.options(__doc__, "head.png").parse_args()
    torch.manual_seed(0)
    rates, table = timing.product_rates(), []
    times = {shape: measure(shape) for shape in SHAPES}
    for (rows, units, classes), row in times.items():
        *peers, ours = row.values()
        limit = 6 * rows * units * classes / max(rates.values()) / 1e6
        gradients = 4 * (rows * units + classes * units + classes) / 1e6
        working = memory.peak(prepare, (2000, 64, 64), (rows, units, classes)) - gradients
        table.append(
            [
                f"{rows}, {units}, {classes}",
                *peers,
                ours,
                min(peers) / ours,
                limit,
                f"{limit / ours:.0%}",
                working,
            ]
        )
    timing.print_table(["N, H, V", *row, "× best peer", "limit", "of limit", "working MB"], table)
    print(
        "Times in ms. Matrix-product rates:",
        ", ".join(f"{name} {rate:.0f} GFLOP/s" for name, rate in rates.items()),
    )
    labelled = {"N={}, H={}, V={}".format(*shape): row for shape, row in times.items()}
    timing.plot_speedups(
        labelled, "eager", "The head's loss plus gradients, float32", arguments.plot
    )


if __name__ == "__main__":
    main()
