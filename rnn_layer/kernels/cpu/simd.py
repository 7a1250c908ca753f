"""Pointers and SIMD vectors for Numba, declared through its extension API.

A function under `@emits` runs at compile time: a kernel's call to it becomes the LLVM
instructions that it builds.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

TARGET = cpu_target.target_context.codegen().magic_tuple()
_triple, _, _features = TARGET

# A tile of TILE_ROWS x TILE_VECTORS sums must fit in registers, beside one row of its operands.
TILE_ROWS = 6
if "+avx512f" in _features:
    VECTOR_BYTES, TILE_VECTORS = 64, 4
elif "+avx" in _features:
    VECTOR_BYTES, TILE_VECTORS = 32, 2
else:
    VECTOR_BYTES, TILE_VECTORS = 16, 4 if _triple.startswith(("aarch64", "arm64")) else 2

LINE_BYTES = 64  # of the cache

I32, I64 = ir.IntType(32), ir.IntType(64)

# Pointers, as kernels see them. In a job, Python gives a tensor, an address or None for each.
Reals: TypeAlias = Annotated[Any, "real"]
Scratch: TypeAlias = Annotated[Any, "scratch"]  # reals, in a tensor of bytes
Integers: TypeAlias = Annotated[Any, "int64"]
Flags: TypeAlias = Annotated[Any, "uint8"]
Operands: TypeAlias = Annotated[Any, "operand"]  # always null: its type selects the variant
Table: TypeAlias = Any  # a pointer to pointers

_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
helper: Callable[..., Any] = numba.njit(**_OPTIONS)
inlined: Callable[..., Any] = numba.njit(forceinline=True, **_OPTIONS)
# For a helper that holds the tile: LLVM would otherwise optimise it twice, alone and in its caller.
pasted: Callable[..., Any] = numba.njit(inline="always", **_OPTIONS)


class PointerType(types.CPointer):
    """A C pointer that also adds integers, and is false when null."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


class VectorType(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


register_model(PointerType)(models.PointerModel)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector_of(manager.lookup(vector.dtype).get_value_type()))


def bits_of(real: ir.Type) -> int:
    return 64 if isinstance(real, ir.DoubleType) else 32


def vector_of(real: ir.Type) -> ir.VectorType:
    return ir.VectorType(real, VECTOR_BYTES * 8 // bits_of(real))


def emits(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Let kernels call `build(builder, *values)` without the builder; `result` gives its type."""

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        parameters = list(inspect.signature(build).parameters.values())[1:]

        def typer(*arguments: types.Type) -> types.Type:
            return result(*arguments)

        def lower(context: Any, builder: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
            value = build(builder, *values)
            return context.get_dummy_value() if value is None else value

        typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        type_callable(build)(lambda _: typer)
        lower_builtin(build, *[types.Any] * len(parameters))(lower)
        return build

    return register


def nothing(*_: types.Type) -> types.Type:
    return types.void


def same(first: types.Type, *_: types.Type) -> types.Type:
    return first


def _pointed_vector(pointer: PointerType, *_: types.Type) -> VectorType:
    return VectorType(pointer.dtype)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}f{bits_of(vector.element)}"


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    indices = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", indices, splat(builder, builder.trunc(count, I32), lanes))


def read_lanes(
    builder: ir.IRBuilder, pointer: ir.Value, vector: ir.VectorType, mask: ir.Value | None
) -> ir.Value:
    """Lanes that the mask leaves out are zero, and their memory is not touched."""
    if mask is None:
        return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)
    name = f"llvm.masked.load.{suffix(vector)}.p0"
    return call(builder, name, vector, pointer, I32(1), mask, vector(None))


def write_lanes(
    builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value, mask: ir.Value | None
) -> None:
    if mask is None:
        builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)
    else:
        name = f"llvm.masked.store.{suffix(vector.type)}.p0"
        call(builder, name, ir.VoidType(), vector, pointer, I32(1), mask)


def read(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return read_lanes(builder, pointer, vector_of(pointer.type.pointee), None)


@emits(nothing)
def write(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    write_lanes(builder, pointer, vector, None)


@emits(_pointed_vector)
def load(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
    """Read up to `count` elements, and nothing beyond them. The other lanes are zero."""
    vector = vector_of(pointer.type.pointee)
    result = cgutils.alloca_once(builder, vector)
    with builder.if_else(builder.icmp_signed(">=", count, I64(vector.count)), True) as (full, part):
        with full:
            builder.store(read(builder, pointer), result)
        with part:
            mask = first_lanes(builder, count, vector.count)
            builder.store(read_lanes(builder, pointer, vector, mask), result)
    return builder.load(result)


@emits(nothing)
def store(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value, vector: ir.Value) -> None:
    """Write up to `count` elements."""
    lanes = vector.type.count
    with builder.if_else(builder.icmp_signed(">=", count, I64(lanes)), True) as (full, part):
        with full:
            write(builder, pointer, vector)
        with part:
            write_lanes(builder, pointer, vector, first_lanes(builder, count, lanes))


@emits(_pointed_vector)
def zeros_like(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return vector_of(pointer.type.pointee)(None)


@emits(lambda _: types.int64)
def lanes_of(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return I64(vector_of(pointer.type.pointee).count)


@inlined
def clear(pointer: Reals, count: int) -> None:
    for i in range(0, count, lanes_of(pointer)):
        store(pointer + i, count - i, zeros_like(pointer))


@inlined
def copy(target: Reals, source: Reals, count: int) -> None:
    for i in range(0, count, lanes_of(target)):
        store(target + i, count - i, load(source + i, count - i))


@emits(nothing)
def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Start to fetch a cache line. Any address is safe."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def on_stack(count: int, result: Callable[[PointerType], PointerType]) -> Callable[..., Any]:
    """Make a function that reserves `count` words; its argument only lends the type."""

    def reserve(context: Any, builder: ir.IRBuilder, signature: Any, _: Any) -> ir.Value:
        memory = cgutils.alloca_once(builder, ir.ArrayType(I64, count))
        memory.align = 64
        return builder.bitcast(memory, context.get_value_type(signature.return_type))

    return numba.extending.intrinsic(lambda _, like: (result(like)(like), reserve))


@type_callable(operator.add)
@type_callable(operator.iadd)
def _type_offset(_: Any) -> Callable[..., Any]:
    return lambda a, b: a if isinstance(a, PointerType) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, PointerType, types.Integer)
@lower_builtin(operator.iadd, PointerType, types.Integer)
def _offset(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return builder.gep(values[0], values[1:])


@type_callable(bool)
def _type_truth(_: Any) -> Callable[..., Any]:
    return lambda pointer: types.boolean if isinstance(pointer, PointerType) else None


@lower_builtin(bool, PointerType)
def _truth(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return cgutils.is_not_null(builder, values[0])


def _define_arithmetic(function: Callable[..., Any], instruction: str) -> None:
    """Vector with vector, and vector with a number on either side."""

    def typer(a: types.Type, b: types.Type) -> types.Type | None:
        return next((side for side in (a, b) if isinstance(side, VectorType)), None)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result = signature.return_type
        lanes = context.get_value_type(result).count
        sides = [
            value
            if kind == result
            else splat(builder, context.cast(builder, value, kind, result.dtype), lanes)
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(*sides, flags=["contract"])

    type_callable(function)(lambda _: typer)
    for sides in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *sides)(lower)


for _name in "add", "sub", "mul":
    _define_arithmetic(getattr(operator, _name), f"f{_name}")
    _define_arithmetic(getattr(operator, f"i{_name}"), f"f{_name}")
