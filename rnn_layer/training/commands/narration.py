"""What `fit` tells its user: what it read, how it goes, and how good the result is."""

from collections.abc import Iterator
from typing import Any

from pytorch_lightning import Callback
from torch import Tensor

from rnn_layer.training.checkpoints import Checkpoints
from rnn_layer.training.commands.usage import command_line
from rnn_layer.training.data.loader import Loader
from rnn_layer.training.divergence import is_validating_a_fit


def _cell(name: str, value: float) -> str:
    return (
        f"{value:.2%}" if name == "accuracy" else f"{value:.4f}" if value < 1e6 else f"{value:.3e}"
    )


def _targets(loader: Loader, count: int) -> Iterator[Tensor]:
    return (loader.batches.at(position).targets for position in range(count))


def _figures(trainer: Any, saver: Checkpoints | None) -> list[str]:
    """A table of the best and the last validation, and of a baseline on the same batches."""
    module, step = trainer.lightning_module, trainer.global_step
    if module.evaluation is None or not trainer.enable_validation:
        return []
    rows = {}
    if saver is not None and saver.best and saver.best.get("step") != step:
        since = f", at step {saver.best['step']:,}" if "step" in saver.best else ""
        rows[f"best{since}"] = saver.best
    rows[f"at step {step:,}"] = module.evaluation.figures
    read = min(trainer.num_training_batches, step * trainer.accumulate_grad_batches)
    name, figures = module.objective.baseline(
        _targets(trainer.train_dataloader, read),
        _targets(trainer.val_dataloaders, trainer.num_val_batches[0]),
    )
    rows[f"baseline: {name}"] = figures
    table = [["", *(f"val/{name}" for name in figures)]]
    for title, row in rows.items():
        table.append([title, *(_cell(name, row[name]) if name in row else "" for name in figures)])
    width = max(map(len, rows))
    return [
        f"{title:<{width}}" + "".join(f"{cell:>16}" for cell in cells) for title, *cells in table
    ]


def _next_command(module: Any, source: Any, path: str) -> str:
    if getattr(source, "test_path", True):  # a generated task always has test data
        return command_line("test", "--ckpt_path", path)
    if module.text_vocabulary is not None:
        return command_line("sample", "--ckpt_path", path)
    return command_line("predict", "--ckpt_path", path, "--data.path", "FILE")


class Narrator(Callback):
    def __init__(self, saver: Checkpoints | None, first_step: int) -> None:
        self.saver, self._first_step = saver, first_step

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        source, task = trainer.datamodule, module.task
        splits = {"train": "Training"} | (
            {"val": "Validation"} if trainer.enable_validation else {}
        )
        lines = {"Source": task.source}
        for split, title in splits.items():
            lines[title] = f"{source.loader(split).batches.size}, from {source.describe(split)}"
        weights = sum(parameter.numel() for parameter in module.parameters())
        lines |= {"Inputs": task.inputs, "Targets": task.objective}
        lines["Model"] = f"{weights:,} weights, on {trainer.strategy.root_device}"
        trainer.print("\n".join(f"{title + ':':<12}{text}" for title, text in lines.items()))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if trainer.global_step:
            trainer.print(f"Resuming after step {trainer.global_step:,}")

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if is_validating_a_fit(trainer) and trainer.progress_bar_callback is None:
            figures = {
                f"val/{name}": _cell(name, x) for name, x in module.evaluation.figures.items()
            }
            if (loss := trainer.callback_metrics.get("train/loss")) is not None:
                figures = {"train/loss": _cell("loss", float(loss))} | figures
            cells = ", ".join(f"{name} {cell}" for name, cell in figures.items())
            trainer.print(f"Step {trainer.global_step:,} of {module.total_steps:,}: {cells}")

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if trainer.global_step == self._first_step:
            raise ValueError("there is nothing to do: the trainer's limits allow no step")
        if not trainer.is_global_zero:
            return
        reasons = [each.stopping_reason_message for each in trainer.early_stopping_callbacks]
        lines, saver = [f"Stopped early: {reason}" for reason in reasons if reason], self.saver
        lines += _figures(trainer, saver)
        paths = {"Best": saver.best_model_path, "Last": saver.last_model_path} if saver else {}
        lines += [f"{title} checkpoint: {path}" for title, path in paths.items() if path]
        if path := paths.get("Best") or paths.get("Last"):
            lines.append(f"Next: {_next_command(module, trainer.datamodule, path)}")
        print("\n".join(lines))
