"""What `scan` takes and returns, and how it meets the rest of PyTorch."""

import collections

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from experiments.steps import STEPS, Setting, Spike
from rnn_layer import RNN, analysis, scan, scanning, trace, use_backend
from rnn_layer.kernels import reference
from tests import oracle
from tests.autograd.test_derivatives import ROUTES, check_two_orders
from tests.scan.compare import assert_scan_is_the_loop, floats, leaves

Pair = collections.namedtuple("Pair", "fast slow")


@pytest.mark.parametrize(
    ("steps", "units", "backend_name", "is_plain"),
    [(5, 8, "auto", True), (6, 8, "auto", False), (5, 600, "auto", False), (5, 8, "numba", False)],
)
def test_only_a_brief_scan_is_not_recorded(steps, units, backend_name, is_plain, monkeypatch):
    monkeypatch.undo()
    recorded, calls = scanning._recorded, []
    monkeypatch.setattr(scanning, "_recorded", lambda *given: calls.append(1) or recorded(*given))
    xs = torch.randn(steps, 3, units)
    with use_backend(backend_name):
        _, sums = scan(lambda total, x: (total + x,) * 2, torch.zeros(3, units), xs)
    assert_close(sums, xs.cumsum(0))
    assert (not calls) == is_plain


def test_structures(backend, float64):
    fast, slow, u, weight = tensors = leaves((3, 2, 5), (3,), (4, 3, 5), (5, 5))
    xs = {
        "u": u,
        "flags": [torch.rand(4, 3) < 0.5, torch.randint(3, (4, 3, 1))],
        "clock": torch.rand(4),
        "no": None,
    }

    def step(carry, x):
        (fast, slow), (flag, count) = carry["pair"], x["flags"]
        fast = torch.tanh(fast + (x["u"] @ weight * (count + 1))[:, None] * x["clock"])
        slow = torch.where(flag & carry["was"], slow, fast.mean((1, 2)))
        return {"pair": Pair(fast, slow), "was": flag}, [fast[:, 1], {"up": slow > 0, "none": None}]

    init = {"pair": Pair(fast, slow), "was": torch.ones(3, dtype=torch.bool)}
    assert_scan_is_the_loop(step, init, xs, tensors, lengths=[4, 1, 3])
    assert type(scan(step, init, xs)[0]["pair"]) is Pair


def test_without_xs_y_or_carry(backend):
    assert_close(
        scan(lambda h, _: (2 * h, None), torch.ones(2, 1), steps=3), (torch.full((2, 1), 8.0), None)
    )
    xs = torch.randn(4, 2, 3)
    assert_close(scan(lambda _, x: (None, x.sin()), None, xs), (None, xs.sin()))
    assert scan(lambda h, x: (h + x, h), torch.ones(0, 3), xs[:, :0])[1].shape == (4, 0, 3)


@pytest.mark.parametrize(
    ("message", "misuse"),
    [
        ("needs steps", lambda step, h, xs: scan(step, h)),
        ("one T", lambda step, h, xs: scan(step, h, (xs, xs[1:]))),
        ("steps=2", lambda step, h, xs: scan(step, h, xs, steps=2)),
        ("larger than 0", lambda step, h, xs: scan(step, h, xs[:0])),
        ("init must hold tensors", lambda step, h, xs: scan(step, (h, 0), xs)),
        ("must be callable", lambda step, h, xs: scan(h, step, xs)),
        (r"must return \(carry, y\)", lambda step, h, xs: scan(lambda h, x: h, h, xs)),
        ("must keep its structure", lambda step, h, xs: scan(lambda h, x: ((h, h), h), h, xs)),
        ("length 9 is out of range", lambda step, h, xs: scan(step, h, xs, lengths=[9, 1])),
        (
            r"shape \(2, ...\)",
            lambda step, h, xs: scan(lambda h, x: (h, h.sum()), h, xs, lengths=[1, 1]),
        ),
        ("segment must be greater", lambda step, h, xs: scan(step, h, xs, segment=0)),
        ("must match the size", lambda step, h, xs: scan(step, h, xs[..., :2])),
    ],
)
def test_errors_name_the_cause(message, misuse):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        misuse(lambda h, x: (h + x, h), torch.ones(2, 3), torch.ones(4, 2, 3))


