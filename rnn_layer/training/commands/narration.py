"""What a command tells its user: what it read, how it goes, and how good the result is."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

from pytorch_lightning import Callback

from rnn_layer.training.checkpoints import Checkpoints
from rnn_layer.training.commands.usage import command_line
from rnn_layer.training.data.loader import Loader
from rnn_layer.training.data.source import Split
from rnn_layer.training.divergence import is_validating_a_fit
from rnn_layer.training.task import Batch, Task
from rnn_layer.training.wording import listed

Figures = dict[str, float]


def _cell(name: str, value: float) -> str:
    if name in ("accuracy", "macro_f1"):
        return f"{value:.2%}"
    return format(value, ".4f" if value == 0 or 1e-4 <= value < 1e6 else ".3e")


def _line(split: Split, figures: Figures) -> str:
    return ", ".join(f"{split}/{name} {_cell(name, value)}" for name, value in figures.items())


def _table(rows: dict[str, Figures], names: list[str]) -> list[str]:
    cells = {"": [f"val/{name}" for name in names]}
    for title, row in rows.items():
        cells[title] = [_cell(name, row[name]) if name in row else "" for name in names]
    width = max(map(len, cells))
    widths = [max(16, len(name) + 2) for name in cells[""]]
    return [
        title.ljust(width) + "".join(map(str.rjust, row, widths)) for title, row in cells.items()
    ]


def _batches(loader: Loader, count: int) -> Iterator[Batch]:
    return map(loader.batches.at, range(count))


def _inputs(task: Task) -> str:
    if task.columns is None:
        return str(task.inputs)
    if task.columns.text:
        return f"{task.inputs}, in {task.columns.text!r}"
    names = task.columns.features + (task.columns.targets if task.objective.horizon else [])
    return f"{task.inputs}: {listed(names, 30)}"


def _baseline(trainer: Any) -> tuple[str, Figures]:
    """On the batches that the model had."""
    read = min(trainer.num_training_batches, trainer.global_step * trainer.accumulate_grad_batches)
    return trainer.lightning_module.objective.baseline(
        _batches(trainer.train_dataloader, read),
        _batches(trainer.val_dataloaders, trainer.num_val_batches[0]),
    )


def _is_worse(last: Figures, best: Figures) -> bool:
    """Growing confidence can raise the loss while the answers still get better."""
    is_more_accurate = last.get("accuracy", -1) > best.get("accuracy", 0)
    return last["loss"] > 1.1 * best["loss"] + 0.01 and not is_more_accurate


def _next_command(module: Any, source: Any, path: str) -> str:
    if getattr(source, "test_path", True):  # a generated task always has test data
        return command_line("test", "--ckpt_path", path)
    if module.text_vocabulary is not None:
        return command_line("sample", "--ckpt_path", path)
    return command_line("predict", "--ckpt_path", path, "--data.path", "FILE")


class Narrator(Callback):
    def __init__(self, saver: Checkpoints | None, chosen: dict[str, Any]) -> None:
        self.saver, self.chosen = saver, chosen
        self._first_step: int | None = None
        self._latest: Figures = {}  # the step and the figures of a validation, as `saver.best` is

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        source, task = trainer.datamodule, module.task
        lines = {"Source": task.source}
        for split, title in ("train", "Training"), ("val", "Validation"):
            if split == "train" or trainer.enable_validation:
                lines[title] = f"{source.loader(split).batches.size}, from {source.describe(split)}"
        weights = sum(parameter.numel() for parameter in module.parameters())
        lines |= {"Inputs": _inputs(task), "Targets": task.objective}
        lines["Model"] = f"{weights:,} weights, on {trainer.strategy.root_device}"
        if chosen := [f"{name}={str(v).lower()}" for name, v in self.chosen.items() if v]:
            lines["Chosen"] = f"\n{'':12}".join(textwrap.wrap(" ".join(chosen), 80))
        trainer.print("\n".join(f"{title + ':':<12}{text}" for title, text in lines.items()))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._first_step = trainer.global_step
        if trainer.global_step:
            trainer.print(f"Resuming after step {trainer.global_step:,}")

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "validate":
            self._say_what_was_scored(trainer, module, "val")
        if not is_validating_a_fit(trainer):
            return
        figures = module.evaluation.figures
        self._latest = {"step": trainer.global_step, **figures}
        if trainer.progress_bar_callback is None:
            cells = [_line("val", figures)]
            if (loss := trainer.callback_metrics.get("train/loss")) is not None:
                cells.insert(0, f"train/loss {_cell('loss', float(loss))}")
            place = f"Step {trainer.global_step:,} of {module.total_steps:,}"
            trainer.print(f"{place}: {', '.join(cells)}")

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._say_what_was_scored(trainer, module, "test")

    def _say_what_was_scored(self, trainer: Any, module: Any, split: Split) -> None:
        name = trainer.datamodule.describe(split)
        if not math.isfinite(module.evaluation.figures["loss"]):
            raise FloatingPointError(f"the network's state overflowed on {name}")
        trainer.print(f"Scored {module.evaluation.targets:,} targets in {name}")
        loader = trainer.val_dataloaders if split == "val" else trainer.test_dataloaders
        (count,) = trainer.num_val_batches if split == "val" else trainer.num_test_batches
        if baseline := module.objective.baseline(None, _batches(loader, count)):
            trainer.print(f"Baseline, {baseline[0]}: {_line(split, baseline[1])}")

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if self._first_step in (None, trainer.global_step):
            raise ValueError("there is nothing to do: the trainer's limits allow no step")
        if not trainer.is_global_zero:
            return
        stoppers = (
            trainer.early_stopping_callbacks if trainer.global_step < module.total_steps else ()
        )
        reasons = filter(None, (stopper.stopping_reason_message for stopper in stoppers))
        lines, saver = [f"Stopped early: {reason}" for reason in reasons], self.saver
        if self._latest:
            rows = {f"at step {self._latest['step']:,}": self._latest}
            if saver is not None and saver.best != self._latest:
                step = saver.best.get("step")  # format 1 does not say
                rows = {f"best, at step {step:,}" if step else "best": saver.best} | rows
            name, baseline = _baseline(trainer)
            lines += _table(rows | {f"baseline: {name}": baseline}, list(baseline))
            if saver is not None and _is_worse(self._latest, saver.best):
                lines.append(
                    "The validation loss rose, as in overfitting: use the best checkpoint."
                )
        paths = {"Best": saver.best_model_path, "Last": saver.last_model_path} if saver else {}
        lines += [f"{title} checkpoint: {path}" for title, path in paths.items() if path]
        if path := paths.get("Best") or paths.get("Last"):
            lines.append(f"Next: {_next_command(module, trainer.datamodule, path)}")
        print("\n".join(lines))
