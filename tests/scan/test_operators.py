"""Each operator that the kernels take, against torch: at ordinary numbers, kinks and extremes."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from rnn_layer import scan
from tests.scan.compare import assert_scan_is_the_loop, leaves

pytestmark = pytest.mark.usefixtures("in_kernels")

OF_TORCH = """neg abs sign sgn floor ceil round trunc frac sqrt rsqrt reciprocal square exp exp2
    expm1 log log2 log10 log1p logit sin cos tan asin acos atan sinh cosh tanh asinh atanh erf
    sigmoid isnan isinf isfinite logical_not nan_to_num"""
ACTIVATIONS = """relu relu6 elu selu celu gelu silu mish softplus softsign tanhshrink logsigmoid
    leaky_relu rrelu hardtanh hardsigmoid hardswish hardshrink softshrink"""
UNARY = {
    **{name: getattr(torch, name) for name in OF_TORCH.split()},
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with options": lambda x: F.softplus(x, 3, 2),
    "elu with alpha": lambda x: F.elu(x, 0.3),
    "threshold": lambda x: F.threshold(x, 0.5, -2),
    "prelu": lambda x: F.prelu(x, x.new_tensor([0.3])),
    "clamp": lambda x: x.clamp(-1, 0.5),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(1),
    "powers": lambda x: x**3 + x**-2 + x**0,
    "root": lambda x: x**0.5,
    "any power": lambda x: x**1.7,
    "power of a number": lambda x: 2**x,
    "from a number": lambda x: 1 - 2 / x,
    "masked_fill": lambda x: x.masked_fill(x > 0, 3),
    "logic": lambda x: ((x > 0) & (x < 2)) | ~(x != -1) ^ (x >= 3),
    "in place": lambda x: x.clone().mul_(2).add_(x, alpha=0.5).clamp_(min=-1).tanh_(),
}
BINARY = {
    **{
        name: getattr(torch, name)
        for name in [
            "add",
            "sub",
            "mul",
            "div",
            "maximum",
            "minimum",
            "lt",
            "le",
            "gt",
            "ge",
            "eq",
            "ne",
        ]
    },
    **{name: getattr(torch, name) for name in ["logical_and", "logical_or", "logical_xor"]},
    "clamp": lambda a, b: a.clamp(min=b),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "mask": lambda a, b: a * (b > 0),
}
SMOOTH = {
    **{name: getattr(torch, name) for name in ["atan2", "hypot", "fmod", "remainder"]},
    "pow": lambda a, b: a.abs() ** b,
    "lerp": lambda a, b: torch.lerp(a, b, a),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=2) + torch.addcdiv(b, a, b),
    "rounded division": lambda a, b: a * torch.div(a, b, rounding_mode="floor").detach(),
}
ROWS = {
    "sum": lambda x: x.sum(1, keepdim=True) * x,
    "mean": lambda x: x - x.mean(-1)[:, None],
    "extremes": lambda x: x.relu().amax(1, True) * x + x.amin(1, True),
    "norms": lambda x: sum(x.norm(p, 1, True) for p in (1, 2, 3, math.inf)) * x,
    "norm of zero": lambda x: x + (0 * x).norm(dim=1, keepdim=True),
    "normalize": F.normalize,
    "variance": lambda x: x * x.var(1, keepdim=True) + x.std(1, correction=0, keepdim=True),
    "softmax": lambda x: x.softmax(1) + F.softmin(x, 1) + F.log_softmax(x, -1),
    "logsumexp": lambda x: x - x.logsumexp(1, True),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]) + F.rms_norm(x, x.shape[1:]),
    "groups": lambda x: (
        x.unflatten(1, (2, -1)).softmax(2).flatten(1) + x.view(len(x), -1, 2).softmax(1).flatten(1)
    ),
    "dot": lambda x: x * torch.einsum("bi,bi->b", x, x.flip(1))[:, None],
    "vector": lambda x: x * (x @ torch.linspace(-1, 1, x.shape[1])).unsqueeze(1),
    "glu": lambda x: F.glu(x).repeat(1, 2),
    "chunks": lambda x: (
        torch.cat(x.chunk(2, 1)[::-1], 1) * torch.cat(x.split([1, x.shape[1] - 1], 1)[::-1], 1)
    ),
    "roll": lambda x: x.roll(1, 1) - x.flip(1),
    "strides": lambda x: torch.stack([x[:, 1::2], x[:, ::2].sin()], 2).flatten(1),
    "assignment": lambda x: assigned(x),
}


def assigned(x):
    result = torch.zeros(x.shape)
    result[:, 1:] = x[:, :-1]
    result[:, 0] += x[:, 1].sin()
    return result


def applied(function, *inputs):
    """Values and gradients, by `scan` and by torch."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    results = (
        scan(lambda _, x: (None, function(*x)), None, [x[None] for x in inputs])[1][0],
        function(*inputs),
    )
    if not results[1].requires_grad:
        return results
    upstream = (
        torch.rand(results[1].shape, generator=torch.Generator().manual_seed(0)).to(results[1])
        + 0.5
    )
    grads = [
        torch.autograd.grad(result, inputs, upstream, materialize_grads=True) for result in results
    ]
    return tuple(zip(results, grads, strict=True))


