"""A program: one time step, as products with fixed matrices and work on the units between them.

Every value has a number of units, its width, for each row. Rows never meet. A value of width 1
combines with any other, as if it were repeated.

    op                          arguments    detail
    carry, sequence, constant                which of the loop's inputs of that kind
    literal                                  the number, as text
    uniform                                  where its counters start: see `noise`
    one_hot                                  (1 at the unit that the row's key names)
    product                     x            the matrix, and whether it is transposed
    slice                       x            its first unit
    cat                         parts
    gather, scatter             x            for each unit, where it comes from or is added to
    sum, max                    x
    function                    see `Builder.function`
    those of `primitives`       operands
"""

import functools
import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

INPUTS = "carry", "sequence", "constant"


class Node(NamedTuple):
    op: str
    width: int
    arguments: tuple[int, ...] = ()  # earlier nodes
    detail: Any = None


class Program:
    """`parse` makes each only once, so that what follows from it is cheap to look up."""

    def __init__(self, text: str) -> None:
        nodes, carries, outputs, totals = _frozen(json.loads(text))
        self.text = text  # the form in which it passes through PyTorch's operators
        self.nodes = tuple(Node(*node) for node in nodes)
        self.carries: tuple[int, ...] = carries  # what each carry becomes
        self.outputs: tuple[int, ...] = outputs  # stacked over time
        self.totals: tuple[int, ...] = totals  # summed over time
        self.draws = any(node.op == "uniform" for node in self.nodes)
        self.reads_keys = self.draws or any(node.op == "one_hot" for node in self.nodes)

    def widths(self, nodes: Iterable[int]) -> list[int]:
        return [self.nodes[i].width for i in nodes]

    def with_outputs(self, outputs: Sequence[int]) -> "Program":
        return make(self.nodes, self.carries, outputs, self.totals)


parse = functools.lru_cache(4096)(Program)


def make(
    nodes: Sequence[Node], carries: Sequence[int], outputs: Sequence[int], totals: Sequence[int]
) -> Program:
    return parse(json.dumps([nodes, carries, outputs, totals], separators=(",", ":")))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def ancestors(
    nodes: Sequence[Node], roots: Iterable[int], given: Collection[int] = ()
) -> list[int]:
    """The roots and all that they are computed from, in order, not looking behind `given`."""
    found, pending = set(), list(roots)
    while pending:
        if (i := pending.pop()) not in found:
            found.add(i)
            pending += () if i in given else nodes[i].arguments
    return sorted(found)


def descendants(nodes: Sequence[Node], roots: Iterable[int]) -> set[int]:
    """The roots and all that is computed from them."""
    found = set(roots)
    for i, node in enumerate(nodes):
        if not found.isdisjoint(node.arguments):
            found.add(i)
    return found
