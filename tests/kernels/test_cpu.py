"""The Numba kernels at sizes that reach every tile shape, block edge and way of sharing work."""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rnn_layer import RNN, SoftmaxHead, convert, scan, trace, use_backend
from rnn_layer.autograd import replay
from rnn_layer.equations import bptt
from rnn_layer.functional import recurrence
from rnn_layer.kernels import cpu, load, reference
from rnn_layer.kernels.cpu import products
from rnn_layer.kernels.timeline import Timeline
from tests import loops, oracle

DTYPES = [torch.float32, torch.float64]
VARIANTS = [(torch.float32, False), (torch.float32, True), (torch.float64, False)]


def whole(*shape, dtype):
    """Small integers, whose products and sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize(("dtype", "may_round"), VARIANTS)
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "sizes",
    [
        (5, 700, 1030),
        (301, 257, 65),
        (3001, 1, 50),
        (3001, 2, 50),
        (2500, 70, 3),
        (97, 513, 1),
        (1, 400, 400),
        (0, 9, 9),
        (130, 17, 600),
        (1301, 17, 80),  # the operands of these two are read where they lie
        (21, 300, 48),
    ],
    ids=str,
)
def test_products_are_exact(dtype, may_round, count, sizes, threads):
    linear, outer = (functools.partial(f, may_round=may_round) for f in (cpu.linear, cpu.outer))
    threads(count)
    rows, depth, columns = sizes
    x, bias, other = (
        whole(*shape, dtype=dtype) for shape in [(rows, depth), (columns,), (rows, columns)]
    )
    for mask in None, torch.rand(rows) < 0.6, torch.zeros(rows, dtype=torch.bool):
        kept = torch.ones(rows, 1) if mask is None else mask[:, None]
        spoiled = x.masked_fill(kept == 0, torch.nan)
        for weight in (
            whole(columns, depth, dtype=dtype),
            whole(depth, columns + 3, dtype=dtype).T[3:],
        ):
            assert torch.equal(linear(spoiled, weight, bias, mask), (x @ weight.T + bias) * kept)
        product = (x * kept).T @ other
        assert torch.equal(outer(spoiled, other, mask), product)
        assert torch.equal(
            outer(other, spoiled, mask, product.T.contiguous().clone()), 2 * product.T
        )
    ids = torch.randint(columns, (rows,))
    assert torch.equal(cpu.sum_by_id(x, ids, columns), x.T @ F.one_hot(ids, columns).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("packs", [True, False])
def test_every_tile_shape(dtype, packs, monkeypatch):
    monkeypatch.setattr("rnn_layer.kernels.cpu.launch.FEWEST_PACKED_USES", 1 if packs else 99)
    for rows, units in itertools.product(range(1, 8), [1, 3, 8, 9, 16, 17, 25, 32, 33, 49, 64, 65]):
        drive, weight, h0 = (
            whole(*shape, dtype=dtype)
            for shape in [(2, rows, units), (units, units), (rows, units)]
        )
        for laid_out in weight, weight.T.contiguous().T:
            _, final = recurrence(drive, laid_out, h0, nonlinearity="identity")
            assert torch.equal(final, drive[1] + (drive[0] + h0 @ weight.T) @ weight.T)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("sizes", [(2, 5, 97), (2, 200, 130), (2, 9, 513)], ids=str)
def test_loop_with_rounded_operands(count, sizes, threads):
    threads(count)
    drive, weight = (
        whole(*sizes, dtype=torch.float32),
        whole(sizes[2], sizes[2], dtype=torch.float32),
    )
    rounding = load("numba with bfloat16 products", drive.device)
    states, _ = bptt.forward(rounding, loops.layer(drive, weight, nonlinearity="identity"))
    assert torch.equal(states[1], drive[1] + drive[0] @ weight.T)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("sizes", [(9, 1, 401), (6, 11, 523), (5, 230, 40), (3, 200, 450)], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_loops_on_several_threads(count, sizes, reverse, threads, float64):
    threads(count)
    steps, rows, units = sizes
    drive, grad, after = torch.randn(3, *sizes)
    timeline = Timeline(
        torch.randint(steps // 2, steps + 1, (rows,)), torch.rand(steps, rows) < 0.2, reverse
    )
    shared = torch.randn(units, units) / units**0.5, torch.randn(rows, units), torch.rand(units)
    ours, plain = (
        loops.each_loop(k, drive, *shared, after, grad, timeline) for k in (cpu, reference)
    )
    assert_close(ours, plain, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softplus"])
def test_activations_are_within_three_units_in_the_last_place(name):
    sizes = torch.logspace(-12, 1.7, 100_000)
    x = torch.cat([sizes, -sizes]).view(1, -1, 20)
    exact = oracle.ACTIVATIONS[name](x.double())
    for dtype, allowed in (
        (torch.float32, 3),
        (torch.float64, 4),
    ):  # in float64 `exact` is rounded too
        states, _ = recurrence(x.to(dtype), torch.zeros(20, 20, dtype=dtype), nonlinearity=name)
        assert ((states - exact) / exact).abs().max() < allowed * torch.finfo(dtype).eps
        assert name == "softplus" or states.abs().max() <= 1


def assert_at_most_twice_the_error(ours, stock, exact):
    for mine, peer, truth in zip(ours, stock, exact, strict=True):
        assert (mine - truth).norm() <= 2 * (peer - truth).norm()


@pytest.mark.parametrize(
    "sizes", [(300, 1, 8, 32), (200, 16, 1, 64), (40, 33, 32, 130), (12, 20, 256, 1024)], ids=str
)
@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_layer_errs_at_most_twice_as_much_as_stock(sizes, nonlinearity):
    steps, rows, inputs, units = sizes
    stock = torch.nn.RNN(inputs, units, nonlinearity=nonlinearity)
    x, grad = torch.randn(steps, rows, inputs), torch.randn(steps, rows, units)

    def run(module, x):
        output, _ = module(x.requires_grad_())
        return output, *torch.autograd.grad(output, [x, *module.parameters()], grad.to(x.dtype))

    exact = run(copy.deepcopy(stock).double(), x.double())
    assert_at_most_twice_the_error(run(convert(copy.deepcopy(stock)), x), run(stock, x), exact)


@pytest.mark.parametrize("sizes", [(2048, 256, 65), (3000, 64, 17), (300, 128, 5000)], ids=str)
def test_head_errs_at_most_twice_as_much_as_stock(sizes):
    rows, units, classes = sizes
    head, h = SoftmaxHead(units, classes, reduction="none"), 3 * torch.randn(rows, units)
    targets, grad = torch.randint(classes, (rows,)), torch.randn(rows)

    def run(module, h, fused):
        h.requires_grad_()
        losses = (
            module(h, targets) if fused else F.cross_entropy(module(h), targets, reduction="none")
        )
        return losses, *torch.autograd.grad(losses, [h, *module.parameters()], grad.to(h.dtype))

    exact = run(copy.deepcopy(head).double(), h.double(), False)
    assert_at_most_twice_the_error(run(head, h, True), run(head, h, False), exact)


@pytest.mark.parametrize("units", [1, 3, 16, 37, 300])
def test_rows_that_are_swept_together_are_as_they_are_alone(units):
    x, gain = torch.randn(6, 11, units), torch.rand(units, requires_grad=True)
    lengths = torch.tensor([6, 0, 6, 3, 6, 6, 1, 6, 6, 5, 6])

    def step(h, x_t):
        h = (gain * h + x_t).log_softmax(1) - x_t.amax(1, keepdim=True).tanh()
        return h, h.sum(1)

    def run(rows, backend="numba"):
        with use_backend(backend):
            h, sums = scan(step, torch.zeros(11, units)[rows], x[:, rows], lengths=lengths[rows])
        return h, sums.T, torch.autograd.grad(h.sin().sum(), gain)[0]

    together, alone = run(slice(None)), [run([row]) for row in range(11)]
    assert_close(together, run(slice(None), "reference"), rtol=1e-4, atol=1e-3)
    for k in 0, 1:
        assert torch.equal(together[k], torch.cat([row[k] for row in alone]))
    x[2, 5, -1] = torch.nan
    assert run(slice(None))[0].isnan().all(1).tolist() == [row == 5 for row in range(11)]


def test_vanishing_gradients_leave_no_denormals(backend):
    rnn, x = RNN(4, 32), torch.randn(400, 3, 4, requires_grad=True)
    with trace(rnn) as seen:
        rnn(x)[1].sum().backward()
    for sizes in seen.state_grads.abs(), x.grad.abs():
        assert (sizes == 0).any()
        assert not ((sizes > 0) & (sizes < torch.finfo().tiny)).any()


@pytest.mark.parametrize(
    ("processor", "blas", "expected"),
    [
        ("znver3", "mkl", True),
        ("znver4", "mkl", False),
        ("znver10", "mkl", False),
        ("sapphirerapids", "mkl", True),
        ("apple-m2", "accelerate", True),
        ("neoverse-n1", "open", False),
    ],
)
def test_the_processor_decides_on_blas(processor, blas, expected):
    assert products.blas_is_faster(processor, f"settings: BLAS_INFO={blas}, BUILD") is expected


def test_large_products_on_blas_give_stocks_results(monkeypatch):
    monkeypatch.setattr(products, "PREFERS_BLAS", True)
    monkeypatch.setattr(products, "launch", None)  # no product may reach our tile
    stock = torch.nn.RNN(257, 259).double()
    x, grad = torch.randn(9, 33, 257).double().requires_grad_(), torch.randn(9, 33, 259).double()

    def run(module):
        output, _ = module(x)
        return output, *torch.autograd.grad(output, [x, *module.parameters()], grad)

    ours, expected = convert(copy.deepcopy(stock)), run(stock)
    for _ in range(replay.CALLS_BEFORE_SCRIPT + 2):
        assert_close(run(ours), expected, rtol=1e-11, atol=1e-11)
