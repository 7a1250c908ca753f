"""Stopping `fit` at a place from which it can be resumed."""

import signal
import sys
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint

from rnn_layer.training.checkpoints import Checkpoints
from rnn_layer.training.commands import signals
from rnn_layer.training.commands.usage import command_line
from rnn_layer.training.divergence import is_validating_a_fit


class Interruptions(Checkpoint):  # which Lightning calls after the callbacks whose state is saved
    """On a signal, finish the step or the validation, save, and say how to resume.

    A second Ctrl-C does not wait.
    """

    def __init__(self, saver: Checkpoints, resume_options: Sequence[str]) -> None:
        self.saver, self.resume_options, self.received = saver, resume_options, 0

    def _note(self, number: int, _: Any) -> None:
        if self.received == number == signal.SIGINT:
            signals.stop(number)
        self.received = number

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # In place of Lightning's handlers, which save nothing. Its teardown takes ours away.
        signals.handle(self._note)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._stop_if_asked(trainer)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if is_validating_a_fit(trainer):
            self._stop_if_asked(trainer)

    def _stop_if_asked(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        is_ending = trainer.should_stop or trainer.global_step == module.total_steps
        if is_ending or not self.saver.just_stepped:
            return
        number = self.received
        if trainer.world_size > 1:  # the signal may have reached only one of them
            own = torch.tensor(number, device=module.device)
            number = int(trainer.strategy.reduce(own, reduce_op="max"))
        if not number:
            return
        self.saver.save_last(trainer)
        if not trainer.is_global_zero:
            sys.exit(
                0
            )  # on any other status, Lightning kills the first process before it can speak
        sequel = f" at step {trainer.global_step:,}. "
        if path := self.saver.last_model_path or trainer.ckpt_path:
            sequel += "To resume:\n" + command_line(
                "fit", "--ckpt_path", path, *self.resume_options
            )
        else:
            sequel += "Nothing was saved"
        raise signals.Stopped(number, sequel)
