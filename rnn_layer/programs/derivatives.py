"""The derivative of a scan, in either mode, is a scan of the step's derivative.

The forward program first keeps, as further outputs, what cannot be cheaply computed again. The
derivatives read those and have no other tie to it, so they can be differentiated in their turn.

Inputs and results of the forward program go by names such as ("sequence", 0) or ("total", 1).
"""

import collections
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from rnn_layer.programs.builder import Builder, Matrix, Named, Value, added
from rnn_layer.programs.primitives import PRIMITIVES
from rnn_layer.programs.program import INPUTS, Node, Program, ancestors

Name = tuple[str, int]
Pieces = list[tuple[int, Value]]  # terms of a gradient, each with the unit at which it begins

_cached = functools.lru_cache(1024)


def _sources(node: Node) -> Sequence[int]:
    """The arguments that pass a derivative on."""
    if node.op == "function":
        return node.arguments[3::2]
    if node.op in PRIMITIVES and PRIMITIVES[node.op].times_slopes is None:
        return ()
    return node.arguments[node.op == "select" :]


def _active(program: Program, wanted: Collection[Name]) -> set[int]:
    """The nodes that, at some step, vary with the wanted inputs."""
    nodes, found, count = program.nodes, set[int](), -1
    while count < len(found):
        count = len(found)
        for i, node in enumerate(nodes):
            if (
                (node.op in INPUTS and (node.op, node.detail) in wanted)
                or (node.op == "carry" and program.carries[node.detail] in found)
                or (node.op == "product" and ("matrix", node.detail[0]) in wanted)
                or not found.isdisjoint(_sources(node))
            ):
                found.add(i)
    return found - _templates(nodes)


def _templates(nodes: Sequence[Node]) -> set[int]:
    """The nodes that only spell out a function's backward."""
    found: set[int] = set()
    for i, node in enumerate(nodes):
        if node.op == "hole" or (node.op != "function" and found.intersection(node.arguments)):
            found.add(i)
    return found


def _matrix(node: Node, depth: int, name: Any = None) -> Matrix:
    return Matrix(name or ("matrix", node.detail[0]), (depth, node.width), node.detail[1])


def _pull_back(node: Node, grad: Value, y: Value, xs: list[Value]) -> Pieces:
    """What the gradient of one node gives to each of its `_sources`."""
    builder = grad.builder
    if node.op == "slice":
        return [(node.detail, grad)]
    if node.op == "cat":
        starts = itertools.accumulate((x.width for x in xs), initial=0)
        terms = [grad.slice(start, x.width) for start, x in zip(starts, xs, strict=False)]
    elif node.op in ("gather", "scatter"):
        other = "scatter" if node.op == "gather" else "gather"
        terms = [builder.add(other, xs[0].width, [grad], node.detail)]
    elif node.op == "product":
        terms = [grad @ _matrix(node, xs[0].width).T]
    elif node.op == "sum":
        terms = [grad.spread(xs[0].width)]
    elif node.op == "max":
        terms = [grad * _share_of_maximum(xs[0], y)]
    elif node.op == "function":
        holes = {xs[1].index: y, xs[2].index: grad}
        terms = [builder.substitute(template, holes) for template in xs[4::2]]
    else:
        times_slopes = PRIMITIVES[node.op].times_slopes
        terms = [t for t in times_slopes(grad, y, *xs) if t is not None] if times_slopes else []
    return [(0, term) for term in terms]


def _push_forward(node: Node, dots: list[Value | None], y: Value, xs: list[Value]) -> list[Value]:
    """The terms of one node's tangent, from those of its arguments."""
    builder = y.builder
    if node.op == "function":
        raise NotImplementedError("a step's autograd.Function has no forward mode in the kernels")
    if node.op in PRIMITIVES:
        times_slopes: Any = PRIMITIVES[node.op].times_slopes
        terms = [times_slopes(dot, y, *xs)[k] for k, dot in enumerate(dots) if dot]
        return [term for term in terms if term]
    if not any(dots):
        return []
    filled = [(dot or builder.value(0)).spread(x.width) for dot, x in zip(dots, xs, strict=True)]
    if node.op == "product":
        return [filled[0] @ _matrix(node, xs[0].width)]
    if node.op == "max":
        return [(filled[0] * _share_of_maximum(xs[0], y)).reduce()]
    return [builder.add(node.op, node.width, filled, node.detail)]  # the rest are linear


