"""Products of bfloat16 operands with float32 sums, where the processor has an instruction for them.

Two neighbours along the depth share one float32's place, so a tile reads them as it reads floats.
"""

import torch
from llvmlite import ir
from numba import types

from rnn_layer.kernels.cpu import simd
from rnn_layer.kernels.cpu.simd import I32, Reals, call, emits, helper, lanes_of, load, same, write

# Intel's processors have the instruction too, but its gain has been measured only on AMD's.
SUPPORTED = "+avx512bf16" in simd.TARGET[2] and simd.TARGET[1].startswith("znver")
FEWEST_ROWS, LEAST_DEPTH = 4, 96  # below these, rounding the operands costs more than it saves


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _Bfloat()


def operand_dtype(dtype: torch.dtype, may_round: bool, rows: int, depth: int) -> torch.dtype:
    pays = may_round and SUPPORTED and rows >= FEWEST_ROWS and depth >= LEAST_DEPTH
    return torch.bfloat16 if pays else dtype


def is_paired(operands: ir.Value) -> bool:
    return isinstance(operands.type.pointee, ir.IntType)


@emits(lambda _: types.boolean)
def paired(builder: ir.IRBuilder, operands: ir.Value) -> ir.Value:
    """A constant, so that each variant of a kernel keeps only its own branches."""
    return ir.IntType(1)(is_paired(operands))


def multiply_add(
    builder: ir.IRBuilder, left: ir.Value, right: ir.Value, total: ir.Value
) -> ir.Value:
    sides = [builder.bitcast(side, ir.VectorType(_BFLOAT, 32)) for side in (left, right)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *sides)


def _rounded(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: list[int]
) -> ir.Value:
    if not SUPPORTED or simd.bits_of(first.type.element) != 32:  # never runs, but must compile
        return first
    halves = [builder.fptrunc(side, ir.VectorType(_BFLOAT, 16)) for side in (first, second)]
    return builder.bitcast(
        builder.shuffle_vector(*halves, ir.VectorType(I32, 32)(order)), first.type
    )


@emits(same)
def _interleaved(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return _rounded(builder, first, second, [i // 2 + i % 2 * 16 for i in range(32)])


@emits(same)
def _joined(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return _rounded(builder, first, second, list(range(32)))


@helper
def pair_rows(panels: Reals, depth: int, columns: int, width: int) -> None:
    """Round packed panels in place, into the first half of each."""
    lanes = lanes_of(panels)
    for start in range(0, columns, width):
        panel = panels + start * depth
        for k in range(0, depth, 2):
            for j in range(0, min(width, columns - start), lanes):
                even = panel + (k * width + j)
                odd = load(even + width, lanes if k + 1 < depth else 0)
                write(panel + (k // 2 * width + j), _interleaved(load(even, lanes), odd))


@helper
def pair_along(target: Reals, row: Reals, depth: int) -> None:
    """Round one contiguous row. It fills whole vectors of the target."""
    lanes = lanes_of(row)
    for k in range(0, depth, 2 * lanes):
        write(
            target + k // 2,
            _joined(load(row + k, depth - k), load(row + (k + lanes), depth - k - lanes)),
        )
