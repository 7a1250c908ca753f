"""LLVM vectors whose Python operators emit instructions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

from rnn_layer.kernels.cpu.simd import I32, bits_of, call, emits, suffix


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[..., Any]:
    def apply(self: "Lanes", other: "Lanes | float") -> "Lanes":
        sides = self.value, self.operand(other)
        flags = ["contract"] if instruction.startswith("f") else []
        build = getattr(self.builder, instruction)
        return self.like(build(*(sides[::-1] if swapped else sides), flags=flags))

    return apply


class _Vector:
    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value, self.count = builder, value, value.type.count

    def like(self, value: ir.Value) -> Any:
        return type(self)(self.builder, value)

    def operand(self, other: Any) -> ir.Value:
        return other.value if isinstance(other, _Vector) else self.value.type([other] * self.count)

    def taken(self, lanes: Iterable[int]) -> Any:
        order = list(lanes)
        mask = ir.VectorType(I32, len(order))(order)
        return self.like(self.builder.shuffle_vector(self.value, self.value, mask))

    def pieces(self, count: int) -> list[Any]:
        return [self.taken(range(start, start + count)) for start in range(0, self.count, count)]

    def alternate_lanes(self) -> list[Any]:
        return [self.taken(range(start, self.count, 2)) for start in (0, 1)]

    def each_repeated(self, times: int) -> Any:
        return self.taken(lane // times for lane in range(self.count * times))

    def of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.count)


def joined(vectors: Sequence[_Vector]) -> Any:
    """End to end. Their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    left, right = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    order = ir.VectorType(I32, 2 * left.count)(list(range(2 * left.count)))
    return left.like(left.builder.shuffle_vector(left.value, right.value, order))


class Words(_Vector):
    """Integers."""

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")

    def as_bits_of(self, like: "Lanes") -> "Lanes":
        return like.like(self.builder.bitcast(self.value, like.value.type))

    def as_number(self, like: "Lanes") -> "Lanes":
        small = self.builder.trunc(self.value, self.of(I32))
        return like.like(self.builder.sitofp(small, like.value.type))


class Lanes(_Vector):
    """Reals."""

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", swapped=True)

    @property
    def is_double(self) -> bool:
        return bits_of(self.value.type.element) == 64

    def operand(self, other: Any) -> ir.Value:
        return super().operand(other if isinstance(other, _Vector) else float(other))

    def constant(self, number: float) -> "Lanes":
        return self.like(self.operand(number))

    def __neg__(self) -> "Lanes":
        return self.like(self.builder.fneg(self.value))

    def __abs__(self) -> "Lanes":
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: "Lanes") -> "Lanes":
        vector, values = self.value.type, [other.value for other in others]
        return self.like(
            call(self.builder, f"llvm.{name}.{suffix(vector)}", vector, self.value, *values)
        )

    def holds(self, test: str, bound: "Lanes | float") -> ir.Value:
        """With NaN, only "!=" holds."""
        compare = self.builder.fcmp_unordered if test == "!=" else self.builder.fcmp_ordered
        return compare(test, self.value, self.operand(bound))

    def choose(self, test: str, bound: "Lanes | float", yes: Any, no: Any) -> "Lanes":
        """`yes if self <test> bound else no`"""
        sides = self.operand(yes), self.operand(no)
        return self.like(self.builder.select(self.holds(test, bound), *sides))

    def bits(self) -> Words:
        integers = self.of(ir.IntType(bits_of(self.value.type.element)))
        return Words(self.builder, self.builder.bitcast(self.value, integers))

    def widened(self) -> "Lanes":
        wide = self.of(ir.DoubleType())
        return self if self.is_double else self.like(self.builder.fpext(self.value, wide))

    def rounded_like(self, other: "Lanes") -> "Lanes":
        return (
            self
            if other.is_double
            else self.like(self.builder.fptrunc(self.value, other.value.type))
        )

    def by_library(self, name: str, *others: "Lanes") -> "Lanes":
        """One of the C library's functions, a lane at a time."""
        builder, result = self.builder, self.value
        for lane in map(I32, range(self.count)):
            scalars = [builder.extract_element(x.value, lane) for x in (self, *others)]
            found = call(builder, name + "f" * (not self.is_double), scalars[0].type, *scalars)
            result = builder.insert_element(result, found, lane)
        return self.like(result)

    def unless(self, doubts: ir.Value, exact: Callable[[], "Lanes"]) -> "Lanes":
        """These values; but in lanes that are in doubt, those of a slower way."""
        builder, before = self.builder, self.builder.block
        lanes = builder.bitcast(doubts, ir.IntType(self.count))
        with builder.if_then(builder.icmp_unsigned("!=", lanes, lanes.type(0)), likely=False):
            mended, slow = builder.select(doubts, exact().value, self.value), builder.block
        result = builder.phi(self.value.type)
        result.add_incoming(self.value, before)
        result.add_incoming(mended, slow)
        return self.like(result)


@emits(lambda vector: vector.dtype)
def sum_lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    real = vector.type.element
    total = call(builder, f"llvm.vector.reduce.fadd.{suffix(vector.type)}", real, real(0), vector)
    total.fastmath.add("reassoc")
    return total
