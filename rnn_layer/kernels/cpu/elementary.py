"""The primitives on whole vectors, within a few units in the last place.

NaN passes through every function, because each comparison with it is false.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NamedTuple

import torch
from numpy import linalg
from numpy.polynomial import chebyshev

from rnn_layer.kernels.cpu.lanes import Lanes
from rnn_layer.programs.primitives import negligible

# The high parts have so few bits that their products with a whole number are exact.
LN2_HIGH = 0.693359375
LN2_LOW = float(Decimal(2).ln() - Decimal(LN2_HIGH))
PI_HIGH = round(math.pi * 2**28) / 2**28
PI_PARTS = PI_HIGH, math.pi - PI_HIGH, math.sin(math.pi)  # the last is what math.pi lacks
LARGEST_ANGLE = 1e6


class _Format(NamedTuple):
    mantissa: int
    bias: int
    dtype: torch.dtype


def _format(x: Lanes) -> _Format:
    return _Format(52, 1023, torch.float64) if x.is_double else _Format(23, 127, torch.float32)


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    start = x.constant(coefficients[-1])
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], start)


def _nearest(x: Lanes) -> tuple[Lanes, Lanes]:
    """The nearest whole number n, and 2 to the n if that is a normal number."""
    mantissa, bias, _ = _format(x)
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    shifter = 1.5 * 2**mantissa + bias
    shifted = x + shifter
    return shifted - shifter, (shifted.bits() << mantissa).as_bits_of(x)


def _split_exp(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return n, s and p with exp(x) = s (1 + p), where s is 2 to the n and p is small."""
    n, power = _nearest(x * math.log2(math.e))
    r = x - n * LN2_HIGH - n * LN2_LOW
    terms = [1 / math.factorial(k) for k in range(2, 14 if x.is_double else 8)]
    return n, power, r * r * _polynomial(r, terms) + r


def _clamped(x: Lanes, bound: float) -> Lanes:
    x = x.choose(">", bound, bound, x)
    return x.choose("<", -bound, -bound, x)


def exp(x: Lanes) -> Lanes:
    n, _, p = _split_exp(_clamped(x, _format(x).bias))
    half, first = _nearest(n * 0.5)  # two factors reach the overflow and the denormals
    return (first * p + first) * _nearest(n - half)[1]


def falling_exp(x: Lanes) -> Lanes:
    """For x <= 0. Negligible results are zero."""
    lowest = math.log(negligible(_format(x).dtype))
    _, s, p = _split_exp(x.choose("<", lowest, lowest, x))
    return x.choose("<", lowest, 0, s * p + s)


def _moderate_expm1(x: Lanes) -> Lanes:
    """For -40 <= x <= 40."""
    _, s, p = _split_exp(x)
    return s * p + (s - 1)


def expm1(x: Lanes) -> Lanes:
    return _moderate_expm1(_clamped(x, 40)).unless(x.holds(">", 40), lambda: exp(x))


def _twice_artanh(s: Lanes, terms: int) -> Lanes:
    return s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])


def _moderate_log(x: Lanes, doublings: Lanes | float = 0) -> Lanes:
    """For a positive normal number, which has been doubled so many times."""
    mantissa, bits = _format(x).mantissa, x.bits()
    exponent = (bits - x.constant(math.sqrt(0.5)).bits()) >> mantissa
    m = (bits - (exponent << mantissa)).as_bits_of(x)  # from √½ to √2
    n = exponent.as_number(x) - doublings
    return n * LN2_LOW + _twice_artanh((m - 1) / (m + 1), 11 if x.is_double else 5) + n * LN2_HIGH


def log(x: Lanes) -> Lanes:
    mantissa, _, dtype = _format(x)
    tiny = torch.finfo(dtype).tiny
    scaled = x.choose("<", tiny, x * 2.0**mantissa, x)
    found = _moderate_log(scaled, x.choose("<", tiny, mantissa, 0))
    special = x.choose("==", 0, -math.inf, x.choose("<", 0, math.nan, x))
    return x.choose(">", 0, x.choose("<", math.inf, found, x), special)


def log1p(x: Lanes) -> Lanes:
    u = 1 + x
    lost = (x - (u - 1)) / u  # by rounding u
    return log(u) + abs(lost).choose("<", 1, lost, 0)


def tanh(x: Lanes) -> Lanes:
    size = abs(x)
    e = _moderate_expm1(2 * size.choose(">", 20, 20, size))
    # tanh = e / (e + 2) = 1 - 2 / (e + 2). The second form rounds better near 1.
    ratio = e.choose(">", 2, 2, e) / (e + 2)
    return e.choose(">", 2, 1 - ratio, ratio).intrinsic("copysign", x)


