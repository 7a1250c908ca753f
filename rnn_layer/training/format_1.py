"""Checkpoints of format 1, which have a flat task and no fingerprints."""

from typing import Any

import numpy as np

from rnn_layer.training.objectives import Labels, RunningText
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.task import Encoder, Origin, Task, to_plain
from rnn_layer.training.vocabulary import TextVocabulary, Vocabulary, WordParts


def _task(
    source: str, target: Any, inputs: str, input_size: int, labels: list[Any], coding: Any
) -> Task:
    if "unit" in coding:
        vocabulary = TextVocabulary(labels, coding["unit"])
        return Task(source, vocabulary, RunningText(vocabulary, target))
    encoder: Encoder
    if inputs == "floats":
        encoder = Scaler(
            coding.get("mean", [0.0] * input_size), coding.get("std", [1.0] * input_size)
        )
    else:
        encoder = {"ids": Vocabulary, "sums of ids": WordParts}[inputs](coding["vocabulary"])
    return Task(source, encoder, Labels(Vocabulary(labels), target))


def upgrade(checkpoint: dict[str, Any]) -> None:
    """To format 2, in place. The weights and the optimiser's state need no change."""
    ours = checkpoint["rnn_layer"]
    data = ours["settings"].get("data", {})  # only the command saved these
    origin = Origin(data.get("path"), None, data.get("val_path") is None if data else None)
    ours |= {"format": 2, "task": to_plain(_task(**ours["task"])), "origin": to_plain(origin)}
    ours["metrics"] = {}
    checkpoint["hyper_parameters"] |= {"optimizer": "adamw", "pooling": "last", "adversarial": 0.0}
    if saver := checkpoint.get("callbacks", {}).get("Checkpoints"):
        saver["best"] = {"loss": saver.pop("best_loss")}
        saver["validation"] = data or "unknown"  # the options must stand for the data


def same_encoder(saved: Encoder, relearnt: Encoder) -> bool:
    """Other data would seldom teach the same encoder."""
    if isinstance(saved, Scaler) and isinstance(relearnt, Scaler) and len(saved) == len(relearnt):
        return np.allclose(relearnt.mean, saved.mean, 1e-12, 1e-9 * np.array(saved.std))
    return saved == relearnt
