"""Any program's time loop, as one autograd node. Its derivatives are such loops too."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from rnn_layer.autograd import batching, routing
from rnn_layer.autograd.routing import Route
from rnn_layer.autograd.rule import Grads, Rule, Setting
from rnn_layer.kernels import reference
from rnn_layer.kernels.interface import Kernels, Loop, Results
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.programs import derivatives
from rnn_layer.programs.derivatives import Name
from rnn_layer.programs.primitives import sum_dtype
from rnn_layer.programs.program import Program, parse


def _inputs(loop: Any) -> dict[Name, Any]:
    groups = {"carry": loop.initial, "sequence": loop.sequences, "constant": loop.constants}
    groups["matrix"] = loop.matrices
    return {(kind, k): value for kind, group in groups.items() for k, value in enumerate(group)}


def _wanted(needs: Any, program: Program, is_observed: bool) -> frozenset[Name]:
    carries = [("carry", k) for k in range(len(program.carries) * is_observed)]
    return frozenset([*(name for name, needed in _inputs(needs).items() if needed), *carries])


def _known(loop: Loop, outputs: Sequence[Tensor]) -> dict[Any, Any]:
    """What forward read and wrote, by the names that the derivatives use."""
    return dict(zip(derivatives.results(parse(loop.program)), outputs, strict=True)) | _inputs(loop)


def _starts(loop: Loop, given: Sequence[Tensor | None]) -> list[Tensor]:
    """A derivative's initial carries, with zeros for those that are missing."""
    if all(carry is None for carry in given):
        return []
    program, frame = parse(loop.program), loop.frame
    return [
        frame.new_zeros((frame.shape[1], width), dtype=sum_dtype(frame.dtype)) if c is None else c
        for c, width in zip(given, program.widths(program.carries), strict=True)
    ]


