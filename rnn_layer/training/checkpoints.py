"""Saving checkpoints so that a kill never costs the last one, and reading them safely."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint

from rnn_layer import checks

FORMAT_VERSION = 1


def our_part(checkpoint: Any, name: object = "the file") -> dict[str, Any]:
    """What `SequenceModel` adds to Lightning's checkpoint."""
    if not isinstance(checkpoint, dict) or "rnn_layer" not in checkpoint:
        raise ValueError(f"{name} is not a checkpoint of rnn-layer")
    ours = checkpoint["rnn_layer"]
    if ours["format"] > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format {ours['format']}, but this release reads up to "
            f"{FORMAT_VERSION}: upgrade rnn-layer"
        )
    return ours


def read(path: str | Path) -> dict[str, Any]:
    """Load a checkpoint without running any code from it."""
    with Path(path).expanduser().open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch.load has no error type of its own
            raise ValueError(
                f"{path} is damaged, or is not a checkpoint ({type(error).__name__})"
            ) from None
    our_part(checkpoint, path)
    return checkpoint


class Checkpoints(Checkpoint):
    """Keep last.ckpt, and best.ckpt by val/loss, in the `checkpoints` folder of the run's logs.

    Args:
        every_n_steps: Save last.ckpt this often, as well as after each validation and at the end.
    """

    def __init__(self, every_n_steps: int = 500) -> None:
        checks.require_positive_int("every_n_steps", every_n_steps)
        self.every_n_steps = every_n_steps
        self.last_model_path = self.best_model_path = ""
        self._best_loss, self._step, self._just_stepped = float("inf"), 0, False
        self._saved_step: int | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step = trainer.global_step
        self._folder = Path(trainer.log_dir or trainer.default_root_dir) / "checkpoints"
        # Only a logger numbers its runs. Without one, do not write over another run's files.
        resumed_here = (
            trainer.ckpt_path and Path(trainer.ckpt_path).resolve().parent == self._folder.resolve()
        )
        plain, number = self._folder, 0
        while (
            not (resumed_here or self.last_model_path.startswith(f"{self._folder}{os.sep}"))
            and self._folder.exists()
        ):
            number += 1
            self._folder = plain.with_name(f"checkpoints_{number}")
        self._folder = trainer.strategy.broadcast(self._folder)

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Gradients that are still accumulating would be lost to a checkpoint.
        self._just_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if self._just_stepped and self._step % self.every_n_steps == 0:
            self._save_last(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        loss = float(trainer.callback_metrics["val/loss"])
        if not math.isfinite(loss):
            raise module.diverged(f"the validation loss is {loss}")
        if loss < self._best_loss:
            self._best_loss, self.best_model_path = loss, str(self._folder / "best.ckpt")
            self._save(trainer, module, "best.ckpt")
        if self._just_stepped:
            self._save_last(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self._just_stepped and self._saved_step != trainer.global_step:
            self._save_last(trainer, module)

    def _save_last(self, trainer: Trainer, module: Any) -> None:
        if module.wild_steps:
            return
        self.last_model_path = self._save(trainer, module, "last.ckpt")
        self._saved_step = trainer.global_step

    def _save(self, trainer: Trainer, module: Any, name: str) -> str:
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            raise module.diverged("the weights are not finite")
        # Lightning writes by way of the temporary folder, and a move between disks is not atomic.
        path, partial = self._folder / name, self._folder / f"{name}.partial"
        trainer.save_checkpoint(partial, weights_only=False)
        if trainer.is_global_zero:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        return str(path)

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self._best_loss, "best_model_path": self.best_model_path}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if Path(state_dict["best_model_path"]).is_file():
            self._best_loss, self.best_model_path = (
                state_dict["best_loss"],
                state_dict["best_model_path"],
            )
