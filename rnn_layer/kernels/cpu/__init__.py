"""The Numba back end: SIMD kernels for float32 and float64 on the CPU."""

import functools

from rnn_layer.kernels.cpu.launch import time_loop
from rnn_layer.kernels.cpu.one_hot import look_up, sum_by_id
from rnn_layer.kernels.cpu.products import linear, outer
from rnn_layer.kernels.cpu.runtime import empty, empty_strided

CHUNK_BYTES = 30 << 20  # glibc would map a larger block afresh, and fault it in, at each call

# For bfloat16 results: these replacements may round their operands to it.
ROUNDING = {f.__name__: functools.partial(f, may_round=True) for f in (linear, outer, time_loop)}

__all__ = ["empty", "empty_strided", "linear", "look_up", "outer", "sum_by_id", "time_loop"]
