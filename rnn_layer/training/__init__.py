"""Training with Lightning: one module, the data sources, callbacks and the command line."""

from rnn_layer.training.checkpoints import Checkpoints
from rnn_layer.training.data.arrays import Arrays
from rnn_layer.training.data.conllu import Conllu
from rnn_layer.training.data.generated import (
    CopyMemory,
    DelayedDecision,
    Reber,
    SequentialXor,
    TemporalOrder,
)
from rnn_layer.training.data.text import Text
from rnn_layer.training.model import DivergedError, SequenceModel
from rnn_layer.training.monitor import BPTTMonitor
from rnn_layer.training.sampling import generate

__all__ = [
    "Arrays",
    "BPTTMonitor",
    "Checkpoints",
    "Conllu",
    "CopyMemory",
    "DelayedDecision",
    "DivergedError",
    "Reber",
    "SequenceModel",
    "SequentialXor",
    "TemporalOrder",
    "Text",
    "generate",
]
