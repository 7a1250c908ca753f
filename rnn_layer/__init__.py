"""An Elman RNN for PyTorch, with backpropagation through time derived by hand."""

from rnn_layer import analysis, functional
from rnn_layer.kernels import use_backend
from rnn_layer.nn.elman import ElmanNetwork
from rnn_layer.nn.head import SoftmaxHead
from rnn_layer.nn.rnn import RNN, convert
from rnn_layer.scanning import scan
from rnn_layer.tracing import trace

__all__ = [
    "RNN",
    "ElmanNetwork",
    "SoftmaxHead",
    "analysis",
    "convert",
    "functional",
    "scan",
    "trace",
    "use_backend",
]
