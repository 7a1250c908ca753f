"""Starting a new run from a trained model's weights."""

import os
from typing import Any

import torch
from torch import Tensor

from rnn_layer.training.data.source import Source
from rnn_layer.training.model import SequenceModel
from rnn_layer.training.networks import body_of
from rnn_layer.training.objectives import Objective

# The weights mean nothing in a network that differs in any of these.
FIXED_OPTIONS = (
    "hidden_size", "num_layers", "bidirectional", "nonlinearity", "learn_leak", "embedding_size",
    "tie_weights",
)  # fmt: skip
# What the weights of an `ElmanNetwork` are called in a `StackedNetwork`.
_STACKED = {
    "weight_ih": "rnn.weight_ih_l0",
    "weight_hh": "rnn.weight_hh_l0",
    "bias_h": "rnn.bias_ih_l0",
    "leak": "rnn.leak",
    "weight_out": "head.weight",
    "bias_out": "head.bias",
}


def _weights(model: SequenceModel) -> dict[str, Tensor]:
    """The model's own tensors, by the names of a `StackedNetwork`."""
    body = body_of(model.network)
    return {_STACKED.get(name, name): value for name, value in body.state_dict().items()}


def _in_the_form_of(new: dict[str, Tensor], old: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same function, where giving or taking away dropout has changed the kind of network."""
    ih, first, second = "rnn.weight_ih_l0", "rnn.bias_ih_l0", "rnn.bias_hh_l0"
    if second in new and second not in old:
        old = old | {second: torch.zeros_like(old[first])}
        if "embedding.weight" in new:
            old |= {"embedding.weight": old[ih].T, ih: torch.eye(len(old[ih]))}
    elif second in old and second not in new:
        old = old | {first: old[first] + old[second]}
        if "embedding.weight" in old:
            old[ih] = old[ih] @ old["embedding.weight"].T
    return old


def _outputs(objective: Objective) -> dict[Any, int]:
    """The row of the head for each output, and in a forecast for each row ahead."""
    keys = [(k, key) for k in range(max(1, objective.horizon)) for key in objective.outputs]
    return {key: row for row, key in enumerate(keys)}


@torch.no_grad()
def take_weights(model: SequenceModel, parent: SequenceModel, source: Source) -> None:
    """Build `model` for `source`, with the parent's weights for all that the parent knew."""
    assert parent.task is not None
    for name in FIXED_OPTIONS:
        if model.hparams[name] != parent.hparams[name]:
            raise ValueError(
                f"--model.{name} cannot change: the saved weights have {parent.hparams[name]}"
            )
    source.inherit(parent.task, parent.origin)
    model.build(source.task, source.amount())
    new = _weights(model)
    old = _in_the_form_of(new, _weights(parent))
    before, after = _outputs(parent.objective), _outputs(model.objective)
    kept = [key for key in after if key in before]
    for name, weight in new.items():
        earlier = old[name].to(weight)
        if name.startswith("head."):
            weight[[after[key] for key in kept]] = earlier[[before[key] for key in kept]]
        else:  # new inputs come last
            weight[tuple(map(slice, earlier.shape))] = earlier


def init_from(checkpoint_path: str | os.PathLike, source: Source, **changes: Any) -> SequenceModel:
    """A new model to fit on `source`, with a checkpoint's weights, and its options but `changes`.

    New tokens and labels are added to the known ones. Features keep their scaling.
    """
    parent = SequenceModel.load_from_checkpoint(checkpoint_path, map_location="cpu")
    model = SequenceModel(**dict(parent.hparams) | changes)
    take_weights(model, parent, source)
    return model
