"""The Numba back end: SIMD kernels for float32 and float64 on the CPU."""

import functools

from rnn_layer.kernels.cpu.diagonal import outer_diagonal
from rnn_layer.kernels.cpu.loop import bptt, recur, scan
from rnn_layer.kernels.cpu.one_hot import look_up, sum_by_id
from rnn_layer.kernels.cpu.products import linear, outer
from rnn_layer.kernels.cpu.softmax import cross_entropy

CHUNK_BYTES = 48 << 20

# For bfloat16 results: these replacements may round their operands to it.
ROUNDING = {
    f.__name__: functools.partial(f, may_round=True) for f in (linear, outer, recur, scan, bptt)
}

__all__ = [
    "bptt",
    "cross_entropy",
    "linear",
    "look_up",
    "outer",
    "outer_diagonal",
    "recur",
    "scan",
    "sum_by_id",
]
