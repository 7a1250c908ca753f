"""Emit a program's sweeps as LLVM functions. Widths are arguments, so all sizes share the code."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from rnn_layer.kernels.cpu import simd
from rnn_layer.kernels.cpu.elementary import ON_LANES, larger
from rnn_layer.kernels.cpu.lanes import Lanes, Words, joined
from rnn_layer.kernels.cpu.native import compile_module
from rnn_layer.kernels.cpu.simd import I32, I64
from rnn_layer.programs import noise

# (places, t, parity, rows, count, first, last): the listed rows, from unit `first` to `last`
SIGNATURE = ir.FunctionType(
    ir.VoidType(), [I64.as_pointer(), I64, I64, I64.as_pointer(), *[I64] * 3]
)
PLACE_WORDS = 4  # an address, and its strides in bytes for t, for the parity and for the row
REDUCTIONS = {"sum": ON_LANES["add"], "max": larger}
INTERLEAVED = 4 if simd.TILE_VECTORS == 4 else 2  # vectors, as the registers allow
LONG_CHAINS = {"exp", "tanh", "sigmoid", "softplus", "erf", "uniform", "max"}
MOST_INTERLEAVED_LINES = 64  # a longer sweep has other work to overlap, and would compile slowly
ROWS_TOGETHER = 4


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
    is_short: bool  # so that what is done once for each row counts


class _Emitter:
    """A vector holds the same units of each row in `addresses`, one row after another."""

    def __init__(self, function: ir.Function, code: Code, real: ir.Type) -> None:
        self.builder, self.code = ir.IRBuilder(function.append_basic_block()), code
        self.real, self.lanes = real, simd.vector_of(real).count
        self.addresses: list[dict[int, ir.Value]] = []  # of each place

    def emit(self, *parameters: ir.Value) -> None:
        places, t, parity, rows, count, first, last = parameters
        builder, (lines, stores, _) = self.builder, self.code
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
        heights, strides = self.interleaving()
        for height, index in self.loops(I64(0), count, heights):
            listed = builder.gep(rows, [index])
            self.addresses = [
                {place: builder.add(at, builder.mul(row, by)) for place, (at, by) in starts.items()}
                for row in (builder.load(builder.gep(listed, [I64(r)])) for r in range(height))
            ]
            self.rows(first, last, strides)
        builder.ret_void()

    def interleaving(self) -> tuple[list[int], list[int]]:
        """The rows and the units to take at once. Long chains overlap only if they are interleaved.

        Rows that are taken together also share the work on their single numbers.
        """
        ops = [line.op for line in self.code.lines if line.op not in ("load", "literal")]
        if len(ops) > MOST_INTERLEAVED_LINES:
            return [1], [self.lanes]
        if self.code.is_short and REDUCTIONS.keys() & ops:
            return [ROWS_TOGETHER, 1], [self.lanes]
        wide = {line.op for line in self.code.lines if line.is_wide or line.op == "max"}
        return [1], [INTERLEAVED * self.lanes, self.lanes] if LONG_CHAINS & wide else [self.lanes]

    def loops(self, first: Any, last: Any, strides: list[int]) -> Iterator[tuple[int, ir.Value]]:
        """A loop for each stride, which takes what the one before has left over."""
        for stride in strides:
            whole = self.end_of_whole(first, last, stride)
            with cgutils.for_range_slice(self.builder, first, whole, I64(stride)) as (index, _):
                yield stride, index
            first = whole

    def end_of_whole(self, first: ir.Value, last: ir.Value, stride: int) -> ir.Value:
        builder = self.builder
        return builder.sub(last, builder.and_(builder.sub(last, first), I64(stride - 1)))

    def zeros(self, count: int) -> Lanes:
        """For `count` units of each row."""
        return Lanes(self.builder, ir.VectorType(self.real, len(self.addresses) * count)(None))

    def rows(self, first: ir.Value, last: ir.Value, strides: list[int]) -> None:
        builder, (lines, stores, _), lanes = self.builder, self.code, self.lanes
        running: dict[int, ir.Value] = {}
        singles: dict[int, Lanes] = {}
        for i, line in enumerate(lines):
            if line.op in REDUCTIONS:
                start = self.zeros(lanes).constant(0 if line.op == "sum" else float("-inf"))
                running[i] = cgutils.alloca_once_value(builder, start.value)
            elif not line.is_wide:
                singles[i] = self.compute(line, singles, 1, I64(0), None)
        if any(line.is_wide for line in lines):
            for count, unit in self.loops(first, last, strides):
                self.units(unit, count, None, singles, running)
            rest = self.end_of_whole(first, last, lanes)
            with builder.if_then(builder.icmp_signed("<", rest, last)):
                mask = simd.first_lanes(builder, builder.sub(last, rest), lanes)
                self.units(rest, lanes, mask, singles, running)
        for i, place, kind in stores:
            if i in running:
                singles[i] = Lanes(builder, builder.load(running[i]))
                while singles[i].count > len(self.addresses):
                    singles[i] = REDUCTIONS[lines[i].op](*singles[i].alternate_lanes())
            if i in singles:
                self.store(singles[i], place, kind, I64(0), None)

    def units(
        self,
        unit: ir.Value,
        count: int,
        mask: ir.Value | None,
        singles: dict[int, Lanes],
        running: dict[int, ir.Value],
    ) -> None:
        """`count` units, of which `mask` may leave out the last."""
        builder, (lines, stores, _) = self.builder, self.code
        values = {i: value.each_repeated(count) for i, value in singles.items()}
        for i, line in enumerate(lines):
            if line.is_wide:
                values[i] = self.compute(line, values, count, unit, mask)
            elif i in running:
                before = Lanes(builder, builder.load(running[i]))
                parts = values[line.arguments[0]].pieces(before.count)
                after = functools.reduce(REDUCTIONS[line.op], [*parts, before]).value
                if mask is not None:
                    kept = joined([Words(builder, mask)] * len(self.addresses))
                    after = builder.select(kept.value, after, before.value)
                builder.store(after, running[i])
        for i, place, kind in stores:
            if lines[i].is_wide:
                self.store(values[i], place, kind, unit, mask if kind == "exact" else None)

    def store(self, value: Lanes, place: int, kind: str, unit: ir.Value, mask: Any) -> None:
        value = value.widened() if kind == "total" else value
        pointers = self.pointers(place, value.value.type.element, unit)
        for pointer, own in zip(pointers, value.pieces(value.count // len(pointers)), strict=True):
            if kind == "total":
                own += own.like(simd.read_lanes(self.builder, pointer, own.value.type, None))
            simd.write_lanes(self.builder, pointer, own.value, mask)

    def pointers(self, place: int, element: ir.Type, unit: ir.Value) -> list[ir.Value]:
        starts = (self.builder.inttoptr(row[place], element.as_pointer()) for row in self.addresses)
        return [self.builder.gep(start, [unit]) for start in starts]

    def read(self, place: int, vector: ir.VectorType, unit: ir.Value, mask: Any = None) -> ir.Value:
        pointers = self.pointers(place, vector.element, unit)
        found = [simd.read_lanes(self.builder, pointer, vector, mask) for pointer in pointers]
        return joined([Words(self.builder, value) for value in found]).value

    def compute(
        self, line: Line, values: dict[int, Lanes], count: int, unit: ir.Value, mask: Any
    ) -> Lanes:
        zero = self.zeros(count)
        if line.op == "literal":
            return zero.constant(float(line.detail))
        if line.op in ("uniform", "one_hot"):
            return self.from_keys(line, count, unit)
        if line.op == "load":
            return zero.like(self.read(line.detail, ir.VectorType(self.real, count), unit, mask))
        return ON_LANES[line.op](*(values[a] for a in line.arguments))

    def from_keys(self, line: Line, count: int, unit: ir.Value) -> Lanes:
        builder, zero, (place, start) = self.builder, self.zeros(count), line.detail

        def key(k: int) -> Words:
            return Words(builder, self.read(place, ir.VectorType(I32, 1), I64(k))).each_repeated(
                count
            )

        first = Words(builder, simd.splat(builder, builder.trunc(unit, I32), zero.count))
        offsets = [start + k % count for k in range(zero.count)]
        counters = first + first.like(first.value.type(offsets))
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