def _share_of_maximum(x: Value, maximum: Value) -> Value:
    ties = x.apply("eq", maximum)
    return ties / ties.reduce()


def _merged(pieces: Pieces, width: int) -> Value:
    """Add up a gradient's terms. A value of width 1 was repeated, so its terms are summed."""
    if width == 1:
        return added(term.reduce() for _, term in pieces)
    builder = pieces[0][1].builder
    edges = {0, width, *(edge for at, term in pieces for edge in (at, at + term.width))}
    parts = []
    for start, stop in itertools.pairwise(sorted(edges)):
        terms = [
            t.slice(start - at, stop - start) for at, t in pieces if at <= start < at + t.width
        ]
        parts.append(added(terms) if terms else builder.value(0).spread(stop - start))
    return builder.cat(parts)


def _forward_values(builder: Builder, program: Program, kept: Collection[int]) -> list[Value]:
    """The forward program's values, from its inputs and from those of its outputs in `kept`."""

    def replace(i: int, node: Node, arguments: list[Value]) -> Value | None:
        if node.op in ("sequence", "constant"):
            return builder.input(node.op, (node.op, node.detail), node.width)
        if i in kept:
            return builder.input("sequence", ("output", program.outputs.index(i)), node.width)
        if node.op == "product":
            return arguments[0] @ _matrix(node, arguments[0].width)
        return None

    return builder.replay(program, replace)


def _read_by_derivatives(program: Program, wanted: frozenset[Name]) -> tuple[set[int], set[int]]:
    """The nodes whose values a derivative reads, and those that it must find in memory."""
    builder, nodes = Builder(), program.nodes
    values = _forward_values(builder, program, ())
    originals = {value.index: i for i, value in enumerate(values)}
    active, terms, whole = _active(program, wanted), [], set()
    for i in active:
        node = nodes[i]
        if node.op == "product" and ("matrix", node.detail[0]) in wanted:
            whole.add(node.arguments[0])
        if node.op not in INPUTS:
            xs = [values[a] for a in node.arguments]
            pulled = _pull_back(node, builder.hole(node.width), values[i], xs)
            pairs = zip(_sources(node), pulled, strict=True)
            terms += [term.index for source, (_, term) in pairs if source in active]
    reached = ancestors(builder.nodes, terms, originals)
    return {originals[i] for i in reached if i in originals}, whole


@_cached
def keeping(program: Program, wanted: frozenset[Name]) -> Program:
    """The program, with further outputs for its derivatives with respect to the wanted inputs."""
    nodes, kept = program.nodes, list(program.outputs)
    read, whole = _read_by_derivatives(program, wanted)
    for i in sorted(read | whole):
        behind = (nodes[a].op for a in ancestors(nodes, [i], kept) if a not in kept)
        dear = not {"carry", "product", "sum", "max"}.isdisjoint(behind)
        if i not in kept and (dear or (i in whole and nodes[i].op != "sequence")):
            kept.append(i)
    return program.with_outputs(kept)


@_cached
def read_results(program: Program, wanted: frozenset[Name]) -> frozenset[Name]:
    """The sequences and outputs that some backward pass could read."""
    named = backward(program, wanted, frozenset(results(program)))
    operands = (name[1] for name in named.outputs if name[0] == "matrix")
    return frozenset([*named.sequences, *(operand for _, _, operand in operands)])


@_cached
def results(program: Program) -> dict[Name, int]:
    """The node of each result, in the order in which a loop returns them."""
    groups = {"carry": program.carries, "output": program.outputs, "total": program.totals}
    return {(kind, k): i for kind, group in groups.items() for k, i in enumerate(group)}


def _operand_name(program: Program, i: int) -> Name:
    node = program.nodes[i]
    return (
        ("sequence", node.detail) if node.op == "sequence" else ("output", program.outputs.index(i))
    )


def _reached(program: Program, active: set[int], roots: Iterable[int]) -> set[int]:
    """The active nodes that get a gradient at some step."""
    found, pending = set(), list(roots)
    while pending:
        if (i := pending.pop()) in active and i not in found:
            node = program.nodes[i]
            found.add(i)
            pending += _sources(node)
            pending += [program.carries[node.detail]] if node.op == "carry" else []
    return found