def sigmoid(x: Lanes) -> Lanes:
    e = falling_exp(-abs(x))
    return x.choose("<", 0, e, 1) / (1 + e)


def relu(x: Lanes) -> Lanes:
    return x.choose("<", 0, 0, x)


def softplus(x: Lanes) -> Lanes:
    e = falling_exp(-abs(x))  # log(1 + e) = 2 artanh(e / (e + 2))
    return relu(x) + _twice_artanh(e / (e + 2), 17 if x.is_double else 8)


def _wave(name: str, shift: float, x: Lanes) -> Lanes:
    """With x = (n - shift) π + r, both the sine and the cosine are ±sin r."""
    wide = x.widened()
    n, power = _nearest(wide * (1 / math.pi) + shift)
    r = functools.reduce(lambda rest, part: rest - (n - shift) * part, PI_PARTS, wide)
    sign = (((power.bits() >> 52) + 1) << 63).as_bits_of(wide)  # set if n is odd
    r = (r.bits() ^ sign.bits()).as_bits_of(wide).rounded_like(x)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11 if x.is_double else 7)]
    found = r * (r * r) * _polynomial(r * r, terms) + r
    return found.unless(abs(x).holds(">", LARGEST_ANGLE), lambda: x.by_library(name))


@functools.cache
def _erfc_series(top: float, degree: int) -> list[float]:
    def scaled(place: float) -> float:
        x = 1 + (place + 1) / 2 * (top - 1)
        return math.erfc(x) * float((Decimal(x) ** 2).exp())

    places = chebyshev.chebpts2(degree + 1)
    series = linalg.solve(chebyshev.chebvander(places, degree), list(map(scaled, places)))
    return list(map(float, chebyshev.cheb2poly(series)))


def erf(x: Lanes) -> Lanes:
    top, degree, count = (6, 29, 19) if x.is_double else (4, 11, 11)  # erf is 1 from `top` on
    terms = [(-1) ** k / math.factorial(k) / (k + 0.5) / math.sqrt(math.pi) for k in range(count)]
    size = abs(x).choose(">", top, top, abs(x))
    scaled = _polynomial((size - 1) * (2 / (top - 1)) - 1, _erfc_series(top, degree))
    far = 1 - falling_exp(-(size * size)) * scaled
    return size.choose("<", 1, size * _polynomial(size * size, terms), far).intrinsic("copysign", x)


def power(base: Lanes, exponent: Lanes) -> Lanes:
    exact = functools.partial(base.by_library, "pow", exponent)
    if base.is_double:
        return exact()
    found = exp(exponent.widened() * log(base.widened())).rounded_like(base)
    return found.unless(found.holds("!=", found), exact)


def larger(a: Lanes, b: Lanes) -> Lanes:
    """LLVM's `maximum` also orders -0 and 0, at twice the cost."""
    return a.choose("!=", a, a, a.choose(">", b, a, b))


def _test(sign: str) -> Callable[..., Lanes]:
    return lambda a, b: a.choose(sign, b, 1, 0)


def _rounded_alone(instruction: str) -> Callable[..., Lanes]:
    """Never fused with a neighbour, so a value has the same bits in every program that holds it."""
    return lambda a, b: a.like(getattr(a.builder, instruction)(a.value, b.value))


ON_LANES: dict[str, Callable[..., Lanes]] = {
    **{op: _rounded_alone(f"f{op}") for op in ("add", "sub", "mul")},
    "fma": lambda a, b, c: a.intrinsic("fmuladd", b, c),
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "fmod": lambda a, b: a.by_library("fmod", b),
    "pow": power,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "moderate_log": _moderate_log,
    "log1p": log1p,
    "sin": functools.partial(_wave, "sin", 0),
    "cos": functools.partial(_wave, "cos", 0.5),
    "asin": lambda x: x.by_library("asin"),
    "acos": lambda x: x.by_library("acos"),
    "atan2": lambda a, b: a.by_library("atan2", b),
    "erf": erf,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "relu": relu,
    "floor": lambda x: x.intrinsic("floor"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("rint"),
    "lt": _test("<"),
    "le": _test("<="),
    "eq": _test("=="),
    "ne": _test("!="),
    "select": lambda condition, a, b: condition.choose("!=", 0, a, b),
    "flush": lambda x: abs(x).choose("<", negligible(_format(x).dtype), 0, x),
    "spread": lambda x: x,
}
