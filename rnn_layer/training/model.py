"""The one LightningModule."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from rnn_layer import ElmanNetwork
from rnn_layer.programs.primitives import sum_dtype
from rnn_layer.training import networks
from rnn_layer.training.checkpoints import FORMAT_VERSION, our_part
from rnn_layer.training.task import IGNORED, Batch, Task

WILD_LOSS = 1e4  # nats per token
MOST_WILD_STEPS = 50  # in a row; with clipping, a ReLU network often comes back from fewer
POOLED_TOKENS = 1024  # stands in for the count of tokens until all ranks and batches are in
MOST_CONFUSED_CLASSES = 20


class DivergedError(RuntimeError):
    """The loss, the gradient or the weights are out of bounds."""


class SequenceModel(LightningModule):
    """A recurrent network that predicts the next token, tags each step or labels each sequence.

    Its sizes come from the data. It is an `ElmanNetwork`, unless layers, directions, an embedding,
    dropout or tied weights ask for an embedding, an `RNN` and a `SoftmaxHead`.

    Args:
        hidden_size: Units in each layer and direction.
        num_layers: Recurrent layers.
        bidirectional: Read sequences from both ends. Not for next-token prediction.
        nonlinearity: The activation.
        leak: The share of each state that a step renews.
        learn_leak: Learn a leak for each unit, starting from `leak`.
        noise_std: Gaussian noise inside the activation, in training.
        embedding_size: The width of the embedding of ids; `hidden_size` if one is needed anyway.
        dropout: On the embedding, between layers and before the head.
        weight_dropout: On the recurrent weights, drawn anew for each batch.
        tie_weights: Share the embedding with the head, in next-token prediction.
        recurrent_init: How the recurrent weights start.
        spectral_radius: Scale them to this spectral radius at the start.
        segment: Keep one state in this many, and compute the rest again in backward.
        learning_rate: AdamW's highest rate.
        weight_decay: AdamW's decay, of matrices only.
        schedule: One cycle rises for a tenth of the run, and falls to zero along a cosine.
    """

    network: ElmanNetwork | networks.StackedNetwork
    hparams: Any

    def __init__(
        self,
        hidden_size: int = 256,
        num_layers: int = 1,
        bidirectional: bool = False,
        nonlinearity: Literal["tanh", "relu", "sigmoid", "softplus", "identity"] = "tanh",
        leak: float = 1.0,
        learn_leak: bool = False,
        noise_std: float = 0.0,
        embedding_size: int | None = None,
        dropout: float = 0.0,
        weight_dropout: float = 0.0,
        tie_weights: bool = False,
        recurrent_init: Literal["uniform", "orthogonal", "identity"] = "uniform",
        spectral_radius: float | None = None,
        segment: int | None = None,
        learning_rate: float = 5e-3,
        weight_decay: float = 0.01,
        schedule: Literal["one cycle", "constant"] = "one cycle",
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        for name in "dropout", "weight_dropout":
            if not 0 <= self.hparams[name] < 1:
                raise ValueError(
                    f"{name} must be at least 0 and below 1, but got {self.hparams[name]}"
                )
        for name in "hidden_size", "embedding_size", "spectral_radius":
            if self.hparams[name] is not None and not self.hparams[name] > 0:
                raise ValueError(f"{name} must be greater than zero, but got {self.hparams[name]}")
        self.task: Task | None = None
        self.settings: dict[str, Any] = {}  # the command's, so that a checkpoint can repeat them
        self.confusion: Tensor | None = None  # (true, predicted) counts of the last evaluation
        self.wild_steps = 0  # the latest steps in a row whose loss was out of all proportion
        self._training_state: Tensor | None = None
        self._evaluation_state: Tensor | None = None
        self._resumed: list[dict[str, Any]] | None = None
        # Summed loss and tokens: of this optimiser step, and since they were last logged
        self._pool = self._recent = 0.0, 0.0

    def build(self, task: Task) -> None:
        """Make the network for a task. `setup` and loading a checkpoint both call this."""
        options = self.hparams
        if options.bidirectional and task.target == "next token":
            raise ValueError("a bidirectional model would see its targets in next-token prediction")
        embedding_size = options.embedding_size or options.hidden_size
        if options.tie_weights and (
            task.target != "next token" or embedding_size != options.hidden_size
        ):
            raise ValueError(
                "tie_weights needs next-token prediction, and embedding_size equal to hidden_size"
            )
        if options.embedding_size and task.inputs == "floats":
            raise ValueError("embedding_size needs ids, but the data has features")
        leak = (
            nn.Parameter(torch.full((options.hidden_size,), options.leak))
            if options.learn_leak
            else options.leak
        )
        shared = {
            "nonlinearity": options.nonlinearity,
            "leak": leak,
            "noise_std": options.noise_std,
        }
        layers = {"num_layers": options.num_layers, "bidirectional": options.bidirectional}
        extras = options.bidirectional, options.embedding_size, options.dropout, options.tie_weights
        if options.num_layers != 1 or any(extras) or task.inputs == "sums of ids":
            if options.segment is not None:
                raise ValueError(
                    "segment needs a plain ElmanNetwork: one layer, with no embedding or dropout"
                )
            self.network = networks.StackedNetwork(
                task,
                options.hidden_size,
                embedding_size,
                options.dropout,
                options.tie_weights,
                **shared,
                **layers,
            )
        else:
            sizes = task.input_size, options.hidden_size, len(task.labels)
            self.network = ElmanNetwork(*sizes, reduction="sum", segment=options.segment, **shared)
        for weight in networks.recurrent_weights(self.network).values():
            networks.initialise(weight, options.recurrent_init, options.spectral_radius)
        self.network.to(self.device, self.dtype)  # type: ignore[arg-type]
        self.task = task

    def setup(self, stage: str) -> None:
        if self.task is None:
            self.build(self.trainer.datamodule.task)  # type: ignore[attr-defined]

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The logits, (T, B, V) or (B, V), and for per-step tasks the state to go on from."""
        if self.task is not None and self.task.target == "sequence":
            return self.network.classify(x, lengths=lengths), None
        return self.network(x, hx=state, lengths=lengths)

    # Training

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters() if p.dim() > 1]},
            {"params": [p for p in self.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        # With a loss scale, the fused step would hide the true gradients from clipping.
        fused = self.device.type in ("cpu", "cuda") and not self._scales_loss
        return torch.optim.AdamW(
            groups, self.hparams.learning_rate, weight_decay=self.hparams.weight_decay, fused=fused
        )

    @property
    def _scales_loss(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    @property
    def _pools_batches(self) -> int:
        return self.trainer.world_size * self.trainer.accumulate_grad_batches

    def on_train_start(self) -> None:
        self._total_steps = self.trainer.estimated_stepping_batches
        if self.hparams.schedule == "one cycle" and not 0 < self._total_steps < math.inf:
            raise ValueError(
                "one cycle needs max_steps or max_epochs; or choose the constant schedule"
            )
        if self._resumed is not None:
            self._restore_rank(self._resumed)
        elif self.global_rank:  # or every rank would draw the same dropout and noise
            torch.manual_seed(torch.initial_seed() + self.global_rank)
        self._resumed = None

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        carried = self._training_state
        # A run can be resumed with another batch size, and then its streams start cold.
        fits = batch.continues and carried is not None and carried.shape[-2] == batch.x.shape[1]
        keywords = {
            "hx": carried if fits else None,
            "lengths": batch.lengths,
        }
        if self.hparams.weight_dropout:
            weights = networks.recurrent_weights(self.network)
            dropped = {
                name: F.dropout(weight, self.hparams.weight_dropout)
                for name, weight in weights.items()
            }
            loss, state = torch.func.functional_call(
                self.network, dropped, (batch.x, batch.targets), keywords
            )
        else:
            loss, state = self.network(batch.x, batch.targets, **keywords)
        self._training_state = state.detach()
        tokens = int((batch.targets != IGNORED).sum())
        self._pool = self._pool[0] + loss.item(), self._pool[1] + tokens
        accumulated = (batch_index + 1) % self.trainer.accumulate_grad_batches == 0
        self._ends_step = accumulated or self.trainer.is_last_batch
        return loss / (POOLED_TOKENS if self._pools_batches > 1 else max(1, tokens))

    def on_after_backward(self) -> None:
        if not self._ends_step:
            return
        (loss, tokens), self._pool = self._pool, (0.0, 0.0)
        if self._pools_batches > 1:
            # Lightning has averaged over ranks and batches. Make that an average over tokens.
            loss, tokens = self._sum_over_ranks(
                torch.tensor([loss, tokens], dtype=torch.float64)
            ).tolist()
            torch._foreach_mul_(
                self._gradients(), POOLED_TOKENS * self._pools_batches / max(1, tokens)
            )
        self.wild_steps = self.wild_steps + 1 if loss > WILD_LOSS * tokens else 0
        ends_wild = self.wild_steps and self.global_step + 1 == self._total_steps
        if not math.isfinite(loss) or self.wild_steps > MOST_WILD_STEPS or ends_wild:
            raise self.diverged(f"the loss is {loss / max(1, tokens):.3g}")
        self._recent = self._recent[0] + loss, self._recent[1] + tokens
        step, every = self.global_step + 1, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if (every and step % every == 0) or step == self._total_steps:
            (loss, tokens), self._recent = self._recent, (0.0, 0.0)
            self.log("train/loss", loss / max(1, tokens), prog_bar=True, logger=False)
            for logger in self.loggers:
                logger.log_metrics(
                    {"train/loss": loss / max(1, tokens), "train/learning_rate": self._rate()}, step
                )

    def _rate(self) -> float:
        """A function of the step alone, so that resuming needs no scheduler's state."""
        if self.hparams.schedule == "constant":
            return self.hparams.learning_rate
        done = min(1, (self.global_step + 0.5) / self._total_steps)
        shape = done / 0.1 if done < 0.1 else (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2
        return self.hparams.learning_rate * shape

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self._rate()

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        norm = nn.utils.get_total_norm(self._gradients(), foreach=True)
        size = norm.item()
        if not math.isfinite(size) and not self._scales_loss:  # a scaler skips such steps itself
            raise self.diverged(f"the gradient's norm is {size}")
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        elif gradient_clip_val and size > gradient_clip_val:
            nn.utils.clip_grads_with_norm_(self.parameters(), gradient_clip_val, norm, foreach=True)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self.global_step == self._total_steps:
            self.trainer.should_stop = True  # which makes Lightning validate the final weights

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters() if parameter.grad is not None]

    def diverged(self, cause: str) -> DivergedError:
        return DivergedError(
            f"training diverged at step {self.global_step}: {cause}; try a lower learning rate"
        )

    # Evaluation

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        return (
            self.trainer.strategy.reduce(values.to(self.device), reduce_op="sum")
            if self.trainer.world_size > 1
            else values
        )

    def _logits(self, batch: Batch) -> Tensor:
        logits, self._evaluation_state = self(
            batch.x, batch.lengths, self._evaluation_state if batch.continues else None
        )
        return logits

    def on_validation_epoch_start(self) -> None:
        assert self.task is not None
        classes = len(self.task.labels)
        self._sums = torch.zeros(3, dtype=torch.float64)  # loss, correct, tokens
        self.confusion = (
            torch.zeros(classes, classes, dtype=torch.long)
            if classes <= MOST_CONFUSED_CLASSES
            else None
        )

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        logits, targets = self._logits(batch).flatten(0, -2), batch.targets.flatten()
        loss = F.cross_entropy(logits.to(sum_dtype(logits.dtype)), targets, reduction="sum")
        counted = targets != IGNORED
        true, predicted = targets[counted].cpu(), logits.argmax(1)[counted].cpu()
        self._sums += self._sums.new_tensor([loss.item(), (true == predicted).sum(), len(true)])
        if self.confusion is not None:
            self.confusion.index_put_((true, predicted), torch.ones_like(true), accumulate=True)

    def _report(self, split: str) -> None:
        loss, correct, tokens = self._sum_over_ranks(self._sums)
        if self.confusion is not None:
            self.confusion = self._sum_over_ranks(self.confusion).cpu()
        metrics = {
            "loss": loss / tokens,
            "perplexity": (loss / tokens).exp(),
            "accuracy": correct / tokens,
        }
        for name, value in metrics.items():
            # Every rank has the same value by now, so their maximum is that value.
            self.log(
                f"{split}/{name}",
                value.item(),
                prog_bar=name == "loss",
                sync_dist=True,
                reduce_fx="max",
            )

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    on_test_epoch_start, test_step = on_validation_epoch_start, validation_step

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def predict_step(self, batch: Batch, batch_index: int) -> list[list[Any]]:
        """A list of labels for each sequence; in running text, for each token."""
        assert self.task is not None
        best, labels = self._logits(batch).argmax(-1), self.task.labels
        if self.task.target == "sequence" or self.task.source == "Text":
            return [[labels[i]] for i in best.flatten().tolist()]
        lengths = [len(best)] * best.shape[1] if batch.lengths is None else batch.lengths.tolist()
        return [
            [labels[i] for i in row[:n]] for row, n in zip(best.T.tolist(), lengths, strict=True)
        ]

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        assert self.task is not None
        own = {
            "state": None if self._training_state is None else self._training_state.cpu(),
            "cpu_rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(self.device)
            if self.device.type == "cuda"
            else None,
        }
        ranks = [own] * self.trainer.world_size
        if len(ranks) > 1:
            torch.distributed.all_gather_object(ranks, own)
        checkpoint["rnn_layer"] = {
            "format": FORMAT_VERSION,
            "task": self.task._asdict(),
            "settings": self.settings,
            "ranks": ranks,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ours = our_part(checkpoint)
        if Task(**ours["task"]) != self.task:
            self.build(Task(**ours["task"]))
        resuming = self._trainer is not None and self.trainer.state.fn == "fit"
        self._resumed = ours["ranks"] if resuming else None

    def _restore_rank(self, ranks: list[dict[str, Any]]) -> None:
        if len(ranks) != self.trainer.world_size:
            raise ValueError(
                f"the checkpoint is of a run on {len(ranks)} processes, not "
                f"{self.trainer.world_size}"
            )
        own = ranks[self.global_rank]
        self._training_state = None if own["state"] is None else own["state"].to(self.device)
        torch.set_rng_state(own["cpu_rng"])
        if own["cuda_rng"] is not None and self.device.type == "cuda":
            torch.cuda.set_rng_state(own["cuda_rng"], self.device)
