"""A tensor of any shape as a program's value: which unit each of its elements is."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rnn_layer.programs.builder import MOST_RUNS, Value, added
from rnn_layer.programs.tape import Unsupported

MIXES_ROWS = "{}, which mixes rows,"


class Cells(NamedTuple):
    value: Value
    units: np.ndarray  # in the tensor's shape, but with one row
    row_axis: int | None  # None if all rows share the tensor, or there is only one

    def flat(self) -> Value:
        """The units, in the order in which a contiguous tensor holds them."""
        return self.value.take(self.units.ravel().tolist()).spread(self.units.size)

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Cells":
        return self._replace(units=move(self.units))

    def axes(self, dims: Sequence[int] | int | None) -> tuple[int, ...]:
        """Some axes of units, counted from the front. No `dims` stands for all axes."""
        dims = [dims] if isinstance(dims, int) else dims or range(self.units.ndim)
        axes = tuple(sorted(dim % self.units.ndim for dim in dims)) if self.units.ndim else ()
        if self.row_axis in axes:
            raise Unsupported(MIXES_ROWS)
        return axes


def axis_order(shape: Sequence[int]) -> list[int]:
    """The longest axis goes last, so that repeats and sums along the others move long runs."""
    return sorted(range(len(shape)), key=lambda axis: shape[axis])


def laid_out(value: Value, shape: Sequence[int], row_axis: int | None, natural: bool) -> Cells:
    """A value whose units fill `shape`, as in a contiguous tensor or else in `axis_order`."""
    order = list(range(len(shape))) if natural else axis_order(shape)
    units = np.arange(math.prod(shape)).reshape([shape[axis] for axis in order])
    units = units.transpose(np.argsort(order)) if shape else units
    return Cells(value, units if value.width > 1 else np.zeros_like(units), row_axis)


def shared_row_axis(operands: Sequence[Cells], dimensions: int) -> int | None:
    """The row axis of the operands, once they are broadcast to this many dimensions."""
    axes = {c.row_axis + dimensions - c.units.ndim for c in operands if c.row_axis is not None}
    if len(axes) > 1:
        raise Unsupported(MIXES_ROWS)
    return axes.pop() if axes else None


def broadcast(function: Callable[..., Value], operands: Sequence[Cells]) -> Cells:
    """Apply an elementwise function of values."""
    shape = np.broadcast_shapes(*(cells.units.shape for cells in operands))
    row_axis = shared_row_axis(operands, len(shape))
    if row_axis is not None and shape[row_axis] > 1:
        raise Unsupported(MIXES_ROWS)
    order = axis_order(shape)
    values = [
        c.value.take(np.broadcast_to(c.units, shape).transpose(order).ravel().tolist())
        for c in operands
    ]
    return laid_out(function(*values), shape, row_axis, natural=False)


def end_to_end(parts: Sequence[Cells]) -> tuple[Value, list[np.ndarray]]:
    """One value that holds all the parts, and their units in it."""
    starts = np.cumsum([0, *(part.value.width for part in parts)])
    whole = parts[0].value.builder.cat([part.value for part in parts])
    return whole, [part.units + start for part, start in zip(parts, starts, strict=False)]


def concatenate(parts: Sequence[Cells], dim: int) -> Cells:
    row_axis = shared_row_axis(parts, parts[0].units.ndim)
    whole, units = end_to_end(parts)
    (axis,) = Cells(whole, units[0], row_axis).axes(dim)
    if row_axis is not None and any(each.shape[row_axis] > 1 for each in units):
        raise Unsupported(MIXES_ROWS)
    return Cells(whole, np.concatenate(units, axis), row_axis)


def _table(x: Cells, axes: tuple[int, ...]) -> np.ndarray:
    """The units, with the given axes last and made one."""
    table = np.moveaxis(x.units, axes, range(-len(axes), 0))
    return table.reshape(*table.shape[: table.ndim - len(axes)], -1)


def _without(x: Cells, axes: tuple[int, ...]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.units.shape)]


def along(
    x: Cells, axes: tuple[int, ...], function: Callable[[Value], Value], reduces: bool = False
) -> Cells:
    """Apply a function of a whole value to each group of units that lies along these axes."""
    groups = _table(x, axes)
    groups = groups.reshape(-1, groups.shape[-1])
    if len(groups) > MOST_RUNS:
        raise Unsupported(f"{{}} over more than {MOST_RUNS} groups of units")
    whole = x.value.builder.cat([function(x._replace(units=group).flat()) for group in groups])
    if reduces:
        return laid_out(whole, _without(x, axes), x.row_axis, natural=True)
    elements = laid_out(whole, x.units.shape, x.row_axis, natural=True)
    return elements._replace(units=_table(elements, axes).ravel().argsort().reshape(x.units.shape))


def summed(x: Cells, axes: tuple[int, ...]) -> Cells:
    """Each of the axes is left with a size of 1."""
    table, shape = _table(x, axes), _without(x, axes)
    if table.shape[-1] >= min(math.prod(shape), MOST_RUNS):
        return along(x, axes, Value.reduce, reduces=True)
    terms = [x._replace(units=table[..., k].reshape(shape)) for k in range(table.shape[-1])]
    return broadcast(lambda *values: added(values), terms)


def squeezed(x: Cells, axes: tuple[int, ...]) -> Cells:
    row_axis = x.row_axis and x.row_axis - sum(axis < x.row_axis for axis in axes)
    return Cells(x.value, x.units.squeeze(axes), row_axis)