class TimeLoop(Rule, name="time_loop"):
    """Gives the final carries, the outputs and each row's totals."""

    Call = Loop

    @staticmethod
    def forward(on: Setting, loop: Loop) -> list[Tensor]:
        finals, outputs, totals = on.kernels.time_loop(loop)
        return [*finals, *outputs, *totals]

    @staticmethod
    def backward(on: Setting, loop: Loop, outputs: Sequence[Tensor], grads: Grads) -> Any:
        program, needs, is_observed = parse(loop.program), on.needs, on.observer is not None
        pairs = zip(derivatives.results(program), grads, strict=True)
        upstream = {name: grad for name, grad in pairs if grad is not None}
        wanted = _wanted(needs, program, is_observed)
        back = derivatives.backward(program, wanted, frozenset(upstream), is_observed)
        given = _known(loop, outputs) | {("grad", name): grad for name, grad in upstream.items()}
        initial = _starts(loop, grads[: len(program.carries)])
        pools_rows = not any(
            n and c.dim() == 2 for n, c in zip(needs.constants, loop.constants, strict=True)
        )
        options = loop.keys, loop.lengths, not loop.reverse, pools_rows, any(needs.initial)
        finals, stacks, totals = on.kernels.time_loop(
            Loop.of(back, given, loop.backend, loop.frame, initial, *options)
        )

        found = {name: stacks[k] for name, k in back.outputs.items()}
        matrices: list[Any] = [None] * len(loop.matrices)
        real = Timeline(loop.lengths).real(loop.frame.shape[0])
        for name, delta in found.items():
            if name[0] == "matrix":  # as in equation (9), and in the matrix's own layout
                k, transposed, operand = name[1]
                flips = loop.matrices[k].stride(0) < loop.matrices[k].stride(1)
                left, right = (given[operand], delta)[:: -1 if flips != transposed else 1]
                matrices[k] = on.kernels.outer(left, right, real, matrices[k])
        for k, matrix in enumerate(loop.matrices):
            if matrices[k] is not None and matrix.stride(0) < matrix.stride(1):
                matrices[k] = matrices[k].T
        if is_observed:
            on.observer([found.get(("carry", k)) for k in range(len(program.carries))])
        return needs._replace(
            initial=tuple(finals) if any(needs.initial) else needs.initial,
            sequences=tuple(found.get(("sequence", k)) for k in range(len(loop.sequences))),
            constants=tuple(
                derivatives.gradient_of_constant(back, totals, *pair)
                for pair in enumerate(loop.constants)
            ),
            matrices=tuple(matrices),
        )

    @staticmethod
    def tangents(loop: Loop, outputs: Sequence[Tensor], dots: Any) -> list[Tensor]:
        moving = {name: dot for name, dot in _inputs(dots).items() if dot is not None}
        pushed = derivatives.tangents(parse(loop.program), frozenset(moving))
        given = _known(loop, outputs) | {("dot", name): dot for name, dot in moving.items()}
        initial, options = _starts(loop, dots.initial), (loop.keys, loop.lengths, loop.reverse)
        finals, stacks, totals = run(
            Loop.of(pushed, given, loop.backend, loop.frame, initial, *options)
        )
        return [*finals, *stacks, *totals]

    @staticmethod
    def composed(loop: Loop, route: Route, observer: Any) -> list[Tensor] | None:
        if route is not Route.COMPOSITE:
            return None
        if not routing.carries_tangents():
            outputs = batching.legacy_vmap(TimeLoop.apply, loop, TimeLoop.row_axes(loop))
            if outputs is not None:
                return outputs
        if torch.is_grad_enabled() and any(n.op == "function" for n in parse(loop.program).nodes):
            raise NotImplementedError("this transform cannot follow a step's own autograd.Function")
        plain: Any = reference
        return TimeLoop.forward(Setting(plain), loop)

    @staticmethod
    def blanks(loop: Loop) -> list[Tensor]:
        program, frame = parse(loop.program), loop.frame
        return [
            frame.new_empty((*frame.shape[:2], program.nodes[i].width))
            if kind == "output"
            else frame.new_empty(
                (frame.shape[1], program.nodes[i].width), dtype=sum_dtype(frame.dtype)
            )
            for (kind, _), i in derivatives.results(program).items()
        ]

    @staticmethod
    def count_results(loop: Loop) -> int:
        return len(derivatives.results(parse(loop.program)))

    @staticmethod
    def row_axes(loop: Loop) -> list[int]:
        return [int(kind == "output") for kind, _ in derivatives.results(parse(loop.program))]

    @staticmethod
    def to_save(on: Setting | None, loop: Loop, outputs: list[Any]) -> tuple[Loop, list[Any]]:
        if on is None:  # an operator takes no None for a tensor
            return loop, outputs
        program = parse(loop.program)
        read = derivatives.read_results(
            program, _wanted(on.needs, program, on.observer is not None)
        )
        sequences = [x if ("sequence", k) in read else None for k, x in enumerate(loop.sequences)]
        pairs = zip(derivatives.results(program), outputs, strict=True)
        lean: Any = {"initial": (None,) * len(loop.initial), "sequences": tuple(sequences)}
        return loop._replace(**lean), [output if name in read else None for name, output in pairs]

    @staticmethod
    @functools.cache
    def differentiable_kernels() -> Kernels:
        """Kernels that autograd can follow: plain torch, apart from the back end's time loop."""
        return cast(Kernels, SimpleNamespace(**vars(reference) | {"time_loop": run}))


def run(loop: Loop, observer: Any = None) -> Results:
    """`Kernels.time_loop`, differentiable to every order.

    The observer is called with the total gradient of each new carry, or None where that is zero.
    """
    program = parse(loop.program)
    needs = SimpleNamespace(
        **{
            name: tuple(map(routing.may_vary, getattr(loop, name)))
            for name in ("initial", "sequences", "constants", "matrices")
        }
    )
    wanted = _wanted(needs, program, observer is not None)
    whole = derivatives.keeping(program, wanted) if wanted else program
    found = TimeLoop.apply(Loop(whole.text, *loop[1:-3]), observer)
    carries, totals = len(program.carries), found[len(found) - len(program.totals) :]
    return Results(
        found[:carries],
        found[carries : carries + len(program.outputs)],
        [total.sum(0) for total in totals] if loop.pools_rows else totals,
    )