def model(run):
    """A scalar function of flat parameters and x, with fixed tensors derived inside the step."""

    def function(w, x):
        square, gains, scale = w[:4].view(2, 2), w[4:6], w[6]

        def step(carry, u):
            v, mean = carry
            v = v + gains.sigmoid() * (nn.functional.linear(v.tanh(), square * scale) + u - v)
            return (v, mean + v.softmax(1)[:, :1] * scale), v * mean

        (v, mean), ys = run(step, (x[0], x[0, :, :1]), x, lengths=[4, 0, 3])
        return ys.sin().sum() + (v * mean).cos().sum()

    return function


@pytest.mark.parametrize("route", ROUTES)
def test_route(route, backend, float64, monkeypatch):
    point = torch.randn(7), torch.randn(4, 3, 2)
    expected = ROUTES[route](model(oracle.scan), *point)
    plain = (
        "jacfwd of jacfwd",
        "jacfwd of hessian",
        "functionalize",
        "dispatch mode",
        "counting operations",
    )
    if backend != "reference" and route not in plain:
        monkeypatch.setattr("rnn_layer.scanning.plain_loop", None)
        monkeypatch.setattr(reference, "walk", None)
    assert_close(ROUTES[route](model(scan), *point), expected)


def test_gradcheck(in_kernels, float64):
    check_two_orders(model(scan), leaves((7,), (4, 3, 2)))


def test_a_function_under_forward_mode_is_asked_for_its_own_tangent():
    class Doubling(Spike):
        @staticmethod
        def jvp(ctx, dot):
            return 2 * dot

    xs = torch.randn(3, 2, 2)
    with torch.autograd.forward_ad.dual_level():
        duals = torch.autograd.forward_ad.make_dual(xs, xs)
        with pytest.warns(UserWarning, match="in forward mode"):
            _, ys = scan(lambda h, x: (h, Doubling.apply(x)), xs[0], duals)
        assert_close(torch.autograd.forward_ad.unpack_dual(ys).tangent, 2 * xs)