KINKS = [-6, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 6]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", UNARY)
def test_unary(name, dtype):
    x = torch.cat(
        [torch.tensor(KINKS), torch.randn(60) * 2, torch.tensor([-30, -1e-4, 1e-4, 30])]
    ).to(dtype)
    tolerance = 1e-11 if dtype == torch.float64 else 2e-5
    x = x.clamp(0, 1) if name == "logit" else x
    ours, theirs = applied(UNARY[name], x.view(3, -1))
    if name == "hardsigmoid":  # torch's own slope has only float32's digits
        theirs = applied(lambda v: F.relu6(v + 3) / 6, x.view(3, -1))[1]
    assert_close(ours, theirs, rtol=tolerance, atol=tolerance / 10, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_nan_and_large_numbers(name):
    x = torch.tensor([[math.nan, 1e4, -1e4, 3e7, 1e-30]])
    with torch.no_grad():
        assert_close(*applied(UNARY[name], x), equal_nan=True)


@pytest.mark.parametrize("name", BINARY)
def test_binary_at_ties_and_with_nan(name, float64):
    a, b = torch.meshgrid(*[torch.tensor([*KINKS, 0.3])] * 2, indexing="ij")
    assert_close(*applied(BINARY[name], a, b), equal_nan=True)
    a, b = torch.meshgrid(*[torch.tensor([math.nan, math.inf, -math.inf, 0, 1])] * 2, indexing="ij")
    with torch.no_grad():
        assert_close(*applied(BINARY[name], a, b), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SMOOTH)
def test_other_binary(name, dtype):
    assert_close(*applied(SMOOTH[name], *torch.randn(2, 3, 19, dtype=dtype)))


@pytest.mark.parametrize("shape", [(1, 6), (6, 6), (3, 150)], ids=str)
@pytest.mark.parametrize("name", ROWS)
def test_across_units(name, shape, float64):
    assert_close(*applied(ROWS[name], torch.randn(shape)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sin", "cos", "erf"])
def test_functions_are_within_four_units_in_the_last_place(name, dtype):
    top = {"exp": 1.9, "expm1": 1.9, "sin": 7, "cos": 7, "erf": 1}.get(name, 37)
    sizes = torch.logspace(-37, top, 20_000, dtype=torch.float64).to(dtype)
    x = torch.stack([sizes, sizes / (1 + 2 * sizes) if "log" in name else -sizes])
    with torch.no_grad():
        ours, exact = applied(UNARY[name], x)[0], UNARY[name](x.double())
    assert ((ours - exact) / exact).nan_to_num().abs().max() < 4 * torch.finfo(dtype).eps


TAME = [
    "tanh",
    "sigmoid",
    "relu",
    "gelu",
    "elu",
    "softplus",
    "sin",
    "abs",
    "silu",
    "hardtanh",
    "clamp",
    "softsign",
    "atan",
]
COMBINE = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    BINARY["where"],
    BINARY["mask"],
    SMOOTH["lerp"],
]


@settings(max_examples=120)
@given(st.data())
def test_random_steps(data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 1000)))
    steps, (rows, units) = (
        draw(st.integers(1, 5)),
        draw(st.sampled_from([(1, 4), (4, 4), (6, 6), (3, 18), (9, 2)])),
    )
    state, shapes = (rows, units), [(), (units,), (rows, 1), (rows, units)]
    tensors = leaves(state, state, (steps, *state), (units, units), (units, 3), (3, units), *shapes)
    first, second, xs, square, down, up, *fixed = tensors = [
        t.detach().double().requires_grad_() for t in tensors
    ]
    moves = [
        *(lambda a, _, f=UNARY[name]: f(a) for name in TAME),
        *(
            lambda a, _, f=ROWS[name]: f(a).to(a.dtype)
            for name in ROWS
            if name not in ("vector", "assignment")
        ),
        *COMBINE * 2,
        *(lambda a, _, c=c: a * c for c in fixed),
        *[lambda a, b: a @ square + b, lambda a, _: F.linear(a, square), lambda a, _: a @ down @ up]
        * 3,
        lambda a, b: a.detach() * b,
    ]
    index = st.integers(0, 10)
    recipe = draw(st.lists(st.tuples(st.sampled_from(moves), index, index), min_size=2, max_size=7))
    picks = draw(st.tuples(index, index))

    def step(carry, x):
        values = [*carry, x]
        for move, a, b in recipe:
            values.append(move(values[~(a % len(values))], values[b % len(values)]))
        return (values[-1].tanh(), values[picks[0] % len(values)].clone()), values[
            picks[1] % len(values)
        ]

    lengths = torch.randint(steps + 1, (rows,)) if draw(st.booleans()) else None
    options = {
        "lengths": lengths,
        "reverse": draw(st.booleans()),
        "segment": draw(st.sampled_from([None, 2])),
    }
    assert_scan_is_the_loop(step, (first, second), xs, tensors, **options)
