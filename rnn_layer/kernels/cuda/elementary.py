"""Activations and their derivatives, accurate relative to the result. NaN passes through."""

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
def activate(x: tl.tensor, NONLINEARITY: tl.constexpr) -> tl.tensor:
    size = tl.abs(x)
    if NONLINEARITY == "tanh":
        e = expm1(2 * tl.where(size > 20, 20, size))
        ratio = tl.where(e > 2, 2, e) / (e + 2)  # tanh = e / (e + 2) = 1 - 2 / (e + 2)
        size = tl.where(e > 2, 1 - ratio, ratio)
        x = tl.where(x < 0, -size, size)
    elif NONLINEARITY == "relu":
        x = tl.where(x < 0, 0, x)
    elif NONLINEARITY == "sigmoid":
        e = tl.exp(-size)
        x = tl.where(x < 0, e, 1) / (1 + e)
    elif NONLINEARITY == "softplus":
        e = tl.exp(-size)
        rounded = (1 + e) - 1  # dividing by it takes the rounding of 1 + e out of the logarithm
        x = tl.where(x < 0, 0, x) + tl.where(rounded == 0, e, tl.log(1 + e) * e / rounded)
    return x


@triton.jit
def times_slope(y: tl.tensor, g: tl.tensor, NONLINEARITY: tl.constexpr) -> tl.tensor:
    """y g', from g's output. With "given", `g` is the factor itself."""
    if NONLINEARITY == "tanh":
        y *= 1 - g * g
    elif NONLINEARITY == "relu":
        y = tl.where(g <= 0, 0, y)
    elif NONLINEARITY == "sigmoid":
        y *= g * (1 - g)
    elif NONLINEARITY == "softplus":
        y *= -expm1(-g)
    elif NONLINEARITY == "given":
        y *= g
    return y


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate, which would shrink the state a little at every step."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
