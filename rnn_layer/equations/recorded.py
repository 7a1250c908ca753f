"""The two steps of `elman` as programs. Each is recorded once for a set of options."""

import functools
from typing import Any

from rnn_layer.equations import elman
from rnn_layer.equations.activations import ACTIVATIONS
from rnn_layer.programs import derivatives, noise
from rnn_layer.programs.builder import Builder, Matrix, Named, Value, added
from rnn_layer.programs.program import Program, parse

NOISE_COUNTERS = 1 << 30  # clear of those that a random g uses

_cached = functools.lru_cache(1024)


def has_slope_by_hand(nonlinearity: str) -> bool:
    return nonlinearity in ACTIVATIONS and ACTIVATIONS[nonlinearity].times_slope is not None


def _program_of(nonlinearity: str, units: int) -> Program:
    """`nonlinearity` is a name, or the text of the program that a user's g was recorded as."""
    if nonlinearity not in ACTIVATIONS:
        return parse(nonlinearity)
    builder = Builder()
    a = ACTIVATIONS[nonlinearity].g(builder.input("sequence", 0, units))
    return builder.finish([], {0: a}).program


def _call(program: Program, sequences: list[Value], constants: Any = None) -> list[Value]:
    """Make another program a part of this one. g's constant k goes by the name ("g", k)."""
    builder = sequences[0].builder

    def replace(_: int, node: Any, __: Any) -> Value | None:
        if node.op == "constant":
            k = node.detail if constants is None else constants[node.detail][1]
            return builder.input("constant", ("g", k), node.width)
        return sequences[node.detail] if node.op == "sequence" else None

    return builder.replay(program, replace)


def _g(nonlinearity: str, s: Value) -> Value:
    program = _program_of(nonlinearity, s.width)
    return _call(program, [s])[program.outputs[0]]


def _times_slope(
    nonlinearity: str, d: Value, kept: Value, learned: tuple[int, ...] = ()
) -> tuple[Value, dict[Any, Value]]:
    """d ⊙ g', and the terms of the gradients of those of g's constants that are `learned`."""
    if has_slope_by_hand(nonlinearity):
        return ACTIVATIONS[nonlinearity].times_slope(d, kept), {}  # type: ignore[misc]
    wanted = frozenset([("sequence", 0), *(("constant", k) for k in learned)])
    back = derivatives.backward(
        _program_of(nonlinearity, d.width), wanted, frozenset([("output", 0)])
    )
    given = {
        ("sequence", 0): kept,
        ("output", 0): _g(nonlinearity, kept),
        ("grad", ("output", 0)): d,
    }
    values = _call(back.program, [*map(given.__getitem__, back.sequences), d], back.constants)
    terms = {name: values[back.program.totals[k]] for name, k in back.totals.items()}
    if not back.outputs:  # g is flat everywhere
        return d.builder.value(0).spread(d.width), terms
    return values[back.program.outputs[0]], terms


def _shared(builder: Builder, units: int, leaks: bool, resets: bool) -> tuple[Any, Any, Any]:
    return (
        Matrix("weight_hh", (units, units)),
        builder.input("constant", "leak", units) if leaks else None,
        builder.input("sequence", "reset", 1) if resets else None,
    )


@_cached
def forward(
    nonlinearity: str,
    units: int,
    inputs: int | None,  # None if x is the drive
    biases: int,
    leaks: bool,
    resets: bool,
    is_noisy: bool,
    keeps_slope: bool,
    keeps_change: bool,
) -> Named:
    builder = Builder()
    weight_hh, leak, reset = _shared(builder, units, leaks, resets)
    drive: Any = builder.input("sequence", "x", inputs or units)
    if inputs is not None:
        drive = drive @ Matrix("weight_ih", (units, inputs)).T
    if biases:
        drive = drive + added(builder.input("constant", k, units) for k in range(biases))
    if is_noisy:
        normal = noise.normal(builder.add("uniform", units, (), NOISE_COUNTERS))
        drive = drive + builder.input("constant", "noise_std", 1) * normal
    g: Any = functools.partial(_g, nonlinearity)
    state: Any = builder.input("carry", 0, units)
    h, s, a, p = elman.step(state, drive, weight_hh, g, leak, reset)
    outputs: dict[str, Any] = {"h": h}
    if keeps_slope:
        outputs["kept"] = a if has_slope_by_hand(nonlinearity) else s
    if keeps_change:
        outputs["change"] = a - p
    return builder.finish([outputs["h"]], outputs, merges=False)


@_cached
def backward(
    nonlinearity: str,
    units: int,
    leaks: bool,
    resets: bool,
    needs_bias: bool,
    needs_leak: bool,
    learned: tuple[int, ...],
    keeps_totals: bool,
) -> Named:
    builder = Builder()
    weight_hh, leak, reset = _shared(builder, units, leaks, resets)
    later, own, kept, change = (
        builder.input("carry", 0, units),
        *(builder.input("sequence", name, units) for name in ("own", "kept", "change")),
    )
    sums: dict[Any, Any] = {}

    def times_slope(d: Any) -> Any:
        delta, terms = _times_slope(nonlinearity, d, kept, learned)
        sums.update(terms)
        return delta

    back: Any = elman.step_back(later, own, weight_hh, times_slope, leak, reset)  # type: ignore[arg-type]
    if needs_bias:  # (10) and (12)  dL/db = Σ_t delta_t
        sums["bias"] = back.delta
    if needs_leak:  # dL/dλ = Σ_t dL/dh_t ⊙ (a_t - p_t)
        sums["leak"] = back.total * change
    outputs = {"delta": back.delta} | ({"total": back.total} if keeps_totals else {})
    return builder.finish([back.earlier], outputs, sums, merges=False)


@_cached
def slope(nonlinearity: str, units: int, from_input: bool) -> Named:
    """g' alone: at g's input, or from what forward keeps."""
    builder = Builder()
    kept = builder.input("sequence", "kept", units)
    kept = _g(nonlinearity, kept) if from_input and has_slope_by_hand(nonlinearity) else kept
    ones = builder.value(1).spread(units)
    return builder.finish([], {"slope": _times_slope(nonlinearity, ones, kept)[0]})
