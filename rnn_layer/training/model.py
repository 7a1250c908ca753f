"""The one LightningModule."""

import os
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn

from rnn_layer.training import (
    adversary,
    checkpoint_format,
    choices,
    networks,
    optimisation,
    raw_inputs,
)
from rnn_layer.training.data.source import Source
from rnn_layer.training.divergence import Divergence
from rnn_layer.training.limits import memory, too_large
from rnn_layer.training.objectives import RunningText
from rnn_layer.training.optimisation import OneCycle, TokenPool, gradients
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.scores import Evaluation
from rnn_layer.training.task import Amount, Batch, Origin, Task, from_plain, to_plain
from rnn_layer.training.vocabulary import TextVocabulary


class SequenceModel(LightningModule):
    """A recurrent network that predicts tokens, labels or numbers, for steps or for sequences.

    Its sizes come from the data. It is an `ElmanNetwork`, unless layers, directions, an embedding,
    pooling, dropout or tied weights ask for an embedding, an `RNN` and a `SoftmaxHead`. Options
    marked * follow from the task and the amount of data, unless they are given.

    Args:
        hidden_size: * Units in each layer and direction.
        num_layers: Recurrent layers.
        bidirectional: * Read sequences from both ends. Not for next-token prediction.
        nonlinearity: * The activation.
        leak: The share of each state that a step renews.
        learn_leak: Learn a leak for each unit, starting from `leak`.
        noise_std: Gaussian noise inside the activation, in training.
        embedding_size: The width of the embedding of ids; `hidden_size` if one is needed anyway.
        dropout: * On the embedding, between layers and before the head.
        weight_dropout: * On the recurrent weights, drawn anew for each batch.
        tie_weights: * Share the embedding with the head, in next-token prediction.
        recurrent_init: * How the recurrent weights start.
        spectral_radius: Scale them to this spectral radius at the start.
        segment: Keep one state in this many, and compute the rest again in backward.
        learning_rate: * AdamW's highest rate. Muon's is twice that.
        weight_decay: * Of matrices only. A step shrinks them by this times their rate.
        schedule: Unless it is constant, the rate rises for a tenth of the run and then falls to
            zero: along a line, or in one cycle along a cosine.
        optimizer: * Muon for the hidden matrices and AdamW for the rest, or AdamW for all.
        pooling: * A target for a whole sequence reads its last state, or each unit's maximum.
        adversarial: In training, move each sequence's features or embeddings by this share of
            their length, the way that raises the loss most. It takes a second pass.
    """

    network: networks.Body | networks.Readout
    hparams: Any
    _norm: Tensor | None

    def __init__(
        self,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bidirectional: bool | None = None,
        nonlinearity: Literal["tanh", "relu", "sigmoid", "softplus", "identity"] | None = None,
        leak: float = 1.0,
        learn_leak: bool = False,
        noise_std: float = 0.0,
        embedding_size: int | None = None,
        dropout: float | None = None,
        weight_dropout: float | None = None,
        tie_weights: bool | None = None,
        recurrent_init: Literal["uniform", "orthogonal", "identity"] | None = None,
        spectral_radius: float | None = None,
        segment: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        schedule: Literal["linear", "one cycle", "constant"] = "linear",
        optimizer: Literal["muon", "adamw"] | None = None,
        pooling: Literal["last", "max"] | None = None,
        adversarial: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        for name in "dropout", "weight_dropout":
            if not 0 <= (self.hparams[name] or 0) < 1:
                raise ValueError(
                    f"{name} must be at least 0 and below 1, but got {self.hparams[name]}"
                )
        for name in "hidden_size", "num_layers", "embedding_size", "spectral_radius":
            if self.hparams[name] is not None and not self.hparams[name] > 0:
                raise ValueError(f"{name} must be greater than zero, but got {self.hparams[name]}")
        for name in "learning_rate", "weight_decay", "adversarial":
            if not (self.hparams[name] or 0) >= 0:
                raise ValueError(f"{name} must not be negative, but got {self.hparams[name]}")
        for name, known in ("optimizer", ("muon", "adamw")), ("pooling", ("last", "max")):
            if self.hparams[name] not in (*known, None):
                raise ValueError(f"{name} must be one of {known}, but got {self.hparams[name]!r}")
        self.chosen: dict[str, Any] = {}  # the options that were left to us
        self.task: Task | None = None
        self.origin: Origin | None = None
        self.settings: dict[str, Any] = {}  # the command's, so that a checkpoint can repeat them
        self.evaluation: Evaluation | None = None  # the latest
        # Which probabilities `predict_step` keeps, and those of its latest answers.
        self.kept_probabilities: Literal["none", "the answer's", "all"] = "none"
        self.probabilities: list[list[list[float]]] = []
        self._training_state: Tensor | None = None
        self._evaluation_state: Tensor | None = None
        self._resumed: dict[str, Any] | None = None

    def _choose(self, options: dict[str, Any]) -> None:
        self.chosen |= options
        self.save_hyperparameters({**self.hparams, **options})

    def build(self, task: Task, amount: Amount | None = None) -> None:
        """Make the network for a task. A trainer and a checkpoint both call this."""
        self._choose(choices.for_model(task, amount or Amount(), self.hparams))
        self.network = networks.build(task, self.hparams).train(self.training)
        self.network.to(self.device, self.dtype)  # type: ignore[arg-type]
        self.task, self.inputs, self.objective = task, task.inputs, task.objective

    @property
    def _source(self) -> Source | None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        return data if isinstance(data, Source) else None

    @property
    def text_vocabulary(self) -> TextVocabulary | None:
        """Of a model that can write text."""
        writes = self.task is not None and isinstance(self.objective, RunningText)
        return self.inputs if writes and isinstance(self.inputs, TextVocabulary) else None

    def configure_callbacks(self) -> list[Callback]:
        # This is the only hook before the callbacks' `setup`, where weight averaging copies us.
        if self.task is None:
            if self._source is None:
                raise ValueError("the model takes its sizes from a data source, such as Text")
            self.build(self._source.task, self._source.amount())
        # Lightning converts only after that, and after loading weights, which it would thus round.
        self.trainer.precision_plugin.convert_module(self)
        return [Divergence()]

    def setup(self, stage: str) -> None:
        self._resumed = None
        if stage == "fit":
            self.origin = None if self._source is None else self._source.origin()
            if not self.training:  # as a loaded model is
                self.train()

    # Running

    def forward(
        self, x: Tensor | np.ndarray, lengths: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs, (T, B, V) or (B, V), and for per-step tasks the state to go on from.

        Outputs are logits, or float64 numbers in their own units; a forecast's are (K, B, V).
        x holds raw features (T, B, I) of any dtype, or the ids that `task.inputs.encode` gives.
        """
        outputs, state = self.run(self._prepared(x), lengths, state)
        return self.objective.unscaled(outputs), state

    @torch.no_grad()
    def predict(self, inputs: Any, probabilities: bool = False) -> Any:
        """The answer for each of a list of raw texts or sequences, or for a single one.

        An answer is a label, a number or a list of numbers; for each step, or each row of a
        forecast, it is a list of those. With `probabilities`, each label gives way to a list of
        probabilities, in the order of `task.labels`.
        """
        assert self.task is not None
        self.objective.headings(probabilities)  # which refuses those of numbers
        batches, is_single = raw_inputs.batches(inputs, self.task)
        was_training, answers = self.training, []
        self.eval()
        try:
            for batch in batches:
                answers += self._answers(batch, probabilities)
        finally:
            self.train(was_training)
        return answers[0] if is_single else answers

    def _answers(self, batch: Batch, probabilities: bool) -> list[Any]:
        objective, outputs = self.objective, torch.cat(list(self._finite_outputs(batch)))
        if probabilities:
            rows = objective.rows(outputs.float().softmax(-1), batch.lengths)
        else:
            rows = objective.decode(objective.choose(outputs), batch.lengths)
        if isinstance(objective, RunningText):  # which has a row for each token
            return [[answer for (answer,) in rows]]
        return [row[0] for row in rows] if objective.target == "sequence" else rows

    def run(
        self, x: Tensor, lengths: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """As `forward`, with features and numeric outputs that are scaled."""
        if self.objective.per_step:
            return self.network(x, hx=state, lengths=lengths)
        return self.network.classify(x, lengths=lengths), None

    def _prepared(self, x: Tensor | np.ndarray) -> Tensor:
        if isinstance(self.inputs, Scaler):
            return self.inputs.scale(x).to(self.dtype).to(self.device)
        ids = torch.as_tensor(x, device=self.device)
        return ids if ids.is_floating_point() else ids.long()

    def _inputs_of(self, batch: Batch) -> Tensor:
        if self.device.type == "cpu":  # where the system would rather kill us than refuse
            steps, rows = batch.x.shape[:2]
            kept = min(steps, self.hparams.segment or steps) * rows * self.hparams.hidden_size
            if 4 * kept > memory():
                subject = f"the states of {rows:,} sequences of {steps:,} steps"
                raise too_large(4 * kept, subject, "give --model.segment")
        return self._prepared(batch.x)

    # Training

    def configure_optimizers(self) -> Any:
        options = (self.hparams[name] for name in ("optimizer", "learning_rate", "weight_decay"))
        optimizer = optimisation.optimizer(self, *options)
        if self.hparams.schedule == "constant":
            return optimizer
        schedule = {"scheduler": OneCycle(optimizer), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def on_train_start(self) -> None:
        # Asked any earlier, Lightning would make the loader before it has its saved position.
        self.total_steps = self.trainer.estimated_stepping_batches
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, OneCycle):  # and not one that a callback put there
                peak, is_linear = self.hparams.learning_rate, self.hparams.schedule == "linear"
                config.scheduler.aim(peak, self.total_steps, self.global_step, is_linear)
        self._pool, self._recent = TokenPool(), (0.0, 0.0)
        if self._resumed is not None:
            self._resume(self._resumed)
        elif self.global_rank:  # or every rank would draw the same dropout and noise
            torch.manual_seed(torch.initial_seed() + self.global_rank)

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        x, carried = self._inputs_of(batch), self._training_state
        # A run can be resumed with another batch size, and then its streams start cold.
        fits = batch.continues and carried is not None and carried.shape[-2] == x.shape[1]
        keywords = {"hx": carried if fits else None, "lengths": batch.lengths}

        def run(x: Tensor, weights: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
            if not weights:
                return self.network(x, batch.targets, **keywords)
            return torch.func.functional_call(self.network, weights, (x, batch.targets), keywords)

        if share := self.hparams.adversarial:  # its pass needs no gradients of the matrices
            fixed = {name: w.detach() for name, w in self.network.named_parameters() if w.dim() > 1}
            x = networks.vectors(self.network, x)
            x = adversary.pushed(x, batch.lengths, share, lambda x: run(x, fixed)[0])
        chance = self.hparams.weight_dropout
        weights = networks.recurrent_weights(self.network) if chance else {}
        loss, state = run(x, {name: F.dropout(w, chance) for name, w in weights.items()})
        self._training_state = None if state is None else state.detach()
        return self._pool.add(self.trainer, loss, self.objective.count(batch.targets), batch_index)

    def on_after_backward(self) -> None:
        if not self._pool.is_full:
            return
        loss, tokens = self._pool.settle(self)
        self.step_loss, self._norm = loss / max(1, tokens), None
        self._recent = self._recent[0] + loss, self._recent[1] + tokens
        step, every = self.global_step + 1, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if (every and step % every == 0) or step == self.total_steps:
            (loss, tokens), self._recent = self._recent, (0.0, 0.0)
            mean, rate = loss / max(1, tokens), self.trainer.optimizers[0].param_groups[0]["lr"]
            self.log("train/loss", mean, prog_bar=True, logger=False)
            for logger in self.loggers:
                logger.log_metrics({"train/loss": mean, "train/learning_rate": rate}, step)

    def gradient_norm(self) -> Tensor:
        """Of this optimiser step, before clipping."""
        if self._norm is None:
            self._norm = nn.utils.get_total_norm(gradients(self))
        return self._norm

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        # Lightning's own clipping refuses a fused optimiser under autocast.
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        elif gradient_clip_val and self.gradient_norm().item() > gradient_clip_val:
            nn.utils.clip_grads_with_norm_(
                self.parameters(), gradient_clip_val, self.gradient_norm()
            )

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self.global_step == self.total_steps:
            self.trainer.should_stop = True  # which makes Lightning validate the final weights

    def on_train_end(self) -> None:
        if self.global_step == self.total_steps:
            self.trainer.should_stop = False  # the batch size finder runs the same loop again

    # Evaluation

    def _outputs(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """Outputs with their targets. With `segment`, only that many steps' exist at a time."""
        self._evaluation_state = self._evaluation_state if batch.continues else None
        inputs, steps = self._inputs_of(batch), len(batch.x)
        window = (self.objective.per_step and self.hparams.segment) or steps
        for first in range(0, steps, window):
            x, targets, lengths = inputs, batch.targets, batch.lengths
            if window < steps:
                x, targets = x[first : first + window], targets[first : first + window]
                lengths = None if lengths is None else (lengths - first).clamp(0, len(x))
            outputs, self._evaluation_state = self.run(x, lengths, self._evaluation_state)
            yield outputs, targets

    def _finite_outputs(self, batch: Batch) -> Iterator[Tensor]:
        for outputs, _ in self._outputs(batch):
            if not outputs.isfinite().all():
                raise FloatingPointError("the network's state overflowed")
            yield outputs

    def on_validation_epoch_start(self) -> None:
        self._scores = self.objective.scores(self.device, self.trainer.world_size > 1)

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        for outputs, targets in self._outputs(batch):
            self._scores.update(outputs, targets)

    def _report(self, split: str) -> None:
        self.evaluation = self._scores.compute()
        for name, value in self.evaluation.figures.items():
            # Every rank has the same value by now, so their maximum is that value.
            self.log(
                f"{split}/{name}", value, prog_bar=name == "loss", sync_dist=True, reduce_fx="max"
            )

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    on_test_epoch_start, test_step = on_validation_epoch_start, validation_step

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def predict_step(self, batch: Batch, batch_index: int) -> list[list[Any]]:
        """A list of labels or numbers for each sequence; in running text, for each token."""
        objective, kept, chosen, chances = self.objective, self.kept_probabilities, [], []
        for outputs in self._finite_outputs(batch):
            chosen.append(objective.choose(outputs))
            if kept != "none":
                chances.append(objective.probabilities(outputs, kept == "all"))
        self.probabilities = objective.rows(torch.cat(chances), batch.lengths) if chances else []
        return objective.decode(torch.cat(chosen), batch.lengths)

    # Checkpoints

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> Self:
        """Lightning's, after a check of the file. The model is in eval mode, ready to predict."""
        if isinstance(checkpoint_path, str | os.PathLike):
            checkpoint_format.require_undamaged(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *arguments, **options).eval()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        on_cuda = self.device.type == "cuda"
        own = {
            "state": None if self._training_state is None else self._training_state.cpu(),
            "cpu_rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(self.device) if on_cuda else None,
        }
        ranks = [own] * self.trainer.world_size
        if len(ranks) > 1:
            torch.distributed.all_gather_object(ranks, own)
        checkpoint["rnn_layer"] = {
            "format": checkpoint_format.VERSION,
            "task": to_plain(self.task),
            "origin": to_plain(self.origin),
            "settings": self.settings,
            "ranks": ranks,
            "metrics": {name: x.cpu() for name, x in self.trainer.callback_metrics.items()},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        if trainer is not None and trainer.ckpt_path:
            checkpoint_format.require_undamaged(trainer.ckpt_path)
        ours = checkpoint_format.upgrade(checkpoint)
        task, origin = from_plain(ours["task"]), from_plain(ours["origin"])
        saved = checkpoint["hyper_parameters"]
        # What was left to us is as the run had it, whatever we would choose today.
        left = {name: None for name in choices.OPTIONS if self.hparams[name] is None} | self.chosen
        others = {name: saved[name] for name, value in left.items() if saved[name] != value}
        if others or task != self.task:
            self._choose(others)
            self.build(task)
        if trainer is None or trainer.state.fn != "fit":
            self.origin = origin
            return
        if len(ours["ranks"]) != trainer.world_size:
            raise ValueError(
                f"the checkpoint is of a run on {len(ours['ranks'])} processes, not "
                f"{trainer.world_size}"
            )
        if self._source is not None:
            self._source.require_resumable(origin)
            if origin is not None and origin.inherited:  # which decides what is held out
                self.origin = self._source.origin()
        self._resumed = ours

    def _resume(self, saved: dict[str, Any]) -> None:
        # Early stopping may yet have to judge the validation after which the run was saved.
        self.trainer.callback_metrics.update(saved["metrics"])
        own = saved["ranks"][self.global_rank]
        self._training_state = None if own["state"] is None else own["state"].to(self.device)
        torch.set_rng_state(own["cpu_rng"])
        if own["cuda_rng"] is not None and self.device.type == "cuda":
            torch.cuda.set_rng_state(own["cuda_rng"], self.device)
