"""Random shapes through every interface, each against stock PyTorch, with the worst cases first."""

import copy
import importlib.util
import logging
import math
import random
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from experiments import timing
from experiments.benchmark_scan import plain_loop
from rnn_layer import RNN, ElmanNetwork, SoftmaxHead, convert, scan

LAYER_OPTIONS: dict[str, dict[str, Any]] = {
    "training": {},
    "no_grad": {},
    "batch_first": {"batch_first": True},
    "deep": {"num_layers": 3},
    "bidirectional": {"bidirectional": True},
    "packed": {},
    "last step": {},
    "compiled": {},
}
WITH_CLASSES = ["SoftmaxHead", "ElmanNetwork"]
INTERFACES = [*LAYER_OPTIONS, *WITH_CLASSES, "callable", "scan"]
PRECISIONS = ["float32", "float64", "bf16 autocast"]
MOST_PRODUCTS, MOST_ELEMENTS = 3e9, 3e7  # keep each case to about a second


class Case(NamedTuple):
    interface: str
    precision: str
    threads: int
    steps: int
    rows: int
    inputs: int
    units: int
    classes: int

    def sizes(self) -> str:
        if self.interface == "SoftmaxHead":
            return f"N={self.steps * self.rows} H={self.units} V={self.classes}"
        classes = f" V={self.classes}" if self.classes else ""
        return f"T={self.steps} B={self.rows} I={self.inputs} H={self.units}{classes}"


def draw(generator: random.Random, interface: str) -> Case:
    def between(low: int, high: int) -> int:
        return int(math.exp(generator.uniform(math.log(low), math.log(high + 1))))

    while True:
        steps, rows, inputs, units = (
            between(1, 10_000),
            between(1, 512),
            between(1, 512),
            between(4, 2048),
        )
        classes = between(2, 50_000) if interface in WITH_CLASSES else 0
        width = steps * rows * (inputs + units + classes)
        if width < MOST_ELEMENTS and width * units < MOST_PRODUCTS:
            precision, threads = generator.choice(PRECISIONS), generator.choice([1, 2])
            return Case(interface, precision, threads, steps, rows, inputs, units, classes)


def onnxruntime_run(stock: nn.RNN, x: torch.Tensor, threads: int) -> Callable[[], Any]:
    import onnxruntime

    model = torch.onnx.export(convert(copy.deepcopy(stock)).eval(), (x,), verbose=False).model_proto
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # or it slows the next run
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, feed)


def contenders(case: Case) -> dict[str, Callable[[], Any]]:
    interface, precision, threads, steps, rows, inputs, units, classes = case
    torch.set_default_dtype(torch.float64 if precision == "float64" else torch.float32)

    def training(
        module: nn.Module, forward: Callable[[], Any], *leaves: torch.Tensor
    ) -> Callable[[], Any]:
        return timing.gradients(module, cast(forward), *leaves)

    def cast(forward: Callable[[], Any]) -> Callable[[], Any]:
        return (
            torch.autocast("cpu", torch.bfloat16)(forward) if "autocast" in precision else forward
        )

    stock = nn.RNN(inputs, units, **LAYER_OPTIONS.get(interface, {}))
    x: Any = torch.randn((rows, steps, inputs) if stock.batch_first else (steps, rows, inputs))
    if classes:
        head, targets = SoftmaxHead(units, classes), torch.randint(classes, (steps, rows))

        def loss(h: torch.Tensor) -> torch.Tensor:
            return F.cross_entropy(
                F.linear(h, head.weight, head.bias).flatten(0, 1), targets.flatten()
            )

        if interface == "SoftmaxHead":
            h = torch.randn(steps, rows, units, requires_grad=True)
            return {
                "ours": training(head, lambda: head(h, targets), h),
                "stock": training(head, lambda: loss(h), h),
            }
        net = ElmanNetwork(inputs, units, classes)
        return {
            "ours": training(net, lambda: net(x, targets)[0]),
            "stock": training(nn.ModuleList([stock, head]), lambda: loss(stock(x)[0])),
        }

    if interface in ("callable", "scan"):  # which stock can only run as a Python loop
        layer, start = RNN(inputs, units, nonlinearity=F.gelu), torch.zeros(rows, units)

        def step(h: torch.Tensor, drive: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            h = F.gelu(drive + F.linear(h, layer.weight_hh_l0, layer.bias_hh_l0))
            return h, h

        def through(loop: Any) -> Callable[[], Any]:
            weights = layer.weight_ih_l0, layer.bias_ih_l0
            return training(layer, lambda: loop(step, start, F.linear(x, *weights))[1])

        ours = through(scan) if interface == "scan" else training(layer, lambda: layer(x)[0])
        return {"ours": ours, "stock": through(plain_loop)}

    layers: dict[str, Any] = {"ours": convert(copy.deepcopy(stock)), "stock": stock}
    if interface == "no_grad":
        runs = {
            name: torch.no_grad()(cast(lambda m=module: m(x))) for name, module in layers.items()
        }
        if precision == "float32" and importlib.util.find_spec("onnxruntime"):
            runs["onnxruntime"] = onnxruntime_run(stock, x, threads)
        return runs
    if interface == "packed":
        x = pack_padded_sequence(x, torch.randint(1, steps + 1, (rows,)), enforce_sorted=False)
    if interface == "compiled":  # nn.RNN cannot be compiled
        torch.compiler.reset()
        layers["ours"] = torch.compile(layers["ours"], fullgraph=True)
    pick = {"packed": lambda output: output.data, "last step": lambda output: output[-1]}.get(
        interface, lambda o: o
    )
    return {
        name: training(module, lambda m=module: pick(m(x)[0])) for name, module in layers.items()
    }


def main() -> None:
    parser = timing.options(__doc__, "sweep.png")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=20, help="for each interface")
    parser.add_argument("--only", nargs="+", choices=INTERFACES, default=INTERFACES)
    arguments = parser.parse_args()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    generator, results = random.Random(arguments.seed), []
    for case in [
        draw(generator, interface) for interface in arguments.only for _ in range(arguments.cases)
    ]:
        torch.set_num_threads(case.threads)
        times = timing.race(contenders(case), 0.15, 3)
        ours, peer = times.pop("ours"), min(times, key=times.__getitem__)
        results.append((times[peer] / ours, case, ours, times[peer], peer, ours / times["stock"]))
    results.sort()

    figure, summary = Figure((10, 4), layout="constrained"), []
    axes = figure.subplots()
    for interface in arguments.only:
        own = [result for result in results if result[1].interface == interface]
        ratios = [result[0] for result in own]
        summary.append(
            [
                interface,
                min(ratios),
                statistics.geometric_mean(ratios),
                max(ratios),
                sum(r[5] > 1.1 for r in own),
            ]
        )
        axes.scatter([result[3] for result in own], ratios, 14, label=interface)
    timing.print_table(
        ["interface", "worst ratio", "geometric mean", "best", "over 10% behind stock"], summary
    )
    timing.print_table(
        ["interface", "precision", "threads", "sizes", "ours, ms", "peer, ms", "peer", "ratio"],
        [
            [*case[:3], case.sizes(), *times, peer, ratio]
            for ratio, case, *times, peer, _ in results
            if ratio < 1
        ],
    )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="the fastest peer's time, ms",
        ylabel="times as fast as that peer",
    )
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    timing.save(figure, arguments.plot)


if __name__ == "__main__":
    main()
