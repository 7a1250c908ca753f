"""Random numbers that depend only on a key and a counter, so that they can be drawn again.

Each step of each row has a key from torch's generator, and each unit of each draw a counter. The
same keys give the same numbers on every back end, for any span of time, and in backward.
"""

import functools
import math
import statistics
from typing import Any

import torch
from torch import Tensor

from rnn_layer.programs.primitives import PRIMITIVES

BITS = 23  # of a uniform number: with the half that centres it, all that float32 holds


def new_keys(steps: int, rows: int, device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31, (steps, rows, 2), dtype=torch.int32, device=device)


def random_bits(counters: Any, first_key: Any, second_key: Any) -> Any:
    """Takes int32 tensors, or a back end's vectors of them."""

    def shifted(x: Any, places: int) -> Any:
        return (x >> places) & (2 ** (32 - places) - 1)

    # Steps of the golden ratio, then two rounds with the constants of Chris Wellons's lowbias32.
    x = counters * (0x9E3779B9 - 2**32) + first_key
    x = (x ^ shifted(x, 16) ^ second_key) * 0x7FEB352D
    x = (x ^ shifted(x, 15)) * (0x846CA68B - 2**32)
    return shifted(x, 32 - BITS)


def uniform(keys: Tensor, start: int, width: int, dtype: torch.dtype) -> Tensor:
    """(..., width) numbers strictly between 0 and 1, for keys (..., 2)."""
    counters = torch.arange(start, start + width, dtype=torch.int32, device=keys.device)
    return (random_bits(counters, keys[..., :1], keys[..., 1:]).to(dtype) + 0.5) * 2.0**-BITS


_WIDEST = -math.log(1 - (1 - 2.0**-BITS) ** 2)


@functools.cache
def _quantile_series() -> list[float]:
    from numpy.polynomial import chebyshev

    def ratio(place: float) -> float:
        x = math.sqrt(-math.expm1(-(place + 1) / 2 * _WIDEST))
        return statistics.NormalDist().inv_cdf((1 + x) / 2) / x

    places = chebyshev.chebpts1(11)
    series = chebyshev.chebfit(places, list(map(ratio, places)), 10)
    return [round(float(c), 9) for c in chebyshev.cheb2poly(series)]


def normal(uniform: Any) -> Any:
    """The standard normal quantile of a tensor or a builder's value, to five digits.

    For x = 2u - 1, the quantile over x is nearly a polynomial in log(1 - x²).
    """

    def apply(op: str, *operands: Any) -> Any:
        if isinstance(uniform, Tensor):
            return PRIMITIVES[op].run(*operands)
        return uniform.builder.apply(op, *operands)

    x = apply("fma", uniform, 2, -1)
    place = apply("fma", apply("moderate_log", (1 - x) * (1 + x)), -2 / _WIDEST, -1)
    total: Any = _quantile_series()[-1]
    for coefficient in _quantile_series()[-2::-1]:
        total = apply("fma", total, place, coefficient)
    return x * total
