"""Keeping the last and the best checkpoint, so that a kill never costs either."""

import contextlib
import math
import os
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint, StochasticWeightAveraging

from rnn_layer import checks
from rnn_layer.training import checkpoint_format
from rnn_layer.training.data.source import Source
from rnn_layer.training.divergence import is_in_a_spike, is_validating_a_fit
from rnn_layer.training.files import absolute, replacing


class Checkpoints(Checkpoint):
    """Keep last.ckpt, and best.ckpt by val/loss, in the `checkpoints` folder of the run's logs.

    Args:
        every_n_steps: Save last.ckpt this often, as well as after each validation and at the end.
    """

    def __init__(self, every_n_steps: int = 500) -> None:
        checks.require_positive_int("every_n_steps", every_n_steps)
        self.every_n_steps = every_n_steps
        self.last_model_path = self.best_model_path = ""
        self.best: dict[str, float] = {}  # the step and the validation figures of best.ckpt
        self.just_stepped = False  # or gradients are accumulating, which a checkpoint would lose
        self._validation: str | None = None  # what `best` was measured on

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step, self.just_stepped = trainer.global_step, False
        self.saved_step: int | None = None
        if not trainer.global_step:
            self.last_model_path = self.best_model_path = ""
        self._folder = trainer.strategy.broadcast(self._own_folder(trainer))
        self.best_model_path = trainer.strategy.broadcast(self._inherited_best(trainer, module))
        self.best = self.best if self.best_model_path else {}

    def _own_folder(self, trainer: Trainer) -> str:
        """Only a logger numbers its runs. Without one, do not write over another run's files."""
        plain = os.path.join(trainer.log_dir or trainer.default_root_dir, "checkpoints")
        earlier = filter(None, (trainer.ckpt_path, self.last_model_path))
        own = {os.path.dirname(absolute(path)) for path in earlier}
        folder, number, filesystem = plain, 0, fsspec.url_to_fs(plain)[0]
        while filesystem.exists(folder) and absolute(folder) not in own:
            number += 1
            folder = f"{plain}_{number}"
        return folder

    def _inherited_best(self, trainer: Any, module: Any) -> str:
        """The earlier best.ckpt, if it is still that file and was scored on today's data."""
        source, earlier = trainer.datamodule, self._validation
        known = isinstance(source, Source) and trainer.enable_validation
        self._validation = (
            f"{source.fingerprint('val')} {trainer.limit_val_batches}" if known else ""
        )
        same = earlier in (self._validation, module.settings.get("data"))  # the latter: format 1
        if not (same and self.best_model_path):
            return ""
        beside = os.path.join(os.path.dirname(trainer.ckpt_path or ""), "best.ckpt")  # if it moved
        for path in beside, self.best_model_path:
            with contextlib.suppress(OSError, ValueError, KeyError):
                if checkpoint_format.read(path)["callbacks"][self.state_key]["best"] == self.best:
                    return path
        return ""

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.just_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if self._step % self.every_n_steps == 0:
            self.save_last(trainer)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not is_validating_a_fit(trainer):
            return
        if module.evaluation.figures["loss"] < self.best.get("loss", math.inf):
            self.best = {"step": trainer.global_step, **module.evaluation.figures}
            self.best_model_path = os.path.join(self._folder, "best.ckpt")
            self._save(trainer, self.best_model_path)
        self.save_last(trainer, again=True)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        # That callback puts its average in place only now.
        averaged = any(isinstance(each, StochasticWeightAveraging) for each in trainer.callbacks)
        self.save_last(trainer, again=averaged)

    def save_last(self, trainer: Trainer, again: bool = False) -> None:
        """Save last.ckpt if this is a place to resume from, and unless `again` only once a step."""
        is_new = again or self.saved_step != trainer.global_step
        if self.just_stepped and is_new and not is_in_a_spike(trainer):
            path = os.path.join(self._folder, "last.ckpt")
            self._save(trainer, path)
            self.last_model_path, self.saved_step = path, trainer.global_step

    def _save(self, trainer: Trainer, path: str) -> None:
        # Lightning writes by way of the temporary folder, and a move between disks is not atomic.
        filesystem, inner = fsspec.url_to_fs(path)
        writes_here = trainer.is_global_zero and isinstance(filesystem, LocalFileSystem)
        safely = replacing(
            inner, follow_link=False
        )  # `ModelCheckpoint` may link last.ckpt to its own
        with safely if writes_here else contextlib.nullcontext(path) as target:
            trainer.save_checkpoint(target, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        path = self.best_model_path and absolute(self.best_model_path)
        return {"best": self.best, "best_model_path": path, "validation": self._validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.best_model_path = state_dict["best"], state_dict["best_model_path"]
        self._validation = state_dict["validation"]