@_cached
def backward(
    program: Program, wanted: frozenset[Name], given: frozenset[Name], observed: bool = False
) -> Named:
    """Backpropagation through one step, to be run against the direction of time.

    Its carries are the gradients of the forward carries. It reads ("grad", result) for each of the
    `given` results. It writes the gradients of sequences, ("constant", k, width) for the terms of a
    constant's, ("matrix", (k, transposed, operand), node) for what each product's operand must be
    multiplied with, and, if `observed`, ("carry", k) for the total gradient of each new carry.
    """
    builder, nodes = Builder(), program.nodes
    values, active = _forward_values(builder, program, program.outputs), _active(program, wanted)
    seeds = results(program)
    reached = _reached(program, active, [seeds[name] for name in given])
    passing = {nodes[i].detail for i in reached if nodes[i].op == "carry"}

    pieces: dict[int, Pieces] = collections.defaultdict(list)
    for (kind, k), i in seeds.items():
        if kind == "carry" and (k in passing or (kind, k) in given):
            pieces[i].append((0, builder.input("carry", k, nodes[i].width)))
        elif (kind, k) in given:
            source = "sequence" if kind == "output" else "constant"
            pieces[i].append((0, builder.input(source, ("grad", (kind, k)), nodes[i].width)))

    carries = [builder.value(0).spread(width) for width in program.widths(program.carries)]
    outputs: dict[Any, Value] = {}
    totals: dict[Any, Value] = {}
    for i in sorted(reached, reverse=True):
        node = nodes[i]
        if not pieces[i]:
            continue
        if node.op == "constant" and node.width == 1:  # its units can be summed after the loop
            for width in {term.width for _, term in pieces[i]}:
                terms = (term for _, term in pieces[i] if term.width == width)
                totals["constant", node.detail, width] = added(terms)
            continue
        grad = _merged(pieces[i], node.width)
        if i in program.carries:
            grad = grad.apply("flush")
            for k in (k for k, new in enumerate(program.carries) if observed and new == i):
                outputs["carry", k] = grad
        if node.op == "carry":
            carries[node.detail] = grad
        elif node.op == "sequence":
            outputs["sequence", node.detail] = grad
        elif node.op == "constant":
            totals["constant", node.detail, node.width] = grad
        else:
            if node.op == "product" and ("matrix", node.detail[0]) in wanted:
                operand = _operand_name(program, node.arguments[0])
                outputs["matrix", (*node.detail, operand), i] = grad
            pulled = _pull_back(node, grad, values[i], [values[a] for a in node.arguments])
            for argument, piece in zip(_sources(node), pulled, strict=True):
                pieces[argument].append(piece)
    return builder.finish(carries, outputs, totals)


def gradient_of_constant(
    back: Named, totals: Sequence[Tensor], k: int, like: Tensor
) -> Tensor | None:
    """Add up what the loop of a `backward` program has summed for constant k."""
    gradient = None
    for name, place in back.totals.items():
        if name[:2] == ("constant", k):
            term = totals[place]
            term = (
                term.reshape(like.shape)
                if term.numel() == like.numel()
                else term.sum_to_size(like.shape)
            )
            gradient = term if gradient is None else gradient + term
    return gradient


@_cached
def tangents(program: Program, given: frozenset[Name]) -> Named:
    """Forward mode for one step. It reads ("dot", input) for each of the `given` inputs."""
    builder, nodes = Builder(), program.nodes
    values, active = _forward_values(builder, program, program.outputs), _active(program, given)
    dots: dict[int, Value] = {}
    for i in sorted(active):
        node = nodes[i]
        if node.op in INPUTS:
            name = node.detail if node.op == "carry" else ("dot", (node.op, node.detail))
            dots[i] = builder.input(node.op, name, node.width)
            continue
        xs = [values[a] for a in node.arguments]
        terms = _push_forward(node, [dots.get(a) for a in node.arguments], values[i], xs)
        if node.op == "product" and (name := ("matrix", node.detail[0])) in given:
            terms.append(xs[0] @ _matrix(node, xs[0].width, ("dot", name)))
        dots[i] = added(terms).spread(node.width)

    def of(group: Sequence[int]) -> dict[int, Value]:
        zero = builder.value(0)
        return {k: dots.get(i, zero).spread(nodes[i].width) for k, i in enumerate(group)}

    carries = [dot.apply("flush") for dot in of(program.carries).values()]
    return builder.finish(carries, of(program.outputs), of(program.totals), merges=False)
