"""Emit a program's sweeps as LLVM functions. Widths are arguments, so all sizes share the code."""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from rnn_layer.kernels.cpu import simd
from rnn_layer.kernels.cpu.elementary import ON_LANES
from rnn_layer.kernels.cpu.lanes import Lanes, Words, sum_lanes
from rnn_layer.kernels.cpu.native import compile_module
from rnn_layer.kernels.cpu.simd import I32, I64
from rnn_layer.programs import noise

# (places, t, parity, rows, count, first, last): the listed rows, from unit `first` to `last`
SIGNATURE = ir.FunctionType(
    ir.VoidType(), [I64.as_pointer(), I64, I64, I64.as_pointer(), *[I64] * 3]
)
PLACE_WORDS = 4  # an address, and its strides in bytes for t, for the parity and for the row
REDUCTIONS = {"sum": ON_LANES["add"], "max": lambda a, b: a.intrinsic("maximum", b)}
INTERLEAVED = 4 if simd.TILE_VECTORS == 4 else 2  # vectors, as the registers allow
LONG_CHAINS = {"exp", "tanh", "sigmoid", "softplus", "erf", "uniform", "max"}
MOST_INTERLEAVED_LINES = 64  # a longer sweep has other work to overlap, and would compile slowly


class Line(NamedTuple):
    op: str  # "load", or the op of a node
    is_wide: bool  # or else it has one number for the row, which fills every lane
    arguments: tuple[int, ...]  # earlier lines
    detail: Any  # for a load, its place; for what reads the keys, theirs and a first counter


class Store(NamedTuple):
    line: int
    place: int
    kind: str  # "exact"; "padded", with room for whole vectors; or "total": padded, added, float64


class Code(NamedTuple):
    lines: tuple[Line, ...]
    stores: tuple[Store, ...]


