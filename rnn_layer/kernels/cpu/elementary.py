"""Activations and their derivatives on whole vectors, within three units in the last place.

NaN passes through every function, because each comparison with it is false.
"""

import functools
import inspect
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import torch
from llvmlite import ir

from rnn_layer.kernels.cpu.simd import bits_of, call, emits, same, suffix
from rnn_layer.kernels.interface import negligible

LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
LN2_LOW = float(Decimal(2).ln() - Decimal(LN2_HIGH))


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[..., "Lanes"]:
    def apply(self: "Lanes", other: "Lanes | float") -> "Lanes":
        sides = self.value, self.operand(other)
        build = getattr(self.builder, instruction)
        return self.like(build(*(sides[::-1] if swapped else sides), flags=["contract"]))

    return apply


class Lanes:
    """An LLVM vector whose operators emit instructions."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.is_double = bits_of(value.type.element) == 64

    def like(self, value: ir.Value) -> "Lanes":
        return Lanes(self.builder, value)

    def operand(self, other: "Lanes | float") -> ir.Value:
        vector = self.value.type
        return other.value if isinstance(other, Lanes) else vector([float(other)] * vector.count)

    def intrinsic(self, name: str, *others: "Lanes") -> "Lanes":
        vector, values = self.value.type, [other.value for other in others]
        return self.like(
            call(self.builder, f"llvm.{name}.{suffix(vector)}", vector, self.value, *values)
        )

    def choose(self, test: str, bound: "Lanes | float", yes: Any, no: Any) -> "Lanes":
        """`yes if self <test> bound else no`"""
        holds = self.builder.fcmp_ordered(test, self.value, self.operand(bound))
        return self.like(self.builder.select(holds, self.operand(yes), self.operand(no)))

    def __abs__(self) -> "Lanes":
        return self.intrinsic("fabs")

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", swapped=True)
    __truediv__ = _arithmetic("fdiv")


def lanewise(function: Callable[..., Lanes]) -> Callable[..., Any]:
    """Let kernels call a function of `Lanes` on their vectors."""

    def build(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        return function(*(Lanes(builder, value) for value in values)).value

    builder = inspect.Parameter("builder", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [builder, *inspect.signature(function).parameters.values()]
    build.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return emits(same)(build)


def _polynomial(x: Lanes, coefficients: list[float]) -> Lanes:
    start = x.like(x.operand(coefficients[-1]))
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], start)


def _split_exp(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return s and p with exp(x) = s (1 + p), where s is a power of two and p is small."""
    width, mantissa, bias, degree = (64, 52, 1023, 13) if x.is_double else (32, 23, 127, 7)
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    shifter = 1.5 * 2**mantissa + bias
    shifted = x * math.log2(math.e) + shifter
    n = shifted - shifter
    r = x - n * LN2_HIGH - n * LN2_LOW
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)])
    integers = ir.VectorType(ir.IntType(width), x.value.type.count)
    bits = x.builder.bitcast(shifted.value, integers)
    power = x.builder.shl(bits, integers([mantissa] * integers.count))
    return x.like(x.builder.bitcast(power, x.value.type)), r * r * series + r


def _negligible(x: Lanes) -> float:
    return negligible(torch.float64 if x.is_double else torch.float32)


def _exp(x: Lanes) -> Lanes:
    """For x <= 0. Negligible results are zero."""
    lowest = math.log(_negligible(x))
    s, p = _split_exp(x.choose("<", lowest, lowest, x))
    return x.choose("<", lowest, 0, s * p + s)


def _expm1(x: Lanes) -> Lanes:
    """For -40 <= x <= 40."""
    s, p = _split_exp(x)
    return s * p + (s - 1)


exp = lanewise(_exp)


@lanewise
def tanh(x: Lanes) -> Lanes:
    size = abs(x)
    e = _expm1(2 * size.choose(">", 20, 20, size))
    # tanh = e / (e + 2) = 1 - 2 / (e + 2). The second form rounds better near 1.
    ratio = e.choose(">", 2, 2, e) / (e + 2)
    return e.choose(">", 2, 1 - ratio, ratio).intrinsic("copysign", x)


@lanewise
def relu(x: Lanes) -> Lanes:
    return x.choose("<", 0, 0, x)


@lanewise
def sigmoid(x: Lanes) -> Lanes:
    e = _exp(0 - abs(x))
    return x.choose("<", 0, e, 1) / (1 + e)


@lanewise
def softplus(x: Lanes) -> Lanes:
    e = _exp(0 - abs(x))
    s = e / (e + 2)  # log(1 + e) = 2 artanh(s)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(17 if x.is_double else 8)])
    return x.choose("<", 0, 0, x) + s * series


@lanewise
def through_relu(grad: Lanes, g: Lanes) -> Lanes:
    return g.choose("<=", 0, 0, grad)


@lanewise
def through_softplus(grad: Lanes, g: Lanes) -> Lanes:
    return grad * (0 - _expm1(0 - g.choose(">", 40, 40, g)))


@lanewise
def flush(x: Lanes) -> Lanes:
    return abs(x).choose("<", _negligible(x), 0, x)


@lanewise
def maximum(a: Lanes, b: Lanes) -> Lanes:
    return a.choose(">", b, a, b)


@lanewise
def weighted(weight: Lanes, x: Lanes) -> Lanes:
    """The product, taken as zero where the weight is zero, even for an infinite x."""
    return weight.choose("==", 0, 0, weight * x)


@emits(lambda vector: vector.dtype)
def sum_lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    real = vector.type.element
    total = call(builder, f"llvm.vector.reduce.fadd.{suffix(vector.type)}", real, real(0), vector)
    total.fastmath.add("reassoc")
    return total


@emits(lambda vector: vector.dtype)
def max_lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    name = f"llvm.vector.reduce.fmax.{suffix(vector.type)}"
    total = call(builder, name, vector.type.element, vector)
    total.fastmath.add("nnan")  # `maximum` can be called so that it never returns one
    return total