@pytest.mark.parametrize(("randomness", "equal"), [("same", True), ("different", False)])
def test_vmap_randomness(randomness, equal, in_kernels):
    def run(h):
        return scan(lambda h, _: (h + torch.randn_like(h), None), h, steps=3)[0]

    assert torch.equal(*torch.vmap(run, randomness=randomness)(torch.zeros(2, 3, 4))) == equal


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, in_kernels):
    cell = nn.GRUCell(3, 5)
    with mode():
        inputs = lambda h, x: (cell(x, h),) * 2, torch.randn(2, 5), torch.randn(4, 2, 3)
        assert_close(scan(*inputs, segment=3), oracle.scan(*inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name", ["relu_outside", "one_mask_for_each_row", "coupled_oscillators", "cell"]
)
def test_autocast_gives_the_loops_dtypes_and_errs_no_more(name, dtype, in_kernels):
    setting = Setting(20, 6, 100)
    if name == "cell":  # its carry turns to half precision at the first step
        cell = setting.module(nn.RNNCell(100, 100))
        call = lambda h, x: (cell(x, h), h), setting.state(), setting.drive()
    else:
        call = STEPS[name](setting)

    def run(loop, enabled):
        with torch.autocast("cpu", dtype, enabled):
            results = floats(loop(*call))
        return *results, *torch.autograd.grad(
            sum(r.float().sin().sum() for r in results), setting.learned
        )

    for ours, plain, exact in zip(
        run(scan, True), run(oracle.scan, True), run(oracle.scan, False), strict=True
    ):
        assert ours.dtype == plain.dtype
        assert (ours - exact).norm() <= 2 * (plain - exact).norm()


def test_off_the_cpu_it_is_the_plain_loop_without_a_warning():
    with torch.device("meta"):
        _, ys = scan(lambda h, x: (h + x.cumsum(1), h), torch.empty(2, 3), torch.empty(4, 2, 3))
    assert ys.shape == (4, 2, 3)


def test_scan_and_a_layer_inside_a_step(float64):
    rnn, (h, xs) = RNN(3, 3), leaves((2, 3), (4, 2, 3))

    def step(h, x):
        h, _ = scan(lambda v, _: (torch.tanh(v + x), None), h, steps=2)
        return h, rnn.step(h)[0]

    with use_backend("numba"):
        assert_scan_is_the_loop(step, h, xs, [h, xs, *rnn.parameters()])


def test_segments_keep_only_their_carries(in_kernels):
    setting, sizes = Setting(60, 4, 32), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        scan(*STEPS["current_form"](setting), segment=10)
    assert max(sizes, default=0) <= 32 * 32


@pytest.mark.parametrize("reverse", [False, True])
def test_trace(backend, reverse, float64):
    setting, seen = Setting(5, 3, 4), []
    step, init, xs = STEPS["coupled_oscillators"](setting)
    options = {"lengths": [5, 0, 3], "reverse": reverse}

    def noting(carry, x):
        seen.append(step(carry, x))
        return seen[-1]

    def loss(results):
        return sum(each.sin().sum() for each in floats(results))

    with trace() as t:
        assert t.states is None
        total = loss(scan(step, init, xs, segment=2, **options))
        assert t.state_grads is None
        total.backward()
    total = loss(oracle.scan(noting, init, xs, **options))
    real = (torch.arange(5)[:, None] < torch.tensor([5, 0, 3]))[..., None]
    for k in range(2):
        states = [carry[k] for carry, _ in seen[:: -1 if reverse else 1]]
        assert_close(t.states[k], torch.stack(states) * real)
        assert_close(
            t.state_grads[k], torch.stack(torch.autograd.grad(total, states, retain_graph=True))
        )


def test_analysis_of_a_step_is_that_of_the_same_layer():
    rnn = RNN(2, 3, leak=0.5, noise_std=1.0)
    rnn.weight_hh_l0.data = 2 * torch.eye(3) + torch.randn(3, 3) / 9
    cell, drop = nn.RNNCell(2, 3), nn.Dropout(0.5)
    cell.load_state_dict(
        {name.removesuffix("_l0"): value for name, value in rnn.state_dict().items()}
    )

    def step(carry, x):
        h = torch.cat([carry["a"], carry["b"][:, None]], 1)
        h = 0.5 * h + 0.5 * drop(cell(x, h)) + torch.randn_like(h)
        return split(h), None

    def split(h):
        return {"a": h[:, :2], "b": h[:, 2]}

    x, h = torch.randn(30, 4, 2), torch.rand(4, 3)
    assert_close(analysis.jacobians(step, x[0], split(h)), analysis.jacobians(rnn, x[0], h))
    assert_close(
        analysis.lyapunov_exponents(step, x, split(h), count=2),
        analysis.lyapunov_exponents(rnn, x, h, count=2),
    )
    guesses, still = torch.rand(200, 3) * 2 - 1, torch.zeros(2)
    ours, layers = (
        analysis.fixed_points(step, still, split(guesses)),
        analysis.fixed_points(rnn, still, guesses),
    )
    states = torch.cat([ours.states["a"], ours.states["b"][:, None]], 1)
    distances, nearest = torch.cdist(states, layers.states).min(1)
    assert len(states) == len(layers.states) > 2
    assert distances.max() < 1e-6
    assert torch.equal(ours.stable, layers.stable[nearest])
