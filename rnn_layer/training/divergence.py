"""Stopping a run that has diverged, before it spoils a checkpoint."""

import math
from typing import Any

from pytorch_lightning import Callback, Trainer

from rnn_layer.training.optimisation import scales_loss

WILD_LOSS = 1e4  # nats per token
MOST_WILD_STEPS = 50  # in a row; with clipping, a ReLU network often comes back from fewer


class DivergedError(RuntimeError):
    """The loss, the gradient or the weights are out of bounds."""


def _diverged(trainer: Trainer, cause: str) -> DivergedError:
    return DivergedError(
        f"training diverged at step {trainer.global_step}: {cause}; try a lower learning rate"
    )


class Divergence(Callback):
    """`SequenceModel` brings this along. The rate finder, which means to diverge, sets it aside."""

    wild_steps = 0  # the latest steps in a row whose loss was out of all proportion

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        loss = module.step_loss
        self.wild_steps = self.wild_steps + 1 if loss > WILD_LOSS else 0
        ends_wild = self.wild_steps and trainer.global_step + 1 == module.total_steps
        if not math.isfinite(loss) or self.wild_steps > MOST_WILD_STEPS or ends_wild:
            raise _diverged(trainer, f"the loss is {loss:.3g}")
        norm = module.gradient_norm().item()
        if not math.isfinite(norm) and not scales_loss(trainer):  # a scaler skips such steps itself
            raise _diverged(trainer, f"the gradient's norm is {norm}")

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        loss = module.evaluation.figures["loss"]
        if is_validating_a_fit(trainer) and not math.isfinite(loss):
            raise _diverged(trainer, f"the validation loss is {loss}")

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: Any) -> None:
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            raise _diverged(trainer, "the weights are not finite")


def is_validating_a_fit(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def is_in_a_spike(trainer: Any) -> bool:
    return any(isinstance(each, Divergence) and each.wild_steps for each in trainer.callbacks)
