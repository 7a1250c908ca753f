"""Code that was written for `nn.RNN`, and tools that take any module."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rnn_layer import RNN, ElmanNetwork, SoftmaxHead, analysis, convert, kernels, use_backend
from tests import oracle


def test_a_subclass_sets_its_own_first_weights():
    class Identity(RNN):
        def reset_parameters(self):
            super().reset_parameters()
            self.weight_hh_l0.data = torch.eye(4) * self.effective_leak

    assert torch.equal(Identity(3, 4, leak=0.5).weight_hh_l0, torch.eye(4) / 2)


def test_it_is_found_by_type():
    model = nn.Sequential(RNN(3, 4), convert(nn.RNN(4, 4)), nn.Linear(4, 4))
    assert [isinstance(module, nn.RNNBase) for module in model] == [True, True, False]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("steps", [1, 12])
def test_results_are_no_views(steps, batch_first, backend):
    rnn, x = RNN(3, 4, batch_first=batch_first), torch.randn(steps, 2, 3)
    for _ in range(10):  # past the point where a call is replayed
        assert not any(result.detach_().requires_grad for result in rnn(x))
        expected = rnn(x)[0].relu()
        assert_close(rnn(x)[0].relu_(), expected)
        with torch.no_grad():
            output, _ = rnn(x)
        output += rnn.bias_hh_l0
        assert torch.autograd.grad(output.sum(), rnn.bias_hh_l0)[0].tolist() == [2 * steps] * 4


def test_operations_are_counted():
    x, counts = torch.randn(12, 4, 5), []
    for module in RNN(5, 16), nn.RNN(5, 16):
        with FlopCounterMode(display=False) as counter:
            module(x)
        counts.append(counter.get_total_flops())
    assert counts == [32_256] * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.net, self.head = RNN(3, 4, 2), ElmanNetwork(4, 5, 6), SoftmaxHead(6, 2)

    def forward(self, x):
        output, h_n = self.rnn(x)
        return self.head(self.net.classify(output)), h_n


def test_symbolic_trace():
    model, x = Model(), torch.randn(12, 2, 3)
    traced = torch.fx.symbolic_trace(model)
    assert [n.target for n in traced.graph.nodes if n.op == "call_module"] == ["rnn", "net", "head"]
    assert_close(traced(x), model(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
def test_jit_trace():
    rnn, x = RNN(3, 4, 2, bidirectional=True), torch.randn(12, 2, 3)
    traced, other = torch.jit.trace(rnn, x), torch.randn(7, 5, 3)
    oracle.assert_same_values_and_gradients(traced(other), rnn(other), list(rnn.parameters()))


def test_complex_weights(backend):
    stock, x = (
        nn.RNN(3, 4, 2, dtype=torch.complex128),
        torch.randn(12, 2, 3, dtype=torch.complex128) / 4,
    )
    ours, results = convert(copy.deepcopy(stock)), []
    for module in ours, stock:
        output, h_n = module(x)
        results.append(
            (output, h_n, torch.autograd.grad(output.abs().sum(), list(module.parameters())))
        )
    assert_close(*results)


@pytest.mark.parametrize("name", ["reference", "numba"])
def test_a_checkpoint_recomputes_outside_the_chosen_back_end(name):
    rnn, x, grads = RNN(3, 4, leak=0.5), torch.randn(12, 2, 3), []
    for run in rnn, lambda x: checkpoint(rnn, x, use_reentrant=False):
        with use_backend(name), torch.autocast("cpu"):
            output, _ = run(x)
        grads.append(torch.autograd.grad(output.float().sum(), list(rnn.parameters())))
    assert_close(*grads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_reference_in_half_precision_as_it_runs_off_the_cpu(dtype, monkeypatch):
    net, x = ElmanNetwork(5, 20, 7, leak=nn.Parameter(torch.rand(20))), torch.randn(9, 4, 5)
    inputs, results = (x, torch.randint(7, (9, 4))), []
    monkeypatch.setattr("rnn_layer.checks.plan", lambda _, dtype: ("reference", dtype))
    for enabled in True, False:
        with torch.autocast("cpu", dtype, enabled), use_backend("reference"):
            loss, h_n = net(*inputs, lengths=[9, 0, 3, 5])
        results.append((loss, h_n, *torch.autograd.grad(loss, list(net.parameters()))))
    for ours, exact in zip(*results, strict=True):
        assert ours.dtype == torch.float32
        assert 0 < (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("leak", [1.5, torch.full((4,), 1.25), 0], ids=str)
@pytest.mark.parametrize("gradients", [False, True])
def test_a_leak_that_is_set_later_is_checked(leak, gradients):
    rnn, x = RNN(3, 4), torch.randn(5, 2, 3)
    rnn.leak = leak
    for call in (
        lambda: rnn(x),
        lambda: rnn.step(x[0]),
        lambda: analysis.jacobians(rnn, x[0], torch.zeros(2, 4)),
    ):
        with (
            pytest.raises(ValueError, match=r"leak .* is out of range"),
            torch.set_grad_enabled(gradients),
        ):
            call()


def test_a_leak_with_a_history_is_refused_and_parametrize_serves():
    class Inverse(nn.Module):
        def forward(self, tau):
            return 1 / tau

    with pytest.raises(ValueError, match="parametrize"):
        RNN(3, 4, leak=1 / nn.Parameter(torch.full((4,), 5.0)))
    rnn, x = RNN(3, 4, leak=nn.Parameter(torch.ones(4))), torch.randn(5, 2, 3)
    parametrize.register_parametrization(rnn, "leak", Inverse())
    rnn.parametrizations.leak.original.data.fill_(5)
    rnn.reset_parameters()
    oracle.near(rnn.effective_leak, [0.2] * 4)
    oracle.assert_same_values_and_gradients(rnn(x), oracle.rnn(rnn, x), list(rnn.parameters()))


@pytest.mark.parametrize("leak", [[0.5, 0.25], np.array([0.5, 0.25])], ids=type)
def test_a_leak_as_a_list_or_an_array(leak):
    assert RNN(3, 2, leak=leak).state_dict()["leak"].tolist() == [0.5, 0.25]


@pytest.mark.parametrize(
    ("message", "misuse"),
    [
        ("leak must be a number, or 4 of them, but got str", lambda: RNN(3, 4, leak="half")),
        ("noise_std must be a number, but got Tensor", lambda: RNN(3, 4, noise_std=torch.ones(4))),
        ("got the class GELU", lambda: RNN(3, 4, nonlinearity=nn.GELU)),
        (
            "got torch.nn.modules.rnn.RNN: rnn_layer.convert",
            lambda: analysis.fixed_points(nn.RNN(3, 4), torch.zeros(3), torch.zeros(5, 4)),
        ),
        (
            "Integers are ids",
            lambda: analysis.fixed_points(RNN(3, 4), torch.tensor([0, 1, 0]), torch.zeros(5, 4)),
        ),
        (
            "integers holds ids",
            lambda: analysis.fixed_points(RNN(3, 4), torch.tensor([0, 7, 0]), torch.zeros(5, 4)),
        ),
    ],
)
def test_messages_have_a_name(message, misuse):
    with pytest.raises((TypeError, RuntimeError, IndexError), match=message):
        misuse()


def test_deepcopy_after_parametrize_and_a_cast():
    rnn, x = RNN(3, 4).double(), torch.randn(12, 2, 3)
    parametrize.register_parametrization(rnn, "weight_hh_l0", nn.Tanh())
    assert_close(copy.deepcopy(rnn.float())(x), rnn(x))


def test_modules_pickled_by_the_first_release():
    path, classes = Path(__file__).with_name("modules_0_1.pt"), [RNN, ElmanNetwork, nn.ModuleList]
    with torch.serialization.safe_globals([*classes, set]):
        saved = torch.load(path, weights_only=True)
    assert_close([module.float()(saved["x"]) for module in saved["modules"]], saved["results"])


def test_mode_names_the_activation():
    modes = [RNN(3, 4, nonlinearity=g).mode for g in ("tanh", "relu", "softplus", torch.sin)]
    assert modes == ["RNN_TANH", "RNN_RELU", "RNN_SOFTPLUS", "RNN_CUSTOM"]


@pytest.mark.parametrize("steps", [1, 2])
def test_our_backward_runs_at_every_size(steps, monkeypatch):
    chosen, calls = kernels.load("auto", torch.device("cpu")), []
    monkeypatch.setattr(
        chosen,
        "time_loop",
        lambda loop, run=chosen.time_loop: calls.append(loop.reverse) or run(loop),
    )
    SoftmaxHead(1, 2)(RNN(1, 1)(torch.ones(steps, 1))[0], torch.zeros(steps).long()).backward()
    assert calls == [False, False, True]
