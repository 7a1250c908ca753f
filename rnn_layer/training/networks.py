"""Choosing, building and initialising the network for a task."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnn_layer import RNN, ElmanNetwork, analysis
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.training.limits import require_memory
from rnn_layer.training.objectives import Objective
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.task import Task
from rnn_layer.training.vocabulary import WordParts

ID_DEVIATION = 0.5  # of the weights that an id picks, at the start
FLAT_WINDOW = 1e-3  # the least deviation of a window, in those of the training rows


def _output_size(objective: Objective) -> int:
    return len(objective) * max(1, objective.horizon)


def _real(sequence: Tensor, lengths: Any) -> Tensor:
    """True at the steps that are no padding: (T, B, 1), or without lengths (T, 1, 1)."""
    steps, device = sequence.shape[0], sequence.device
    real = Timeline(None if lengths is None else torch.as_tensor(lengths).to(device)).real(steps)
    return sequence.new_ones((steps, 1, 1), dtype=torch.bool) if real is None else real[..., None]


class StackedNetwork(nn.Module):
    """Embedding, `RNN` and the objective's head, called as a time-major `ElmanNetwork` is."""

    def __init__(
        self,
        task: Task,
        hidden_size: int,
        embedding_size: int,
        dropout: float,
        tie_weights: bool,
        pooling: str,
        **options: Any,
    ) -> None:
        super().__init__()
        self.dropout, self.pooling, self.per_step = dropout, pooling, task.objective.per_step
        has_ids = not isinstance(task.inputs, Scaler)
        self.embedding = nn.Embedding(task.input_size, embedding_size) if has_ids else None
        inputs = task.input_size if self.embedding is None else embedding_size
        self.rnn = RNN(
            inputs, hidden_size, dropout=dropout if options["num_layers"] > 1 else 0.0, **options
        )
        width = hidden_size * (1 + self.rnn.bidirectional)
        self.head = task.objective.head(width, _output_size(task.objective))
        if self.embedding is None:
            return
        if tie_weights or isinstance(task.inputs, WordParts):  # a rare word should add little noise
            nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        else:
            nn.init.normal_(self.embedding.weight, std=ID_DEVIATION)
        if tie_weights:
            self.head.weight = self.embedding.weight

    def _drop(self, values: Tensor) -> Tensor:
        """One mask for all of a row's steps, which disturbs its memory less."""
        if not (self.training and self.dropout):
            return values
        return values * F.dropout(values.new_ones(values.shape[-2:]), self.dropout)

    def embedded(self, x: Tensor) -> Tensor:
        """The vectors (T, B, I) for ids. Vectors stay as they are."""
        if self.embedding is None or (x.dim() == 3 and x.is_floating_point()):
            return x
        return self.embedding(x).sum(2) if x.dim() == 3 else self.embedding(x)

    def _features(
        self, x: Tensor, hx: Tensor | None, lengths: Tensor | None, per_step: bool
    ) -> tuple[Tensor, Tensor]:
        if self.embedding is not None:
            x = self._drop(self.embedded(x))
        output, h_n = self.rnn(x, hx, lengths=lengths)
        return self._drop(output if per_step else self._pooled(output, h_n, lengths)), h_n

    def _pooled(self, output: Tensor, h_n: Tensor, lengths: Tensor | None) -> Tensor:
        if self.pooling == "last":
            return torch.cat(h_n[-1 - self.rnn.bidirectional :].unbind(), 1)
        if lengths is not None:  # the zeros of padding must not win
            output = output.where(_real(output, lengths), output[:1])
        return output.amax(0)

    def forward(
        self,
        x: Tensor,
        targets: Tensor | None = None,
        *,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        features, h_n = self._features(x, hx, lengths, targets is None or self.per_step)
        return self.head(features) if targets is None else self.head(features, targets), h_n

    def classify(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        return self.head(self._features(x, None, lengths, False)[0])


Body = ElmanNetwork | StackedNetwork


def _moments(past: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of each row's real steps."""
    real = _real(past, lengths)
    mean = past.where(real, 0).sum(0) / real.sum(0)
    variance = (past - mean).where(real, 0).square().sum(0) / real.sum(0)
    return mean, variance.sqrt().clamp(min=FLAT_WINDOW)


class Readout(nn.Module):
    """A network whose linear outputs are numbers or a forecast, under the objective's loss."""

    def __init__(self, body: Body, objective: Objective) -> None:
        super().__init__()
        self.body, self.objective = body, objective

    def forward(
        self,
        x: Tensor,
        targets: Tensor | None = None,
        *,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if self.objective.per_step:
            outputs, state = self.body(x, hx=hx, lengths=lengths)
        else:
            outputs, state = self.classify(x, lengths=lengths), None
        return outputs if targets is None else self.objective.loss(outputs, targets), state

    def classify(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        objective, size = self.objective, len(self.objective)
        if objective.relative:  # the last features are the targets' past, in the same units
            mean, deviation = _moments(x[..., -size:], lengths)
            x = torch.cat([x[..., :-size], (x[..., -size:] - mean) / deviation], -1)
        outputs = self.body.classify(x, lengths=lengths)
        if objective.horizon:
            outputs = outputs.unflatten(1, (objective.horizon, size)).transpose(0, 1)
        return mean + deviation * outputs if objective.relative else outputs


def build(task: Task, options: Any) -> Body | Readout:
    """The network that `SequenceModel`'s options ask for."""
    hidden_size, objective = options.hidden_size, task.objective
    embedding_size, has_features = (
        options.embedding_size or hidden_size,
        isinstance(task.inputs, Scaler),
    )
    if options.bidirectional and objective.predicts_input:
        raise ValueError("a bidirectional model would see its targets in next-token prediction")
    if options.bidirectional and objective.per_step and task.columns and task.columns.is_series:
        raise ValueError("a bidirectional model would read the future of a long series")
    if options.tie_weights and not (objective.predicts_input and embedding_size == hidden_size):
        raise ValueError(
            "tie_weights needs next-token prediction, and embedding_size equal to hidden_size"
        )
    if options.embedding_size and has_features:
        raise ValueError("embedding_size needs ids, but the data has features")
    least = (options.num_layers * hidden_size + _output_size(objective)) * hidden_size
    require_memory(4 * (least + task.input_size * embedding_size), "the network's weights")

    leak = options.leak
    dynamics = {
        "nonlinearity": options.nonlinearity,
        "leak": nn.Parameter(torch.full((hidden_size,), leak)) if options.learn_leak else leak,
        "noise_std": options.noise_std,
    }
    extras = options.bidirectional, options.embedding_size, options.dropout, options.tie_weights
    pools = options.pooling != "last" and not objective.per_step
    network: Body
    if options.num_layers == 1 and not any((*extras, pools, isinstance(task.inputs, WordParts))):
        network = ElmanNetwork(
            task.input_size,
            hidden_size,
            _output_size(objective),
            reduction="sum",
            segment=options.segment,
            **dynamics,
        )
    elif options.segment is not None:
        raise ValueError(
            "segment needs a plain ElmanNetwork: one layer, with no embedding, pooling or dropout"
        )
    else:
        network = StackedNetwork(
            task,
            hidden_size,
            embedding_size,
            options.dropout,
            options.tie_weights,
            options.pooling,
            num_layers=options.num_layers,
            bidirectional=options.bidirectional,
            **dynamics,
        )
    if options.adversarial and isinstance(network, ElmanNetwork) and not has_features:
        raise ValueError("adversarial cannot move ids: give embedding_size")
    for weight in _input_weights(network):  # so that the input counts from the first step
        nn.init.normal_(weight, std=task.input_size**-0.5 if has_features else ID_DEVIATION)
    for weight in recurrent_weights(network).values():
        initialise(weight, options.recurrent_init, options.spectral_radius)
    return network if objective.head_has_loss else Readout(network, objective)


def body_of(network: Body | Readout) -> Body:
    return network.body if isinstance(network, Readout) else network


def vectors(network: Body | Readout, x: Tensor) -> Tensor:
    """Features, or the embedding of ids. The network takes these in place of x."""
    body = body_of(network)
    return body.embedded(x) if isinstance(body, StackedNetwork) else x


def _input_weights(network: nn.Module) -> list[Tensor]:
    """Those of the recurrent layer that read features or ids, and not an embedding."""
    if any(isinstance(module, nn.Embedding) for module in network.modules()):
        return []
    named = network.named_parameters()
    return [weight for name, weight in named if re.search("weight_ih($|_l0)", name)]


def hidden_matrices(network: nn.Module) -> list[Tensor]:
    """Those that map one learned representation to another."""
    outer = {id(weight) for weight in _input_weights(network)}
    named = network.named_parameters()
    return [w for name, w in named if re.search("weight_[ih]h", name) and id(w) not in outer]


def recurrent_weights(network: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in network.named_parameters() if "weight_hh" in name}


@torch.no_grad()
def initialise(weight_hh: Tensor, kind: str, spectral_radius: float | None) -> None:
    if kind == "orthogonal":
        nn.init.orthogonal_(weight_hh)
    elif kind == "identity":
        nn.init.eye_(weight_hh)
    if spectral_radius is not None:
        weight_hh *= spectral_radius / (
            analysis.spectral_radius(weight_hh) if kind == "uniform" else 1
        )
