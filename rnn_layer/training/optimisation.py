"""The optimiser, its rate, and the gradient that it is given."""

import math
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from rnn_layer.training.muon import Muon
from rnn_layer.training.networks import hidden_matrices

POOLED_TOKENS = 1024  # stands in for the count of tokens until all ranks and batches are in


def scales_loss(trainer: Trainer) -> bool:
    return trainer.scaler is not None


def gradients(model: LightningModule) -> list[Tensor]:
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def optimizer(model: LightningModule, kind: str, rate: float, weight_decay: float) -> Optimizer:
    hidden = {id(weight) for weight in hidden_matrices(model)} if kind == "muon" else set()
    others = [weight for weight in model.parameters() if id(weight) not in hidden]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in others if weight.dim() > 1]},
        {"params": [weight for weight in others if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    # With a loss scale, the fused step would hide the true gradients from clipping.
    fused = model.device.type in ("cpu", "cuda") and not scales_loss(model.trainer)
    if kind == "adamw":
        return torch.optim.AdamW(groups, rate, weight_decay=weight_decay, fused=fused)
    groups.append({"params": hidden_matrices(model), "orthogonal": True})
    return Muon(groups, rate, weight_decay, fused)


class OneCycle(torch.optim.lr_scheduler.LRScheduler):
    """Rises for a tenth of the run, and falls to zero along a line or a cosine.

    It is aimed each time training starts, since a rate finder may have changed the peak, and
    resuming the length. Until then it leaves the rate alone.
    """

    total_steps: float | None = None

    def aim(self, peak: float, total_steps: float, step: int, is_linear: bool) -> None:
        if not 0 < total_steps < math.inf:
            raise ValueError(
                "a falling rate needs max_steps or max_epochs; or choose the constant schedule"
            )
        self.base_lrs = [peak] * len(self.optimizer.param_groups)
        self.total_steps, self.last_epoch, self.is_linear = total_steps, step, is_linear
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def get_lr(self) -> list[Any]:
        if self.total_steps is None:
            return self.base_lrs
        done = min(1, (self.last_epoch + 0.5) / self.total_steps)
        late = (done - 0.1) / 0.9
        fall = 1 - late if self.is_linear else (1 + math.cos(math.pi * late)) / 2
        shape = done / 0.1 if done < 0.1 else fall
        return [peak * shape for peak in self.base_lrs]


class TokenPool:
    """Makes a step's gradient the mean over the tokens of all its processes and batches.

    Lightning alone would average the batches' means, which is wrong when they are ragged.
    """

    def __init__(self) -> None:
        self.loss, self.tokens, self.is_full = 0.0, 0.0, False

    def add(self, trainer: Trainer, summed_loss: Tensor, tokens: int, batch_index: int) -> Tensor:
        """The loss to differentiate for one batch."""
        self.loss, self.tokens = self.loss + summed_loss.item(), self.tokens + tokens
        accumulated = (batch_index + 1) % trainer.accumulate_grad_batches == 0
        self.is_full = accumulated or trainer.is_last_batch
        return summed_loss / (POOLED_TOKENS if _batches(trainer) > 1 else max(1, tokens))

    def settle(self, model: LightningModule) -> tuple[float, float]:
        """Rescale the gradients of a full pool, empty it, and return its loss and its tokens."""
        loss, tokens, trainer = self.loss, self.tokens, model.trainer
        self.loss = self.tokens = 0.0
        if trainer.world_size > 1:
            own = torch.tensor([loss, tokens], dtype=torch.float64, device=model.device)
            loss, tokens = trainer.strategy.reduce(own, reduce_op="sum").tolist()
        if _batches(trainer) > 1:
            torch._foreach_mul_(
                gradients(model), POOLED_TOKENS * _batches(trainer) / max(1, tokens)
            )
        return loss, tokens


def _batches(trainer: Trainer) -> int:
    return trainer.world_size * trainer.accumulate_grad_batches
