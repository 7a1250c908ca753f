"""The optimiser, its rate, and the gradient that it is given."""

import math
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

POOLED_TOKENS = 1024  # stands in for the count of tokens until all ranks and batches are in


def scales_loss(trainer: Trainer) -> bool:
    return trainer.scaler is not None


def gradients(model: LightningModule) -> list[Tensor]:
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def adamw(model: LightningModule, rate: float, weight_decay: float) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    # With a loss scale, the fused step would hide the true gradients from clipping.
    fused = model.device.type in ("cpu", "cuda") and not scales_loss(model.trainer)
    return torch.optim.AdamW(groups, rate, weight_decay=weight_decay, fused=fused)


class OneCycle(torch.optim.lr_scheduler.LRScheduler):
    """Rises for a tenth of the run, and falls to zero along a cosine.

    It is aimed each time training starts, since a rate finder may have changed the peak, and
    resuming the length. Until then it leaves the rate alone.
    """

    total_steps: float | None = None

    def aim(self, peak: float, total_steps: float, step: int) -> None:
        if not 0 < total_steps < math.inf:
            raise ValueError(
                "one cycle needs max_steps or max_epochs; or choose the constant schedule"
            )
        self.base_lrs = [peak] * len(self.optimizer.param_groups)
        self.total_steps, self.last_epoch = total_steps, step
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def get_lr(self) -> list[Any]:
        if self.total_steps is None:
            return self.base_lrs
        done = min(1, (self.last_epoch + 0.5) / self.total_steps)
        shape = done / 0.1 if done < 0.1 else (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2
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
