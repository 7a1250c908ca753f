"""The elementwise work that a back end must provide: its meaning in torch, and its derivative."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of carries, of sums and of the work between the products."""
    return torch.float32 if dtype.itemsize < 4 else dtype


def negligible(dtype: torch.dtype) -> float:
    """Gradients below this become zero, before their products turn denormal and slow."""
    return torch.finfo(sum_dtype(dtype)).tiny * 2**26


class Primitive(NamedTuple):
    run: Callable[..., Tensor]
    # (d, result, *operands) -> d times the slope for each operand, or None where that is zero
    times_slopes: Callable[..., tuple[Any, ...]] | None = None


def _test(compare: Callable[..., Tensor]) -> Primitive:
    return Primitive(lambda a, b: compare(a, b).to(a.dtype))


def _flush(x: Tensor) -> Tensor:
    if torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0:
        return x  # autograd would take the slope at zero for zero
    return x.masked_fill(x.abs() < negligible(x.dtype), 0)


def _pow_slopes(d: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    flat = a.apply("eq", 0) * (b >= 0)
    base = b.apply("eq", 0).select(0, d * (b * a.apply("pow", b - 1)))
    return base, d * flat.select(0, y * a.apply("log"))


def _only_once(*_: Any) -> tuple[Any, ...]:
    raise RuntimeError("the step has a Function that is once_differentiable: drop create_graph")


_ERF_SLOPE = 2 / math.sqrt(math.pi)

# Conditions are 1 or 0.
PRIMITIVES = {
    "add": Primitive(torch.add, lambda d, y, a, b: (d, d)),
    "sub": Primitive(torch.sub, lambda d, y, a, b: (d, -d)),
    "mul": Primitive(torch.mul, lambda d, y, a, b: (d * b, d * a)),
    "div": Primitive(torch.div, lambda d, y, a, b: (d / b, -d * (y / b))),
    "neg": Primitive(torch.neg, lambda d, y, x: (-d,)),
    "abs": Primitive(torch.abs, lambda d, y, x: (d * ((x > 0) - (x < 0)),)),
    "fmod": Primitive(torch.fmod, lambda d, y, a, b: (d, -d * (a / b).apply("trunc"))),
    "pow": Primitive(torch.pow, _pow_slopes),
    "sqrt": Primitive(torch.sqrt, lambda d, y, x: (d / (2 * y),)),
    "exp": Primitive(torch.exp, lambda d, y, x: (d * y,)),
    "expm1": Primitive(torch.expm1, lambda d, y, x: (d * x.apply("exp"),)),
    "log": Primitive(torch.log, lambda d, y, x: (d / x,)),
    "log1p": Primitive(torch.log1p, lambda d, y, x: (d / (x + 1),)),
    "sin": Primitive(torch.sin, lambda d, y, x: (d * x.apply("cos"),)),
    "cos": Primitive(torch.cos, lambda d, y, x: (-d * x.apply("sin"),)),
    "asin": Primitive(torch.asin, lambda d, y, x: (d / (1 - x * x).apply("sqrt"),)),
    "acos": Primitive(torch.acos, lambda d, y, x: (-d / (1 - x * x).apply("sqrt"),)),
    "atan2": Primitive(
        torch.atan2, lambda d, y, a, b: (d * b / (a * a + b * b), -d * a / (a * a + b * b))
    ),
    "erf": Primitive(torch.erf, lambda d, y, x: (d * _ERF_SLOPE * (-x * x).apply("exp"),)),
    "tanh": Primitive(torch.tanh, lambda d, y, x: (d * (1 - y * y),)),
    "sigmoid": Primitive(torch.sigmoid, lambda d, y, x: (d * (y * (1 - y)),)),
    # Torch's default threshold of 20 is visible in float64.
    "softplus": Primitive(
        lambda x: F.softplus(x, threshold=40), lambda d, y, x: (d * x.apply("sigmoid"),)
    ),
    "relu": Primitive(torch.relu, lambda d, y, x: ((y <= 0).select(0, d),)),
    "floor": Primitive(torch.floor),
    "trunc": Primitive(torch.trunc),
    "round": Primitive(torch.round),
    "lt": _test(torch.lt),
    "le": _test(torch.le),
    "eq": _test(torch.eq),
    "ne": _test(torch.ne),
    "select": Primitive(
        lambda c, a, b: torch.where(c != 0, a, b),
        lambda d, y, c, a, b: (None, c.select(d, 0), c.select(0, d)),
    ),
    "flush": Primitive(_flush, lambda d, y, x: (d,)),
    # For noise alone, which has no derivative. The second takes only positive, normal numbers.
    "fma": Primitive(lambda a, b, c: a * b + c),
    "moderate_log": Primitive(torch.log),
    # These change no number.
    "spread": Primitive(lambda x: x, lambda d, y, x: (d,)),
    "detach": Primitive(torch.detach),
    "once": Primitive(lambda x: x, _only_once),
}
