"""Cut a program into what runs around the time loop, and the stages that run inside it."""

import collections
import functools
from math import inf
from typing import Any, NamedTuple

from rnn_layer.programs.builder import Builder, Named, Value
from rnn_layer.programs.primitives import PRIMITIVES
from rnn_layer.programs.program import INPUTS, Node, Program, ancestors, descendants


class Inner(NamedTuple):
    """What is left for the time loop. Its inputs are named by their places in the whole program.

    A sequence named ("product", k, detail) or ("uniform", start, width) is made beforehand, and a
    constant named (k, start, width) is a slice.
    """

    named: Named
    afterwards: tuple[Any, ...]  # for each output, the detail of a product still to be taken
    is_whole: bool  # its outputs are the whole program's


@functools.lru_cache(1024)
def inner(program: Program, largest_matrix: float, is_plain: bool = False) -> Inner:
    """Leave out what only serves derivatives, and the larger products that need no time loop.

    Those are products of an input sequence, and products that are only outputs. `is_plain` also
    leaves out noise and slices of constants.
    """
    builder, nodes = Builder(), program.nodes

    def is_large(node: Node) -> bool:
        return node.op == "product" and nodes[node.arguments[0]].width * node.width > largest_matrix

    def replace(i: int, node: Node, arguments: list[Value]) -> Value | None:
        if node.op in ("function", "detach", "once"):
            return arguments[0].spread(node.width)
        if node.op == "uniform" and is_plain:
            return builder.input("sequence", ("uniform", node.detail, node.width), node.width)
        if node.op == "slice" and is_plain and arguments[0].node.op == "constant":
            name = arguments[0].node.detail, node.detail, node.width
            return builder.input("constant", name, node.width)
        source = arguments[0].node if is_large(node) else None
        if source and source.op == "sequence" and isinstance(source.detail, int):
            return builder.input("sequence", ("product", source.detail, node.detail), node.width)
        return None

    values = builder.replay(program, replace)
    read = {*program.carries, *program.totals, *(a for node in nodes for a in node.arguments)}
    outputs, afterwards = {}, []
    for k, i in enumerate(program.outputs):
        waits = is_large(nodes[i]) and values[i].node.op == "product" and i not in read
        outputs[k] = values[nodes[i].arguments[0] if waits else i]
        afterwards.append(nodes[i].detail if waits else None)
    carries, totals = [values[i] for i in program.carries], [values[i] for i in program.totals]
    is_whole = not any(afterwards)
    named = builder.finish(carries, outputs, dict(enumerate(totals)), merges=not is_whole)
    return Inner(named, tuple(afterwards), is_whole)


class Slot(NamedTuple):
    """Where a value lies in memory."""

    area: str  # one of INPUTS, "output", "total", "next" for a new carry, or "home"
    number: int  # which of that kind; for a home, its node
    offset: int = 0


class Transfer(NamedTuple):
    """A product, a gather or a scatter: it reads a whole row to write any of its units."""

    node: int
    source: Slot
    target: Slot


class Sweep(NamedTuple):
    """One pass along the units, with everything between its loads and stores in registers."""

    width: int
    loads: dict[int, Slot]
    nodes: list[int]
    stores: list[tuple[int, Slot]]


MOST_LANES = 16  # of any processor's vector
_TRANSFERS, _REDUCTIONS = ("product", "gather", "scatter"), ("sum", "max")
_CHEAP = "add", "sub", "mul", "neg", "select", "one_hot", "spread", "relu"


def _in_registers(node: Node) -> bool:
    return node.op in PRIMITIVES or node.op in ("literal", "uniform", "one_hot")


def levels(nodes: tuple[Node, ...]) -> list[int]:
    """The first round in which a sweep can read each value. A round's transfers come first."""
    found: list[int] = []
    for node in nodes:
        level = max((found[a] for a in node.arguments), default=0)
        needs_memory = node.op in (*_TRANSFERS, "slice") and _in_registers(nodes[node.arguments[0]])
        found.append(level + (needs_memory or node.op in (*_REDUCTIONS, "cat")))
    return found


def _is_worth_storing(nodes: tuple[Node, ...], i: int, given: set[int]) -> bool:
    """Or else a later sweep computes it again."""
    behind = [a for a in ancestors(nodes, [i], given) if nodes[a].width > 1]
    loads = [a for a in behind if a in given and nodes[a].op != "constant"]
    is_dear = any(nodes[a].op not in _CHEAP for a in behind if a not in given)
    return nodes[i].width > 1 and (is_dear or len(loads) > 1)


