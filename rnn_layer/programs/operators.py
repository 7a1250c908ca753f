"""Torch's elementwise operators, by their names in ATen, in terms of the primitives.

Operands are a builder's values, and a default may be a number. Each is spelled so that its
derivative at a kink, and what it makes of NaN, are torch's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

Value = Any


def _primitive(op: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(op, *others)


def _scaled(x: Value, factor: Value | None) -> Value:
    return x if factor is None else x * factor


def _not(x: Value) -> Value:
    return x.apply("eq", 0)


def _is_nan(x: Value) -> Value:
    return x.apply("ne", x)


def _sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


def _larger(a: Value, b: Value, share: float = 0.5, sign: int = 1) -> Value:
    """The maximum, or for a sign of -1 the minimum. At a tie, `a` gets `share` of the gradient."""
    tie = a if share == 1 else b if share == 0 else 0.5 * a + 0.5 * b
    b_wins = (a < b if sign > 0 else a > b) + _is_nan(b)
    return a.apply("eq", b).select(tie, b_wins.select(b, a))


@functools.cache
def _share_at_a_bound(is_tensor: bool) -> float:
    """Asked of torch, whose releases differ."""
    with torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return torch.autograd.grad(x.clamp(x.detach() if is_tensor else 0), x)[0].item()


def _clamp(is_tensor: bool, x: Value, min: Value = None, max: Value = None) -> Value:
    for bound, sign in (min, 1), (max, -1):
        x = x if bound is None else _larger(x, bound, _share_at_a_bound(is_tensor), sign)
    return x


def _between(x: Value, min_val: Value = -1, max_val: Value = 1) -> Value:
    return (x <= min_val).select(min_val, (x >= max_val).select(max_val, x))


def _remainder(a: Value, b: Value) -> Value:
    rest = a.apply("fmod", b)
    return (_sign(rest) * _sign(b) < 0).select(rest + b, rest)


def _div(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":  # a / b could round up to a whole number
        return ((a - _remainder(a, b)) / b).apply("round")
    return (a / b).apply("trunc") if rounding_mode else a / b


def _pow(x: Value, exponent: Value) -> Value:
    if not isinstance(exponent, int | float):
        return x.apply("pow", exponent)
    if exponent <= 0:
        return _pow(1 / x, -exponent) if exponent else x.builder.value(1)
    if exponent == 0.5:
        return x.apply("sqrt")
    return x if exponent == 1 else _pow(x, exponent - 1) * x


def is_simple_power(exponent: float) -> bool:
    """`pow` takes this exponent as a part of the program, and any other as a value."""
    return abs(exponent) == 0.5 or exponent in range(-8, 9)


def _elu(x: Value, alpha: Value = 1, scale: Value = 1, input_scale: Value = 1) -> Value:
    below = (x > 0).select(0, x)  # or the branch that is not taken could overflow
    return scale * (x > 0).select(x, alpha * (input_scale * below).apply("expm1"))


def _softplus(x: Value, beta: Value | None = None, threshold: Value = 20) -> Value:
    scaled = _scaled(x, beta)
    smooth = scaled.apply("softplus")
    return (scaled > threshold).select(x, smooth if beta is None else smooth / beta)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).apply("tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))


def _leaky_relu(x: Value, negative_slope: Value = 0.01) -> Value:
    return (x > 0).select(x, x * negative_slope)


def _odd(half: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """An odd function, from its half at x >= 0."""

    def function(x: Value) -> Value:
        sign = (x < 0).select(-1, 1)
        return sign * half(sign * x)

    return function


def _logit(x: Value, eps: Value = None) -> Value:
    x = x if eps is None else (x < eps).select(eps, (x > 1 - eps).select(1 - eps, x))
    return x.apply("log") - (-x).apply("log1p")


def _nan_to_num(x: Value, nan: Value, posinf: Value, neginf: Value) -> Value:
    for special, stand_in in (math.inf, posinf), (-math.inf, neginf):
        x = x.apply("eq", special).select(stand_in, x)
    return _is_nan(x).select(0 if nan is None else nan, x)


_SAME_NAME = """mul neg abs fmod sqrt exp expm1 log log1p sin cos asin acos atan2 erf tanh sigmoid
    relu floor trunc round lt le eq ne"""

ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{op: _primitive(op) for op in _SAME_NAME.split()},
    # Arithmetic
    "add": lambda a, b, alpha=None: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=None: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=None: b - _scaled(a, alpha),
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "remainder": _remainder,
    "addcmul": lambda x, a, b, value=None: x + _scaled(a * b, value),
    "addcdiv": lambda x, a, b, value=None: x + _scaled(a / b, value),
    "lerp": lambda a, b, w: (w < 0.5).select(a + w * (b - a), b - (b - a) * (1 - w)),
    "pow": _pow,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "hypot": lambda a, b: (a * a + b * b).apply("sqrt"),
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda x: -(-x).apply("floor"),
    "frac": lambda x: x - x.apply("trunc"),
    # Transcendental functions
    "exp2": lambda x: (x * math.log(2)).apply("exp"),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "logit": _logit,
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "atan": lambda x: x.apply("atan2", 1),
    "sinh": lambda x: (x.apply("expm1") - (-x).apply("expm1")) / 2,
    "cosh": lambda x: (x.apply("exp") + (-x).apply("exp")) / 2,
    "asinh": _odd(lambda x: (x + x * x / (1 + (1 + x * x).apply("sqrt"))).apply("log1p")),
    "atanh": lambda x: (x.apply("log1p") - (-x).apply("log1p")) / 2,
    # Conditions and choices
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": _is_nan,
    "isinf": lambda x: x.apply("abs").apply("eq", math.inf),
    "logical_not": _not,
    "logical_and": lambda a, b: _not(_not(a) + _not(b)),
    "logical_or": lambda a, b: _not(_not(a) * _not(b)),
    "logical_xor": lambda a, b: _not(a).apply("ne", _not(b)),
    "where": lambda condition, a, b: condition.select(a, b),
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "heaviside": lambda x, at_zero: _not(x).select(at_zero, x > 0),
    "nan_to_num": _nan_to_num,
    "maximum": _larger,
    "minimum": lambda a, b: _larger(a, b, sign=-1),
    "clamp": functools.partial(_clamp, False),
    "clamp_min": functools.partial(_clamp, False),
    "clamp_max": lambda x, max: _clamp(False, x, None, max),
    "clamp.Tensor": functools.partial(_clamp, True),
    "clamp_min.Tensor": functools.partial(_clamp, True),
    "clamp_max.Tensor": lambda x, max: _clamp(True, x, None, max),
    # Activations
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "elu": _elu,
    "gelu": _gelu,
    "hardshrink": lambda x, lambd=0.5: (x.apply("abs") <= lambd).select(0, x),
    "hardsigmoid": lambda x: _between(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _between(x + 3, 0, 6) / 6,
    "hardtanh": _between,
    "leaky_relu": _leaky_relu,
    "log_sigmoid_forward": lambda x: -(-x).apply("softplus"),
    "mish": lambda x: x * x.apply("softplus").apply("tanh"),
    "_prelu_kernel": _leaky_relu,
    "silu": lambda x: x * x.apply("sigmoid"),
    "softplus": _softplus,
    "softshrink": lambda x, lambd=0.5: (x.apply("abs") <= lambd).select(0, x - _sign(x) * lambd),
    "threshold": lambda x, threshold, value: (x <= threshold).select(value, x),
    # Copies
    "clone": lambda x, **_: x,
    "_to_copy": lambda x, **_: x,
    "copy": lambda x, source, non_blocking=False: source,
    "fill": lambda x, value: value,
    "zero": lambda x: x.builder.value(0),
    "zeros_like": lambda x: x.builder.value(0),
}
