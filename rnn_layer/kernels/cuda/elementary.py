"""The primitives that Triton lacks, accurate relative to the result. NaN passes through."""

import triton
import triton.language as tl


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    terms: tl.constexpr = 16 if x.dtype == tl.float64 else 9
    series = tl.zeros_like(x) + 1
    for k in tl.static_range(terms, 1, -1):
        series = 1 + series * x * (1.0 / k)
    return tl.where(tl.abs(x) < 0.5, x * series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = (1 + x) - 1  # dividing by it takes the rounding of 1 + x out of the logarithm
    return tl.where(rounded == 0, x, tl.log(1 + x) * tl.where(rounded == x, 1, x / rounded))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    e = expm1(2 * tl.where(tl.abs(x) > 20, 20, tl.abs(x)))
    ratio = tl.where(e > 2, 2, e) / (e + 2)  # tanh = e / (e + 2) = 1 - 2 / (e + 2)
    size = tl.where(e > 2, 1 - ratio, ratio)
    return tl.where(x < 0, -size, size)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    e = tl.exp(-tl.abs(x))
    return tl.where(x < 0, e, 1) / (1 + e)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate, which would shrink the state a little at every step."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
