"""An activation that the user brings."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from experiments.steps import Spike
from rnn_layer import RNN, ElmanNetwork, analysis, trace, use_backend
from rnn_layer.equations import activations, elman, recorded
from rnn_layer.functional import recurrence
from tests import oracle
from tests.autograd.test_derivatives import ROUTES, check_two_orders, leaves, ragged

pytestmark = pytest.mark.usefixtures("float64")


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.rand(5) + 0.5), nn.Parameter(torch.tensor(0.3))

    def forward(self, s):
        return torch.tanh(self.gain.square() * s + self.shift)


CALLABLES = {
    "gelu": lambda: F.gelu,
    "sin": lambda: torch.sin,
    "defaults": lambda: F.leaky_relu,
    "lambda": lambda: lambda s: 0.5 * s.clamp(min=0) ** 2,
    "PReLU": lambda: nn.PReLU(5),
    "in place": lambda: nn.ELU(inplace=True),
    "module": Gained,
    "surrogate": lambda: Spike.apply,
    "by unit": lambda: lambda s: torch.cat([s[:, :2].relu(), s[:, 2:].tanh()], 1),
}


@pytest.fixture(autouse=True)
def _never_the_plain_loop(request, monkeypatch):
    if "plain_loop" not in request.node.name:
        monkeypatch.setattr("rnn_layer.dynamics.plain_loop", None)


@pytest.mark.parametrize("leak", [1.0, 0.4])
@pytest.mark.parametrize("name", CALLABLES)
def test_layer_and_step(name, leak, backend):
    rnn = RNN(2, 5, 2, CALLABLES[name](), bidirectional=True, leak=leak)
    x, hx = leaves((4, 3, 2), (4, 3, 5))
    inputs = [x, hx, *rnn.parameters()]
    oracle.assert_same_values_and_gradients(
        rnn(x, hx, **ragged()), oracle.rnn(rnn, x, hx, **ragged()), inputs
    )
    rnn = RNN(2, 5, 2, CALLABLES[name](), leak=leak)
    assert_close(rnn.step(x[0], hx[:2])[1], oracle.rnn(rnn, x[:1], hx[:2])[1])


@pytest.mark.parametrize("segment", [None, 3])
@pytest.mark.parametrize("name", CALLABLES)
def test_network(name, segment, backend):
    net, ids = ElmanNetwork(4, 5, 4, CALLABLES[name](), segment=segment), torch.randint(4, (7, 3))
    ours, theirs = net(ids, ids, lengths=[7, 1, 4]), oracle.elman(net, ids, ids, lengths=[7, 1, 4])
    oracle.assert_same_values_and_gradients(ours, theirs, list(net.parameters()))


@pytest.mark.parametrize("shape", [(), (2,), (3, 2)], ids=str)
def test_gradcheck_of_what_g_closes_over(shape, backend):
    def run(drive, weight, gain):
        return recurrence(
            drive, weight, nonlinearity=lambda s: torch.sin(gain * s), leak=0.7, **ragged()
        )

    check_two_orders(run, leaves((4, 3, 2), (2, 2), shape))


@pytest.mark.parametrize("route", ROUTES)
def test_route_may_take_the_plain_loop(route, backend):
    def of(run):
        return lambda w, x: run(
            x, w[:4].view(2, 2), nonlinearity=lambda s: torch.sin(w[4:].exp() * s)
        )[0].sum()

    point = torch.randn(6), torch.randn(4, 3, 2)
    assert_close(
        ROUTES[route](of(recurrence), *point), ROUTES[route](of(oracle.recurrence), *point)
    )


def test_a_changed_setting_is_read_at_every_call():
    rnn, x = RNN(2, 5, nonlinearity=nn.LeakyReLU()), torch.randn(4, 3, 2)
    for rnn.nonlinearity.negative_slope in torch.linspace(0, 1, 12).tolist():
        assert_close(rnn(x), oracle.rnn(rnn, x))


@pytest.mark.parametrize("kind", [RNN, ElmanNetwork])
def test_its_parameters_are_saved_and_never_reset(kind):
    module = kind(
        2, 5, 1, nn.PReLU(5), leak=nn.Parameter(torch.full((5,), 0.5)), dtype=torch.float32
    )
    module.reset_parameters()
    assert_close(module.state_dict()["nonlinearity.weight"], torch.full((5,), 0.25).float())
    assert module.leak.tolist() == [0.5] * 5
    assert "(nonlinearity): PReLU" in repr(module)


@pytest.mark.parametrize(
    ("name", "g"),
    [
        ("Softmax", nn.Softmax(-1)),
        ("LayerNorm", nn.LayerNorm(4, dtype=torch.float64)),
        ("Linear", nn.Linear(4, 4, dtype=torch.float64)),
        ("glu", F.glu),
        ("normalize", F.normalize),
        ("<lambda>", lambda s: s.roll(1, 1)),
        ("<lambda>", lambda s: s - s.mean(0)),
        ("<lambda>", lambda s: s.cumsum(1)),
    ],
)
def test_one_that_is_not_elementwise_is_refused_by_name(name, g, backend):
    rnn, x = RNN(2, 4, nonlinearity=g), torch.randn(3, 4, 2)
    for call in lambda: rnn(x), lambda: rnn.step(x[0]):
        with pytest.raises(ValueError, match=f"nonlinearity {name}.* is not elementwise"):
            call()


def test_an_operator_that_the_kernels_lack_takes_the_plain_loop():
    net, ids = ElmanNetwork(4, 5, 4, lambda s: torch.sinc(s), leak=0.5), torch.randint(4, (4, 3))
    with pytest.warns(UserWarning, match="nonlinearity <lambda>, because of sinc"):
        ours = net(ids, ids, **ragged())
    oracle.assert_same_values_and_gradients(
        ours, oracle.elman(net, ids, ids, **ragged()), list(net.parameters())
    )
    with use_backend("numba"), pytest.raises(NotImplementedError, match="sinc"):
        net(ids)


def test_trace_and_analysis():
    rnn, x, seen_by_loop = (
        RNN(2, 5, nonlinearity=Gained(), dtype=torch.float32),
        torch.randn(4, 1, 2).float(),
        {},
    )
    with trace(rnn) as seen:
        rnn(x)[1].sum().backward()
    states = [*oracle.rnn(rnn, x, seen=seen_by_loop)[1:], *seen_by_loop[0].values()]
    assert_close(
        seen.state_grads[0, :, 0], torch.stack(torch.autograd.grad(states[0].sum(), states[1:]))
    )
    h = torch.randn(1, 1, 5).float()
    expected = torch.autograd.functional.jacobian(lambda h: oracle.rnn(rnn, x[:1], h)[1], h)
    assert_close(analysis.jacobians(rnn, x[0], h[0]), expected.view(1, 5, 5))
    found = analysis.fixed_points(rnn, x[0, 0], torch.randn(9, 5)).states.float()
    assert_close(rnn.step(x[0].expand(len(found), 2), found[None])[0], found)


@pytest.mark.parametrize(
    "entry", [(F.silu,), (torch.atan, lambda d, a: d * torch.cos(a) * torch.cos(a))]
)
def test_a_named_activation_is_one_entry(entry, backend, monkeypatch):
    name = entry[0].__name__
    monkeypatch.setitem(activations.ACTIVATIONS, name, activations.Activation(*entry))
    drive, weight = leaves((4, 3, 5), (5, 5))
    ours, theirs = (
        recurrence(drive, weight, nonlinearity=name),
        oracle.recurrence(drive, weight, nonlinearity=entry[0]),
    )
    oracle.assert_same_values_and_gradients(ours, theirs, [drive, weight])


def test_the_step_back_by_hand_is_what_runs(backend, monkeypatch):
    drive, weight = leaves((4, 3, 5), (5, 5))
    (expected,) = torch.autograd.grad(recurrence(drive, weight)[0].sum(), drive)
    monkeypatch.setattr(
        elman,
        "step_back",
        lambda later, own, *rest, real=elman.step_back: real(later, 2 * own, *rest),
    )
    monkeypatch.setattr(recorded, "backward", recorded.backward.__wrapped__)
    assert_close(torch.autograd.grad(recurrence(drive, weight)[0].sum(), drive)[0], 2 * expected)