class _Emitter:
    def __init__(self, function: ir.Function, code: Code, real: ir.Type) -> None:
        self.builder, self.code = ir.IRBuilder(function.append_basic_block()), code
        self.real, self.vector = real, simd.vector_of(real)
        self.zero = Lanes(self.builder, self.vector(None))
        self.rows: dict[int, ir.Value] = {}
        self.values: dict[int, Lanes] = {}

    def emit(self, *parameters: ir.Value) -> None:
        places, t, parity, rows, count, first, last = parameters
        builder, (lines, stores) = self.builder, self.code
        used = [line.detail if line.op == "load" else line.detail[0] for line in lines
                if line.op in ("load", "uniform", "one_hot")]  # fmt: skip
        starts = {}
        for place in {*used, *(store.place for store in stores)}:
            address, by_step, by_parity, by_row = (
                builder.load(builder.gep(places, [I64(PLACE_WORDS * place + k)]))
                for k in range(PLACE_WORDS)
            )
            moved = builder.add(builder.mul(t, by_step), builder.mul(parity, by_parity))
            starts[place] = builder.add(address, moved), by_row
        with cgutils.for_range(builder, count) as loop:
            row = builder.load(builder.gep(rows, [loop.index]))
            for place, (start, by_row) in starts.items():
                self.rows[place] = builder.add(start, builder.mul(row, by_row))
            self.row(first, last)
        builder.ret_void()

    def row(self, first: ir.Value, last: ir.Value) -> None:
        builder, (lines, stores), lanes = self.builder, self.code, self.vector.count
        running = {}
        for i, line in enumerate(lines):
            if line.op in REDUCTIONS:
                start = self.zero.constant(0 if line.op == "sum" else float("-inf"))
                running[i] = cgutils.alloca_once_value(builder, start.value)
            elif not line.is_wide:
                self.values[i] = self.compute(line, self.values, self.zero, I64(0), None)
        if any(line.is_wide for line in lines):
            for count in self.strides():
                whole = builder.sub(last, builder.and_(builder.sub(last, first), I64(count - 1)))
                with cgutils.for_range_slice(builder, first, whole, I64(count)) as (unit, _):
                    self.units(unit, count, None, running)
                first = whole
            with builder.if_then(builder.icmp_signed("<", first, last)):
                mask = simd.first_lanes(builder, builder.sub(last, first), lanes)
                self.units(first, lanes, mask, running)
        for i, place, kind in stores:
            if not lines[i].is_wide:
                self.store_one(self.one_number(i, running), place, kind)

    def strides(self) -> list[int]:
        """Lanes to take at once. Long chains of operations overlap only if they are interleaved."""
        lanes, lines = self.vector.count, self.code.lines
        ops = [line.op for line in lines if line.is_wide or line.op == "max"]
        gains = LONG_CHAINS.intersection(ops) and len(ops) <= MOST_INTERLEAVED_LINES
        return [INTERLEAVED * lanes, lanes] if gains else [lanes]

    def units(
        self, unit: ir.Value, count: int, mask: ir.Value | None, running: dict[int, ir.Value]
    ) -> None:
        """`count` units, of which `mask` may leave out the last."""
        builder, (lines, stores), lanes = self.builder, self.code, self.vector.count
        zero = Lanes(builder, ir.VectorType(self.real, count)(None))
        values = {i: value.taken([0] * count) for i, value in self.values.items()}
        for i, line in enumerate(lines):
            if line.is_wide:
                values[i] = self.compute(line, values, zero, unit, mask)
            elif i in running:
                x, before = values[line.arguments[0]], self.zero.like(builder.load(running[i]))
                parts = [x.taken(range(start, start + lanes)) for start in range(0, count, lanes)]
                after = functools.reduce(REDUCTIONS[line.op], [*parts, before])
                kept = (
                    after.value if mask is None else builder.select(mask, after.value, before.value)
                )
                builder.store(kept, running[i])
        for i, place, kind in stores:
            if lines[i].is_wide:
                value = values[i].widened() if kind == "total" else values[i]
                pointer = self.pointer(place, value.value.type.element, unit)
                if kind == "total":
                    value += value.like(simd.read_lanes(builder, pointer, value.value.type, None))
                simd.write_lanes(builder, pointer, value.value, mask if kind == "exact" else None)

    def one_number(self, i: int, running: dict[int, ir.Value]) -> ir.Value:
        if i not in running:
            return self.builder.extract_element(self.values[i].value, I32(0))
        vector = self.builder.load(running[i])
        if self.code.lines[i].op == "sum":
            return sum_lanes(self.builder, vector)
        name = f"llvm.vector.reduce.fmaximum.{simd.suffix(self.vector)}"
        return simd.call(self.builder, name, self.real, vector)

    def store_one(self, number: ir.Value, place: int, kind: str) -> None:
        builder, element = self.builder, ir.DoubleType() if kind == "total" else self.real
        pointer = self.pointer(place, element, I64(0))
        if kind == "total":
            number = builder.fadd(builder.load(pointer), builder.fpext(number, element))
        builder.store(number, pointer)

    def pointer(self, place: int, element: ir.Type, unit: ir.Value) -> ir.Value:
        return self.builder.gep(
            self.builder.inttoptr(self.rows[place], element.as_pointer()), [unit]
        )

    def compute(
        self,
        line: Line,
        values: dict[int, Lanes],
        zero: Lanes,
        unit: ir.Value,
        mask: ir.Value | None,
    ) -> Lanes:
        builder, lanes = self.builder, zero.count
        if line.op == "literal":
            return zero.constant(float(line.detail))
        if line.op in ("uniform", "one_hot"):
            return self.from_keys(line, zero, unit)
        if line.op != "load":
            return ON_LANES[line.op](*(values[a] for a in line.arguments))
        pointer = self.pointer(line.detail, self.real, unit)
        if line.is_wide:
            return zero.like(simd.read_lanes(builder, pointer, zero.value.type, mask))
        return zero.like(simd.splat(builder, builder.load(pointer), lanes))

    def from_keys(self, line: Line, zero: Lanes, unit: ir.Value) -> Lanes:
        builder, lanes, (place, start) = self.builder, zero.count, line.detail

        def key(k: int) -> Words:
            return Words(
                builder, simd.splat(builder, builder.load(self.pointer(place, I32, I64(k))), lanes)
            )

        first = Words(builder, simd.splat(builder, builder.trunc(unit, I32), lanes))
        counters = first + first.like(
            first.value.type([start + k * line.is_wide for k in range(lanes)])
        )
        if line.op == "one_hot":
            is_hot = builder.icmp_signed("==", counters.value, key(0).value)
            return zero.like(builder.select(is_hot, zero.operand(1), zero.value))
        bits = noise.random_bits(counters, key(0), key(1))
        return (bits.as_number(zero) + 0.5) * 2.0**-noise.BITS


@functools.cache
def compile_sweeps(codes: tuple[Code, ...], is_double: bool) -> list[int]:
    """The address of each sweep's function."""

    def build(names: list[str]) -> ir.Module:
        module, real = ir.Module(), ir.DoubleType() if is_double else ir.FloatType()
        for name, code in zip(names, codes, strict=True):
            function = ir.Function(module, SIGNATURE, name)
            _Emitter(function, code, real).emit(*function.args)
        return module

    return compile_module(repr((codes, is_double)), len(codes), build)
