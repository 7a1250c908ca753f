"""The network for tasks that `ElmanNetwork` cannot serve, and recurrent initialisations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnn_layer import RNN, SoftmaxHead, analysis
from rnn_layer.training.task import Task


class StackedNetwork(nn.Module):
    """Embedding, `RNN` and `SoftmaxHead`, called as a time-major `ElmanNetwork` is."""

    def __init__(
        self,
        task: Task,
        hidden_size: int,
        embedding_size: int,
        dropout: float,
        tie_weights: bool,
        **options: Any,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.embedding = (
            None if task.inputs == "floats" else nn.Embedding(task.input_size, embedding_size)
        )
        inputs = task.input_size if self.embedding is None else embedding_size
        self.rnn = RNN(
            inputs, hidden_size, dropout=dropout if options["num_layers"] > 1 else 0.0, **options
        )
        self.head = SoftmaxHead(
            hidden_size * (1 + self.rnn.bidirectional), len(task.labels), reduction="sum"
        )
        if self.embedding is not None:
            nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
            if tie_weights:
                self.head.weight = self.embedding.weight  # type: ignore[assignment]

    def _drop(self, values: Tensor) -> Tensor:
        """One mask for all of a row's steps, which disturbs its memory less."""
        if not (self.training and self.dropout):
            return values
        return values * F.dropout(values.new_ones(values.shape[-2:]), self.dropout)

    def _features(
        self, x: Tensor, hx: Tensor | None, lengths: Tensor | None, per_step: bool
    ) -> tuple[Tensor, Tensor]:
        if self.embedding is not None:
            x = self._drop(self.embedding(x).sum(2) if x.dim() == 3 else self.embedding(x))
        output, h_n = self.rnn(x, hx, lengths=lengths)
        return self._drop(
            output if per_step else torch.cat(h_n[-1 - self.rnn.bidirectional :].unbind(), 1)
        ), h_n

    def forward(
        self,
        x: Tensor,
        targets: Tensor | None = None,
        *,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        features, h_n = self._features(x, hx, lengths, targets is None or targets.dim() == 2)
        return self.head(features, targets), h_n

    def classify(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        return self.head(self._features(x, None, lengths, False)[0])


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
