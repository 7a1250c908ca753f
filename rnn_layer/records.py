"""A call is a NamedTuple whose annotations give each tensor's axes.

Operator schemas, the axes that vmap joins and the spans of a window all follow from that. A field
is a tensor or None, a tuple of tensors, another such record, or an option.
"""

import functools
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

from torch import Tensor

Record = TypeVar("Record", bound=tuple)


class Axes(NamedTuple):
    """A tensor's leading axes: T for time, B for rows, N for both as one, or none if it is shared.

    "b" is a tensor that broadcasts to (B, units).
    """

    letters: str


class Field(NamedTuple):
    name: str
    kind: Any  # a record's class, or a type as an operator's schema spells it
    axes: Axes | None


_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    tuple[Tensor, ...]: "Tensor[]",
    bool: "bool",
    int: "int",
    int | None: "int?",
    float: "float",
    str: "str",
}


@functools.cache
def fields(record: Any) -> tuple[Field, ...]:
    found = []
    for name, hint in typing.get_type_hints(record, include_extras=True).items():
        kind, axes = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint, None)
        kind = _SCHEMA_TYPES.get(kind, kind)
        if isinstance(kind, str) and kind.startswith("Tensor") and axes is None:
            raise TypeError(f"{record.__name__}.{name} is a tensor, so it needs Axes")
        found.append(Field(name, kind, axes))
    return tuple(found)


def schema(record: Any, prefix: str = "") -> list[str]:
    """The parameters of an operator that takes a record's `arguments`."""
    return [
        parameter
        for name, kind, _ in fields(record)
        for parameter in (
            [f"{kind} {prefix}{name}"] if isinstance(kind, str) else schema(kind, f"{name}_")
        )
    ]


def arguments(record: tuple[Any, ...], filler: Any = None) -> list[Any]:
    """Each list ends with the filler, because AOTInductor turns an empty one into None."""
    found = []
    for value in record:
        if not isinstance(value, tuple):
            found.append(value)
        else:
            found += [[*value, filler]] if type(value) is tuple else arguments(value, filler)
    return found


def from_arguments(record: type[Record], values: Iterable[Any]) -> Record:
    """It takes from an iterator no more than it needs."""
    rest = iter(values)

    def take(kind: Any) -> Any:
        if not isinstance(kind, str):
            return from_arguments(kind, rest)
        value = next(rest)
        return tuple(value[:-1]) if kind == "Tensor[]" else value

    return record(*(take(field.kind) for field in fields(record)))


def leaves(record: tuple[Any, ...]) -> list[Any]:
    """Every tensor and option, in order."""
    found = []
    for value in record:
        if isinstance(value, tuple):
            found += leaves(value)
        else:
            found.append(value)
    return found


def refilled(record: Record, values: Iterator[Any]) -> Record:
    """A record of the same build, with other `leaves`."""
    parts = [refilled(v, values) if isinstance(v, tuple) else next(values) for v in record]
    return tuple.__new__(record.__class__, parts)


def leaf_axes(record: tuple[Any, ...]) -> list[Axes | None]:
    """For each of the `leaves`."""
    found = []
    for value, (_, kind, axes) in zip(record, fields(type(record)), strict=True):
        if isinstance(kind, str):
            found += [axes] * (len(value) if kind == "Tensor[]" else 1)
        else:
            found += leaf_axes(value)
    return found


def mapped(record: Record, change: Callable[[Tensor, Axes], Tensor]) -> Record:
    pairs = zip(leaves(record), leaf_axes(record), strict=True)
    return refilled(record, (v if a is None or v is None else change(v, a) for v, a in pairs))


def sliced(record: Record, letter: str, span: slice) -> Record:
    """The record, for a span of the tensors whose first axis is `letter`."""
    return mapped(record, lambda v, axes: v[span] if axes.letters.startswith(letter) else v)
