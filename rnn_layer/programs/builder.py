"""Write a program by computing with stand-ins for its values."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rnn_layer.programs.operators import ELEMENTWISE
from rnn_layer.programs.primitives import PRIMITIVES
from rnn_layer.programs.program import Node, Program, ancestors, descendants, make

MOST_RUNS = 64  # of neighbouring units; `take` moves more than these one unit at a time


class Named(NamedTuple):
    """A program, with the names that its author gave to what it reads and writes."""

    program: Program
    sequences: tuple[Any, ...]
    constants: tuple[Any, ...]
    matrices: tuple[Any, ...]
    outputs: dict[Any, int]
    totals: dict[Any, int]


class Matrix(NamedTuple):
    name: Hashable
    shape: tuple[int, int]
    transposed: bool = False

    @property
    def T(self) -> "Matrix":
        return Matrix(self.name, self.shape[::-1], not self.transposed)


def _operator(op: str, swapped: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        return self.builder.apply(op, *((other, self) if swapped else (self, other)))

    return apply


class Value:
    """A node, on which plain torch code runs as it would on a tensor (B, width)."""

    def __init__(self, builder: "Builder", index: int) -> None:
        self.builder, self.index, self.node = builder, index, builder.nodes[index]
        self.width = self.node.width

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: value for name, value in (kwargs or {}).items() if name != "inplace"}
        return ELEMENTWISE[function.__name__](*args, **options)

    def apply(self, op: str, *others: "Value | float") -> "Value":
        return self.builder.apply(op, self, *others)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __matmul__(self, matrix: Matrix) -> "Value":
        depth, width = matrix.shape
        detail = matrix.name, matrix.transposed
        return self.builder.add("product", width, [self.spread(depth)], detail)

    def select(self, yes: "Value | float", no: "Value | float") -> "Value":
        return self.apply("select", yes, no)

    def spread(self, width: int) -> "Value":
        return self if self.width == width else self.builder.add("spread", width, [self])

    def reduce(self, op: str = "sum") -> "Value":
        return self if self.width == 1 else self.builder.add(op, 1, [self])

    def exponentials(self) -> tuple["Value", "Value", "Value"]:
        """The largest unit, the exponentials of the units less that, and their sum."""
        peak = self.apply("detach").reduce("max")
        exps = (self - peak).apply("exp")
        return peak, exps, exps.reduce()

    # As a tensor's, along the units. `ids` are the loop's keys.

    def sum(self, dim: int, keepdim: bool) -> "Value":
        return self.reduce()

    def softmax(self, dim: int) -> "Value":
        _, exps, total = self.exponentials()
        return exps * (1 / total)

    def log_softmax(self, dim: int) -> "Value":
        peak, _, total = self.exponentials()
        return self - peak - total.apply("log")

    def gather(self, dim: int, ids: Any) -> "Value":
        return self.builder.add("one_hot", self.width).select(self, 0).reduce()

    def scatter_add(self, dim: int, ids: Any, values: "Value") -> "Value":
        return self + self.builder.add("one_hot", self.width).select(values, 0)

    def slice(self, start: int, width: int) -> "Value":
        if width == self.width:
            return self
        parts = [Value(self.builder, i) for i in self.node.arguments]
        if self.node.op == "slice":
            return parts[0].slice(self.node.detail + start, width)
        if self.node.op == "spread":
            return parts[0].spread(width)
        if self.node.op != "cat":
            return self.builder.add("slice", width, [self], start)
        pieces = []
        for part in parts:
            first, last = max(start, 0), min(start + width, part.width)
            pieces += [part.slice(first, last - first)] if first < last else []
            start -= part.width
        return self.builder.cat(pieces)

    def take(self, units: Sequence[int]) -> "Value":
        """These units, in this order; or one, if they are all the same."""
        if min(units) == max(units):
            return self.slice(units[0], 1)
        runs = [[units[0], 1, 1]]  # the first unit, the step and the count
        for unit in units[1:]:
            first, step, count = runs[-1]
            step = unit - first if count == 1 and unit - first in (0, 1) else step
            if unit == first + step * count:
                runs[-1] = [first, step, count + 1]
            else:
                runs.append([unit, 1, 1])
        if len(runs) > MOST_RUNS:
            return self.builder.add("gather", len(units), [self], tuple(units))
        return self.builder.cat(
            [self.slice(first, count if step else 1).spread(count) for first, step, count in runs]
        )


class Builder:
    """Until `finish`, inputs and matrices go by any names."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._places: dict[Node, int] = {}
        self._counters = 0

    def add(
        self, op: str, width: int, arguments: Iterable[Value] = (), detail: Any = None
    ) -> Value:
        node = Node(op, width, tuple(value.index for value in arguments), detail)
        if node not in self._places:
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
        return Value(self, self._places[node])

    def input(self, kind: str, name: Hashable, width: int) -> Value:
        """A carry's name is its place among the carries."""
        return self.add(kind, width, (), name)

    def value(self, value: Value | float) -> Value:
        return value if isinstance(value, Value) else self.add("literal", 1, (), repr(float(value)))

    def apply(self, op: str, *operands: Value | float) -> Value:
        values = [self.value(operand) for operand in operands]
        return self.add(op, max(value.width for value in values), values)

    def cat(self, parts: Sequence[Value]) -> Value:
        return parts[0] if len(parts) == 1 else self.add("cat", sum(p.width for p in parts), parts)

    def uniform(self, width: int) -> Value:
        """Fresh random numbers between 0 and 1."""
        self._counters += width
        return self.add("uniform", width, (), self._counters - width)

    def hole(self, width: int) -> Value:
        """A value that `substitute` will give."""
        return self.add("hole", width, (), ~len(self.nodes))  # unlike those that `replay` brings

    def function(
        self, value: Value, result: Value, grad: Value, pairs: Sequence[tuple[Value, Value]]
    ) -> Value:
        """`value`, with the derivative that a user's `autograd.Function` gives it.

        Each pair is an input and its gradient, in terms of the holes `result` and `grad`.
        """
        flat = [each for pair in pairs for each in pair]
        return self.add("function", value.width, [value, result, grad, *flat])

    def substitute(self, value: Value, holes: Mapping[int, Value]) -> Value:
        changed, values = descendants(self.nodes, holes), dict(holes)
        for i in ancestors(self.nodes, [value.index]):
            op, width, arguments, detail = self.nodes[i]
            if i not in changed:
                values[i] = Value(self, i)
            elif i not in holes:
                values[i] = self.add(op, width, [values[a] for a in arguments], detail)
        return values[value.index]

    def replay(
        self, program: Program, replace: Callable[[int, Node, list[Value]], Value | None]
    ) -> list[Value]:
        """Add each of a program's nodes, or what `replace(index, node, arguments)` gives for it."""
        values: list[Value] = []
        for i, node in enumerate(program.nodes):
            arguments = [values[a] for a in node.arguments]
            values.append(
                replace(i, node, arguments) or self.add(node.op, node.width, arguments, node.detail)
            )
            if node.op == "uniform":
                self._counters = max(self._counters, node.detail + node.width)
        return values

    def finish(
        self,
        carries: Sequence[Value],
        outputs: Mapping[Any, Value],
        totals: Mapping[Any, Value] | None = None,
        merges: bool = True,
    ) -> Named:
        """Drop what is not needed, and number the rest. Equal results share a place if `merges`."""
        groups = list(carries), list(outputs.values()), list((totals or {}).values())
        live = ancestors(self.nodes, [value.index for group in groups for value in group])
        places = {old: new for new, old in enumerate(live)}
        names: dict[str, dict[Any, int]] = {"sequence": {}, "constant": {}, "product": {}}
        nodes: list[Node] = []
        for op, width, arguments, detail in (self.nodes[i] for i in live):
            if op == "product":
                detail = names[op].setdefault(detail[0], len(names[op])), detail[1]
            elif op in names:
                detail = names[op].setdefault(detail, len(names[op]))
            elif op == "hole":
                detail = len(nodes)
            nodes.append(Node(op, width, tuple(places[a] for a in arguments), detail))

        following, stacked, summed = ([places[value.index] for value in group] for group in groups)
        results, labels = [], []
        for keys, found in (outputs, stacked), (totals or {}, summed):
            results.append(list(dict.fromkeys(found)) if merges else found)
            positions = map(results[-1].index, found) if merges else range(len(found))
            labels.append(dict(zip(keys, positions, strict=True)))
        program = make(nodes, following, *results)
        sequences, constants, matrices = map(tuple, names.values())
        return Named(program, sequences, constants, matrices, *labels)


def added(values: Iterable[Value]) -> Value:
    return functools.reduce(Value.__add__, values)


def flush(x: Any) -> Any:
    """Make negligible numbers zero, in a tensor or a value. Its slope is 1 throughout."""
    return x.apply("flush") if isinstance(x, Value) else PRIMITIVES["flush"].run(x)
