"""Ways in which a recorded step could give another number than its loop, without a word."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

from experiments.steps import ClipGradient, Spike
from rnn_layer import scan, use_backend
from tests import oracle
from tests.scan.compare import assert_same_results, assert_scan_is_the_loop, leaves

pytestmark = pytest.mark.usefixtures("float64")


def of_one_state(following):
    return lambda h, x: (following(h, x),) * 2


DRAWS = {
    "randn": (lambda h: torch.randn(50, 40), 0, 1),
    "randn_like": (torch.randn_like, 0, 1),
    "normal": (lambda h: torch.normal(2.0, 0.5, h.shape), 2, 0.5),
    "normal about the state": (lambda h: torch.normal(h + 1, 3.0), 1, 3),
    "normal_": (lambda h: torch.empty(50, 40).normal_(std=2), 0, 2),
    "rand": (lambda h: torch.rand(50, 40), 0.5, 12**-0.5),
    "uniform_": (lambda h: h.new_empty(h.shape).uniform_(-1, 5), 2, 3**0.5),
    "exponential_": (lambda h: torch.empty_like(h).exponential_(2), 0.5, 0.5),
    "bernoulli": (lambda h: torch.bernoulli(h + 0.2), 0.2, 0.4),
    "dropout": (lambda h: F.dropout(h + 1, 0.2), 1, 0.5),
    "difference of two": (lambda h: torch.randn_like(h) - torch.randn_like(h), 0, 2**0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_noise_is_drawn_for_each_step_row_and_unit(name, in_kernels):
    draw, mean, deviation = DRAWS[name]
    runs = []
    for seed, segment in (1, None), (1, None), (1, 7), (2, None):
        torch.manual_seed(seed)
        runs.append(
            scan(lambda h, _: (h, draw(h)), torch.zeros(50, 40), steps=60, segment=segment)[1]
        )
    assert torch.equal(runs[0], runs[1])
    assert torch.equal(runs[0], runs[2])
    z, other = ((run - mean) / deviation for run in runs[2:])
    assert (z.mean().item(), z.std().item()) == pytest.approx((0, 1), abs=0.015)
    for neighbour in other, *(z.roll(1, axis) for axis in range(3)):
        assert abs((z * neighbour).mean()) < 0.015


def test_backward_meets_the_same_dropout_mask(in_kernels):
    (xs,) = leaves((5, 3, 40))
    _, ys = scan(lambda h, x: (h, F.dropout(x, 0.5)), torch.zeros(3, 1), xs)
    assert_close(torch.autograd.grad(ys.sum(), xs)[0], ys / xs)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.rate, self.drop = nn.Linear(4, 4), 0.5, nn.Dropout(1.0)

    def forward(self, h, x):
        h = self.rate * h + Spike.apply(self.linear(h) + x) + self.drop(x) + h.abs() ** self.rate
        return h, h


def test_nothing_goes_stale(in_kernels, monkeypatch):
    cell, (h, xs) = Cell(), leaves((3, 4), (5, 3, 4))
    for change in [
        lambda: None,
        lambda: setattr(cell, "rate", 0.7),
        cell.eval,
        lambda: monkeypatch.setattr(Spike, "slope", 2.0),
        lambda: cell.linear.weight.data.mul_(2),
        lambda: parametrize.register_parametrization(cell.linear, "weight", nn.Tanh()),
        lambda: cell.linear.parametrizations.weight.original.data.add_(1),
    ]:
        change()
        assert_scan_is_the_loop(cell, h, xs, [h, xs, *cell.parameters()])


def hooked(h):
    h = h * 1
    h.register_hook(lambda grad: 2 * grad)
    return h


def with_a_backward_hook(h):
    module = nn.Tanh()
    module.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))
    return module(h)


def edited_unseen(h):
    h = h * 1
    h.data.clamp_(-0.1, 0.1)
    return h


BEYOND_THE_KERNELS = {
    "item": lambda h: h * h[0, 0].item(),
    "max": lambda h: h / 2 if h.max() > 1 else h,
    "tolist": lambda h: h * h.tolist()[0][0],
    "numpy": lambda h: h * torch.from_numpy(h.detach().numpy() ** 2),
    "tensor": lambda h: h * torch.tensor([h.detach()[0, 0]]),
    "mean, which mixes rows": lambda h: h - h.mean(0),
    "sum, which mixes rows": lambda h: h / (1 + h.square().sum()),
    "add, which mixes rows": lambda h: h + h.T,
    "mul, which mixes rows": lambda h: h * h.sum(1),
    "sub, which mixes rows": lambda h: h - h[0],
    "roll, which mixes rows": lambda h: h.roll(1, 0),
    "_softmax, which mixes rows": lambda h: h.softmax(0),
    "mm, which mixes rows": lambda h: torch.ones(4, 4).tril() @ h,
    "cumsum": lambda h: h.cumsum(1),
    "register_hook": hooked,
    "a backward hook": with_a_backward_hook,
    "clamp_ behind autograd's back": edited_unseen,
    "_to_copy in torch.float16": lambda h: h.half().double(),
    "_to_copy in torch.int64": lambda h: h + (3 * h).long(),
    "view.dtype": lambda h: h + (h.detach().view(torch.int64) > 0),
}


@pytest.mark.parametrize("cause", BEYOND_THE_KERNELS)
def test_plain_loop_with_one_warning_that_names_the_operator_and_line(cause):
    h, xs = leaves((4, 4), (5, 4, 4))
    step = of_one_state(lambda h, x: BEYOND_THE_KERNELS[cause](h + x).tanh())
    with pytest.warns(UserWarning, match=rf"because of {cause}.* at .*test_traps.py:\d+") as caught:
        assert_scan_is_the_loop(step, h, xs, [h, xs])
    assert len(caught) == 1
    with use_backend("numba"), pytest.raises(NotImplementedError, match=cause):
        scan(step, h, xs)


def test_noise_that_rows_share_is_shared():
    with pytest.warns(UserWarning, match="randn without a row for each"):
        _, ys = scan(of_one_state(lambda h, _: h + torch.randn(5)), torch.zeros(3, 5), steps=4)
    assert torch.equal(ys[:, 0], ys[:, 2])
    assert ys.diff(dim=0).std(0).min() > 0


def test_a_generator_of_the_users_own_is_not_disturbed():
    generator = torch.Generator()
    step = of_one_state(lambda h, _: h + torch.randn(3, 5, generator=generator))
    expected = generator.manual_seed(1) and oracle.scan(step, torch.zeros(3, 5), steps=4)
    generator.manual_seed(1)
    with pytest.warns(UserWarning, match="with a generator"):
        assert_close(scan(step, torch.zeros(3, 5), steps=4), expected)


@pytest.mark.parametrize("kind", ["module", "function", "running sum"])
def test_writes_to_closed_over_tensors_happen_once_a_step(kind):
    (h, xs), results = leaves((3, 4), (5, 3, 4)), []
    for run in scan, oracle.scan:
        norm = nn.BatchNorm1d(4)
        following = {
            "module": lambda h, x, n=norm: n(h + x),
            "function": lambda h, x, n=norm: F.batch_norm(
                h + x, n.running_mean, n.running_var, training=True
            ),
            "running sum": lambda h, x, n=norm: h + x * n.running_mean.add_(1).clone(),
        }[kind]
        with pytest.warns(UserWarning, match="plain loop") if run is scan else torch.enable_grad():
            results.append((run(of_one_state(following), h, xs), norm.state_dict()))
    assert_close(*results)


def test_a_function_of_a_weight_gets_each_steps_gradient():
    h, xs, weight = leaves((3, 4), (5, 3, 4), (4, 4))
    step = of_one_state(lambda h, x: torch.tanh(h @ ClipGradient.apply(weight, 0.1) + x))
    with pytest.warns(UserWarning, match="ClipGradient"):
        assert_scan_is_the_loop(step, h, xs, [weight])


def test_a_carry_that_is_changed_in_place():
    def step(h, x):
        h += x
        return h, h

    xs = torch.randn(5, 3, 4)
    with pytest.warns(UserWarning, match="add_ on a tensor that is not the step's own"):
        assert_close(scan(step, torch.zeros(3, 4), xs), oracle.scan(step, torch.zeros(3, 4), xs))


@pytest.mark.parametrize("with_gradients", [False, True])
def test_code_that_no_operator_shows(with_gradients):
    def hidden(h):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return h.sin()

    step, xs = of_one_state(lambda h, x: hidden(h) + x), torch.randn(5, 3, 4)
    with (
        pytest.warns(UserWarning, match="outside PyTorch's operators"),
        torch.set_grad_enabled(with_gradients),
    ):
        assert_close(scan(step, xs[0], xs), oracle.scan(step, xs[0], xs))


@pytest.mark.parametrize("where", ["xs", "carry"])
def test_large_integers_stay_exact(where):
    big = torch.arange(2**24, 2**24 + 4)
    call = {
        "xs": (lambda h, t: (h, (h + t % 2).float()), torch.zeros(1, 1).float(), big),
        "carry": (lambda t, _: (t + 1, t % 2), big[:1]),
    }[where]
    with pytest.warns(UserWarning, match="integers"):
        _, ys = scan(*call, steps=4)
    assert ys.flatten().tolist() == [0, 1, 0, 1]


class Impure:
    def __init__(self):
        self.t, self.noise, self.seen = 0, torch.randn(9, 3, 4), []

    def counts(self, h, x):
        self.t += 1
        return h + self.t, h

    def indexes(self, h, x):
        self.t += 1
        return h + self.noise[self.t], h

    def indexes_beyond_the_kernels(self, h, x):
        self.t += 1
        return h * h.max().item() + self.noise[self.t], h

    def appends(self, h, x):
        self.seen.append(h.tanh().detach())
        return h + x, h

    def forces_at_random(self, h, x):
        return x if random.random() < 1e-9 else h, h

    def draws_in_numpy(self, h, x):
        return h + torch.from_numpy(np.random.randn(3, 4)), h


@pytest.mark.parametrize("name", [name for name in vars(Impure) if not name.startswith("_")])
def test_an_impure_step_is_an_error_every_time(name):
    for _ in range(2):
        with pytest.raises(RuntimeError, match="Steps must be pure"):
            scan(getattr(Impure(), name), torch.ones(3, 4), torch.ones(5, 3, 4))


def test_a_mask_keeps_nan_and_where_does_not_spread_it(in_kernels):
    xs = torch.tensor([[[torch.nan, 1.0]]], requires_grad=True)
    mask = torch.tensor([False, True])
    _, (product, choice) = scan(
        lambda h, x: (h, (x * mask, x.where(mask, 0))), torch.zeros(1, 2), xs
    )
    oracle.near(product, [torch.nan, 1])
    oracle.near(choice, [0, 1])
    oracle.near(torch.autograd.grad(choice, xs, torch.tensor([[[torch.nan, 2.0]]]))[0], [0, 2])


@pytest.mark.parametrize("name", ["numba", "reference"])
def test_nan_in_padding(name):
    h, xs, weight = leaves((3, 4), (5, 3, 4), (4, 4))
    step, lengths = (
        of_one_state(lambda h, x: torch.tanh((h + x / x.norm(dim=1, keepdim=True)) @ weight)),
        [2, 0, 5],
    )
    padding = (torch.arange(5)[:, None] >= torch.tensor(lengths))[..., None]
    with use_backend(name):
        ours = scan(step, h, xs.masked_fill(padding, torch.nan), lengths=lengths)
    assert_same_results(ours, oracle.scan(step, h, xs, lengths=lengths), [h, xs, weight])


def test_no_grad_and_detach_inside_the_step(in_kernels):
    h, xs, weight = leaves((3, 4), (5, 3, 4), (4, 4))

    def following(h, x):
        with torch.no_grad():
            gate = torch.sigmoid(h @ weight)
        return gate * x + h.data * h + torch.tanh(h @ weight.detach() + h.detach() @ weight)

    assert_scan_is_the_loop(of_one_state(following), h, xs, [h, xs, weight])


@pytest.mark.parametrize("segment", [None, 2])
def test_an_edit_before_backward_is_noticed(segment, in_kernels):
    h, xs, weight = leaves((3, 4), (5, 3, 4), (4, 4))
    final, _ = scan(of_one_state(lambda h, x: torch.tanh(h @ weight + x)), h, xs, segment=segment)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        final.sum().backward()


def test_a_sum_over_a_long_time_loses_nothing(in_kernels):
    bias = torch.zeros(3, dtype=torch.float32, requires_grad=True)
    _, ys = scan(lambda h, _: (h, h + bias), torch.zeros(1, 3).float(), steps=300_000)
    ys.backward(torch.full_like(ys, 0.1))
    oracle.near(bias.grad, [30_000] * 3, 0.002)