def stages(program: Program) -> list[Transfer | Sweep]:
    """The stages of a program that `inner` has left, in order."""
    nodes, rounds = program.nodes, levels(program.nodes)
    targets = collections.defaultdict(list)
    for area, group in ("next", program.carries), ("output", program.outputs):
        for k, i in enumerate(group):
            targets[i].append(Slot(area, k))
    slots: dict[int, Slot] = {}
    stores = collections.defaultdict(list)  # for each round and width

    def store(i: int, target: Slot) -> None:
        swept = nodes[i].arguments[0] if nodes[i].op in _REDUCTIONS and target == slots[i] else i
        stores[rounds[swept], nodes[swept].width].append((i, target))

    def slot(i: int) -> Slot:
        """Give the value a place in memory: if possible, one that it must be written to anyway."""
        if i in slots:
            return slots[i]
        op, width, arguments, detail = nodes[i]
        if op in INPUTS:
            slots[i] = Slot(op, detail)
        elif op == "slice":
            whole = slot(arguments[0])
            slots[i] = whole._replace(offset=whole.offset + detail)
        else:
            # A product writes whole vectors, for which an output may have no room.
            fits = op != "product" or width % MOST_LANES == 0
            places = [t for t in targets[i] if t.area == "next" or fits]
            target = slots[i] = places[0] if places else Slot("home", i)
            targets[i] = [t for t in targets[i] if t != target]
            if op == "cat":
                for part in arguments:
                    store(part, target)
                    target = target._replace(offset=target.offset + nodes[part].width)
            elif op in _TRANSFERS:
                slot(arguments[0])
            else:
                store(i, target)
        return slots[i]

    for i, node in enumerate(nodes):
        if not _in_registers(node):
            slot(i)
    for i, places in list(targets.items()):
        for target in places:
            store(i, target)
            slots.setdefault(i, target)
    for k, i in enumerate(program.totals):
        store(i, Slot("total", k))

    found: list[Transfer | Sweep] = []
    swept_by: dict[int, Sweep] = {}
    for level in range(max(rounds, default=0) + 1):
        for i, node in enumerate(nodes):
            if node.op in _TRANSFERS and rounds[i] == level:
                found.append(Transfer(i, slots[node.arguments[0]], slots[i]))
        for width in sorted(width for when, width in stores if when == level):
            sweep = Sweep(width, {}, [], stores[level, width])
            written = [i for i, target in sweep.stores if target == slots.get(i)]
            given = {i for i, node in enumerate(nodes) if not _in_registers(node)} | set(swept_by)
            given -= {i for i in written if nodes[i].op in _REDUCTIONS}
            for i in ancestors(nodes, (i for i, _ in sweep.stores), given):
                if i in swept_by and i not in slots:
                    slots[i] = Slot("home", i)
                    swept_by[i].stores.append((i, slots[i]))
                if i in given:
                    sweep.loads[i] = slots[i]
                else:
                    sweep.nodes.append(i)
            swept_by |= {i: sweep for i in sweep.nodes if _is_worth_storing(nodes, i, given)}
            found.append(sweep)
    return found


def serves_only_carries(program: Program, node: int) -> bool:
    return descendants(program.nodes, [node]).isdisjoint((*program.outputs, *program.totals))


def overwrites(program: Program, found: list[Transfer | Sweep]) -> dict[int, int]:
    """For some outputs, a sequence whose memory they may take, since it is read before."""
    last_read: dict[int, float] = {}
    written = {}
    for place, stage in enumerate(found):
        read = {stage.node: stage.source} if isinstance(stage, Transfer) else stage.loads
        for i, slot in read.items():
            if slot.area == "sequence":  # only unit by unit, since threads may split the units
                in_step = program.nodes[i].op == "sequence" and program.nodes[i].width == getattr(
                    stage, "width", 0
                )
                last_read[slot.number] = max(
                    last_read.get(slot.number, 0), place if in_step else inf
                )
        for i, slot in () if isinstance(stage, Transfer) else stage.stores:
            if slot.area == "output" and i == program.outputs[slot.number]:
                written[slot.number] = place, program.nodes[i].width
    widths = {node.detail: node.width for node in program.nodes if node.op == "sequence"}
    pairs: dict[int, int] = {}
    for k, (place, width) in written.items():
        for sequence, last in last_read.items():
            if last <= place and widths[sequence] == width > 1 and sequence not in pairs.values():
                pairs.setdefault(k, sequence)
    return pairs
