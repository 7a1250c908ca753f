"""`fit` and `sample` with their defaults, against the same network under AdamW in stock PyTorch."""

import functools
import statistics
import sys
import tempfile
import time
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments import timing
from rnn_layer.training import BPTTMonitor, SequenceModel, Text, choices, cli, generate

STEPS, TOKENS_PER_STEP = 2000, 32 * 64


class StockModel(pl.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.rnn, self.head, self.state = (
            nn.RNN(classes, 256, nonlinearity="relu"),
            nn.Linear(256, classes),
            None,
        )

    def forward(self, ids: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        output, state = self.rnn(F.one_hot(ids, self.rnn.input_size).float(), state)
        return self.head(output), state

    def loss(self, batch: Any) -> Tensor:
        fits = (
            batch.continues and self.state is not None and self.state.shape[1] == batch.x.shape[1]
        )
        logits, state = self(batch.x, self.state if fits else None)
        self.state = state.detach()
        return F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())

    def training_step(self, batch: Any) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Any) -> None:
        self.log("val/loss", self.loss(batch), batch_size=batch.targets.numel())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 2e-3)

    @torch.inference_mode()
    def sample(self, length: int) -> list[int]:
        ids, state, written = torch.zeros(1, 1, dtype=torch.long), None, []
        for _ in range(length):
            logits, state = self(ids, state)
            ids = torch.multinomial((logits[0] / 0.8).softmax(-1), 1)
            written.append(int(ids))
        return written


class Stopwatch(pl.Callback):
    """Seconds from the start to the end of training, with validation, logging and checkpoints."""

    seconds = 0.0

    def on_train_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def teardown(self, *_: Any, **__: Any) -> None:
        Stopwatch.seconds = time.perf_counter() - self.start


def fit_ours(path: str | None, steps: int, folder: str) -> float:
    given = {
        "data.path": path or "null",
        "trainer.max_steps": steps,
        "trainer.default_root_dir": folder,
        "trainer.enable_progress_bar": "false",
    }
    given["trainer.callbacks"] = f"{__name__}.Stopwatch"
    sys.argv = ["rnn-layer", "fit", *(f"--{name}={value}" for name, value in given.items())]
    cli.main()
    return Stopwatch.seconds


def fit_stock(path: str | None, steps: int, folder: str) -> float:
    data = Text(path)
    pl.Trainer(
        accelerator="cpu",
        max_steps=steps,
        gradient_clip_val=0.5,
        val_check_interval=choices.steps_between_validations(steps),
        check_val_every_n_epoch=None,
        default_root_dir=folder,
        enable_model_summary=False,
        enable_progress_bar=False,
        callbacks=[Stopwatch()],
    ).fit(StockModel(data.task.input_size), data)
    return Stopwatch.seconds


def monitor_share(path: str | None, steps: int, folder: str) -> float:
    """The share of training spent in the monitor's hooks. Whole runs differ more by noise."""
    spent = []

    def timed(hook: Any) -> Any:
        @functools.wraps(hook)
        def run(*arguments: Any) -> None:
            start = time.perf_counter()
            hook(*arguments)
            spent.append(time.perf_counter() - start)

        return run

    for name, hook in list(vars(BPTTMonitor).items()):
        if name.startswith("on_"):
            setattr(BPTTMonitor, name, timed(hook))
    seconds = fit_ours(path, steps, folder)
    return sum(spent) / (seconds - sum(spent))


def main() -> None:
    parser = timing.options(__doc__)
    parser.add_argument("path", nargs="?", help="a text file; without one, the Python reference")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--demo_steps", type=int, default=1300)
    arguments = parser.parse_args()
    path, steps = arguments.path, STEPS
    with tempfile.TemporaryDirectory() as folder:
        rounds = [
            [fit(path, steps, folder) for fit in (fit_ours, fit_stock)]
            for _ in range(arguments.rounds)
        ]
        share = monitor_share(None, arguments.demo_steps, folder)
    fitting = [
        steps * TOKENS_PER_STEP / statistics.median(seconds)
        for seconds in zip(*rounds, strict=True)
    ]
    ours, task = SequenceModel(), Text(path).task
    ours.build(task)
    stock = StockModel(task.input_size)
    times = timing.race(
        {"ours": lambda: generate(ours, "", 2000, 0.8), "stock": lambda: stock.sample(2000)}, 2
    )
    sampling = [2000 * 1e3 / ms for ms in times.values()]
    table = [
        ["fit, tokens", *fitting, fitting[0] / fitting[1]],
        ["sample, characters", *sampling, sampling[0] / sampling[1]],
    ]
    timing.print_table(["a second", "rnn-layer", "stock", "ratio"], table)
    print(f"BPTTMonitor adds {share:.1%} to the demo's training time")


if __name__ == "__main__":
    main()
