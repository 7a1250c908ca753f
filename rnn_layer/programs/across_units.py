"""Torch's operators that move or combine a row's units, by their names in ATen."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnn_layer.programs import cells
from rnn_layer.programs.builder import Value
from rnn_layer.programs.cells import MIXES_ROWS, Cells, broadcast, summed
from rnn_layer.programs.operators import ELEMENTWISE
from rnn_layer.programs.tape import Unsupported

Axes = tuple[int, ...]


def _each(function: Callable[..., Value], *operands: Cells) -> Cells:
    return broadcast(function, operands)


def _reduction(function: Callable[..., Cells]) -> Callable[..., Cells]:
    def reduce(x: Cells, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Cells:
        result = function(x, x.axes(dim))
        return result if keepdim else cells.squeezed(result, x.axes(dim))

    return reduce


def _count(x: Cells, axes: Axes) -> int:
    return math.prod(x.units.shape[axis] for axis in axes)


def _mean(x: Cells, axes: Axes) -> Cells:
    return _each(lambda total: total / _count(x, axes), summed(x, axes))


def _max(x: Cells, axes: Axes) -> Cells:
    return cells.along(x, axes, lambda value: value.reduce("max"), reduces=True)


def _min(x: Cells, axes: Axes) -> Cells:
    return _each(operator.neg, _max(_each(operator.neg, x), axes))


def _root(x: Value, order: float = 2) -> Value:
    """With a slope of zero at zero, as torch gives a norm."""
    is_zero = x.apply("eq", 0)
    return is_zero.select(0, ELEMENTWISE["pow"](is_zero.select(1, x), _exponent(x, 1 / order)))


def _exponent(x: Value, exponent: float) -> Any:
    return exponent if exponent in (0.5, 1, 2) else x.builder.value(exponent)


def _norm(x: Cells, ord: float = 2, *args: Any, **kwargs: Any) -> Cells:
    if not ord >= 1:
        raise Unsupported(f"{{}} of order {ord}")

    def norm(x: Cells, axes: Axes) -> Cells:
        sizes = x if ord == 2 else _each(lambda v: v.apply("abs"), x)
        if ord == math.inf:
            return _max(sizes, axes)
        powers = _each(lambda v: ELEMENTWISE["pow"](v, _exponent(v, ord)), sizes)
        return _each(lambda total: _root(total, ord), summed(powers, axes))

    return _reduction(norm)(x, *args, **kwargs)


def _centred(x: Cells, axes: Axes) -> Cells:
    return _each(operator.sub, x, _mean(x, axes))


def _var(
    x: Cells, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> Cells:
    def var(x: Cells, axes: Axes) -> Cells:
        freedom = max(0, _count(x, axes) - (1 if correction is None else correction))
        return _each(lambda s: s / freedom, summed(_each(lambda d: d * d, _centred(x, axes)), axes))

    return _reduction(var)(x, dim, keepdim)


def _layer_norm(x: Cells, shape: Sequence[int], weight: Any, bias: Any, eps: Cells) -> Cells:
    axes = x.axes(range(-len(shape), 0))
    centred = _centred(x, axes)
    variance = _mean(_each(lambda d: d * d, centred), axes)
    x = _each(lambda d, v, eps: d * (1 / (v + eps).apply("sqrt")), centred, variance, eps)
    x = x if weight is None else _each(operator.mul, x, weight)
    return x if bias is None else _each(operator.add, x, bias)


def _softmax(function: Callable[[Value, int], Value]) -> Callable[..., Cells]:
    return lambda x, dim, half_to_float: cells.along(x, x.axes(dim), lambda v: function(v, -1))


def _logsumexp(x: Cells, axes: Axes) -> Cells:
    def of_one(value: Value) -> Value:
        peak, _, total = value.exponentials()
        return peak.apply("abs").apply("eq", math.inf).select(peak, peak + total.apply("log"))

    return cells.along(x, axes, of_one, reduces=True)


def _glu(x: Cells, dim: int = -1) -> Cells:
    halves = [x._replace(units=half) for half in np.split(x.units, 2, *x.axes(dim))]
    return _each(lambda value, gate: value * gate.apply("sigmoid"), *halves)


def _stack(parts: Sequence[Cells], dim: int = 0) -> Cells:
    dim %= parts[0].units.ndim + 1

    def unsqueezed(x: Cells) -> Cells:
        row_axis = None if x.row_axis is None else x.row_axis + (x.row_axis >= dim)
        return Cells(x.value, np.expand_dims(x.units, dim), row_axis)

    return cells.concatenate(list(map(unsqueezed, parts)), dim)


def _roll(x: Cells, shifts: Sequence[int], dims: Sequence[int] = ()) -> Cells:
    x.axes(dims)
    return x.moved(lambda units: np.roll(units, shifts, tuple(dims) or None))


def _repeat(x: Cells, repeats: Sequence[int]) -> Cells:
    row_axis = cells.shared_row_axis([x], len(repeats))
    if row_axis is not None and repeats[row_axis] > 1:
        raise Unsupported(MIXES_ROWS)
    return Cells(x.value, np.tile(x.units, repeats), row_axis)


ACROSS_UNITS: dict[str, Callable[..., Cells]] = {
    "sum": _reduction(summed),
    "mean": _reduction(_mean),
    "amax": _reduction(_max),
    "amin": _reduction(_min),
    "logsumexp": _reduction(_logsumexp),
    "linalg_vector_norm": _norm,
    "var": _var,
    "std": lambda *args, **kwargs: _each(_root, _var(*args, **kwargs)),
    "native_layer_norm": _layer_norm,
    "_softmax": _softmax(Value.softmax),
    "_log_softmax": _softmax(Value.log_softmax),
    "glu": _glu,
    "cat": lambda parts, dim=0: cells.concatenate(parts, dim),
    "stack": _stack,
    "flip": lambda x, dims: x.moved(lambda units: np.flip(units, x.axes(dims))),
    "roll": _roll,
    "repeat": _repeat,
}
