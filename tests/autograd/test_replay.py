"""A call that repeats is replayed from a script, which must change no bit."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from experiments.steps import STEPS, Setting
from rnn_layer import RNN, ElmanNetwork, SoftmaxHead, scan, use_backend
from rnn_layer.autograd import replay
from rnn_layer.functional import recurrence
from rnn_layer.kernels.script import Script
from tests.autograd.test_derivatives import ROUTES
from tests.scan.compare import floats


@pytest.fixture(autouse=True)
def _scripts_at_the_second_call(monkeypatch):
    monkeypatch.setattr(replay, "CALLS_BEFORE_SCRIPT", 1)


def module_case(module, call):
    return lambda: call(module), list(module.parameters())


def scan_case(name):
    setting = Setting(5, 3, 7)
    step, init, xs = STEPS[name](setting)
    return lambda: scan(step, init, xs, lengths=torch.randint(1, 6, (3,))), setting.learned


def ids():
    return torch.randint(4, (5, 3))


CASES = {
    "layer": lambda: module_case(RNN(2, 7), lambda m: m(torch.randn(5, 3, 2))),
    "one step": lambda: module_case(RNN(2, 7), lambda m: m(torch.randn(1, 2), torch.randn(1, 7))),
    "threads": lambda: module_case(RNN(40, 130), lambda m: m(torch.randn(30, 33, 40))),
    "every option": lambda: module_case(
        RNN(
            2,
            7,
            2,
            nn.functional.gelu,
            True,
            True,
            0.3,
            True,
            leak=nn.Parameter(torch.rand(7)),
            noise_std=0.1,
        ),
        lambda m: m(
            torch.randn(3, 9, 2)[:, 4:],
            torch.randn(4, 3, 7),
            lengths=torch.randint(6, (3,)),
            resets=ids().T > 2,
        ),
    ),
    "recurrence": lambda: module_case(
        nn.Linear(7, 7), lambda m: recurrence(m(torch.randn(5, 3, 7)), m.weight.T)
    ),
    "head": lambda: module_case(SoftmaxHead(2, 4), lambda m: m(torch.randn(5, 3, 2), ids())),
    "unreduced head": lambda: module_case(
        SoftmaxHead(2, 4, reduction="none", ignore_index=1, class_weight=torch.rand(4)),
        lambda m: m(torch.randn(5, 3, 2), ids()),
    ),
    "network": lambda: module_case(ElmanNetwork(4, 7, 4), lambda m: m(ids(), ids())),
    "segments": lambda: module_case(
        ElmanNetwork(4, 7, 4, segment=2, noise_std=0.1), lambda m: m(ids(), ids()[0])
    ),
    "logits": lambda: module_case(ElmanNetwork(4, 7, 4), lambda m: m(ids(), lengths=ids()[0])),
    "scan": lambda: scan_case("delayed_feedback"),
    "scan with noise": lambda: scan_case("layer_norm"),
}


def results(run, learned, seed, used=slice(None), order=1):
    torch.manual_seed(seed)
    outputs = floats(run())
    if not torch.is_grad_enabled():
        return outputs
    options = {"materialize_grads": True, "create_graph": order > 1}
    grads = torch.autograd.grad(sum(out.sin().sum() for out in outputs[used]), learned, **options)
    if order > 1:
        grads = torch.autograd.grad(
            sum(g.square().sum() for g in grads), learned, materialize_grads=True
        )
    return outputs, grads, torch.rand(1)


MODES = {
    "training": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_replay_has_the_same_bits(name, mode, threads, monkeypatch):
    threads(2)
    case, parts = CASES[name](), [slice(None), slice(1), slice(-1, None)]
    with MODES[mode]():
        with use_backend("numba"):
            expected = [results(*case, seed, used) for seed, used in enumerate(parts)]
        results(*case, 8)
        for used in parts:
            results(*case, 9, used)
        monkeypatch.setattr("rnn_layer.autograd.rule.Rule.apply", None)  # only scripts are left
        assert_close(
            [results(*case, seed, used) for seed, used in enumerate(parts)],
            expected,
            rtol=0,
            atol=0,
        )


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_of_a_replayed_call(name, float64):
    case = CASES[name]()
    expected = results(*case, 0, order=2)
    assert_close(results(*case, 0, order=2), expected)


@pytest.mark.parametrize("route", ROUTES)
def test_transforms_are_not_replayed(route, float64):
    def function(w, x):
        return recurrence(x, w.view(2, 2))[0].sin().sum()

    w, x = torch.randn(4), torch.randn(4, 3, 2)
    expected = ROUTES[route](function, w, x)
    for _ in range(2):
        function(w, x), function(w.clone().requires_grad_().view(4), x).backward()
        assert_close(ROUTES[route](function, w, x), expected)


def test_changes_between_calls_are_noticed():
    rnn, x = RNN(2, 7, 2, dropout=1.0), torch.randn(5, 3, 2)
    for change in [
        lambda: setattr(rnn, "leak", 0.5),
        lambda: setattr(rnn, "nonlinearity", "relu"),
        rnn.eval,
        lambda: setattr(rnn, "batch_first", True),
        lambda: setattr(rnn.weight_hh_l0, "data", rnn.weight_hh_l0.data.T),
        lambda: rnn.bias_ih_l0.requires_grad_(False),
        lambda: x.set_(x.transpose(0, 2).contiguous().transpose(0, 2)),
    ]:
        change()
        case = lambda: rnn(x), [p for p in rnn.parameters() if p.requires_grad]
        with use_backend("numba"):
            expected = results(*case, 0)
        for _ in range(3):
            assert_close(results(*case, 0), expected, rtol=0, atol=0)


def test_values_are_still_checked_and_edits_still_noticed():
    net, rnn, x = ElmanNetwork(4, 7, 4), RNN(2, 7), torch.randn(5, 3, 2)
    for _ in range(2):
        net(ids(), ids()), rnn(x)
    with pytest.raises(IndexError, match="input id 4"):
        net(torch.full((5, 3), 4), ids())
    with pytest.raises(IndexError, match="target 7"):
        net(ids(), torch.full((5, 3), 7))
    assert net(ids(), torch.full((5, 3), -100))[0] == 0
    output, h_n = rnn(x)
    assert "Replayed" in output.grad_fn.name()
    h_n.detach_().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        output.mul_(2).sum().backward()


def test_operators_are_replayed(monkeypatch):
    layer, xs = RNN(2, 7), torch.randn(4, 5, 3, 2)
    layer.bias_hh_l0 = layer.bias_ih_l0  # so that the operators get one tensor twice
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)

    def run(module, x):
        output, h_n = module(x)
        return output, torch.autograd.grad(output.sin().sum() + h_n.sum(), [*layer.parameters()])

    expected = [run(layer, x) for x in xs]
    assert_close([run(compiled, x) for x in xs[:2]], expected[:2])
    for name in "forward", "backward":  # only scripts are left
        monkeypatch.setattr(f"rnn_layer.equations.bptt.{name}", None)
    assert_close([run(compiled, x) for x in xs[2:]], expected[2:])


def test_step_without_gradients():
    rnn, x, h = RNN(2, 7, 2, leak=0.5), torch.randn(6, 3, 2), None
    with torch.no_grad():
        expected, outputs = rnn(x), []
        for x_t in x:
            y, h = rnn.step(x_t, h)
            outputs.append(y.clone())
            y.zero_()
    assert_close((torch.stack(outputs), h), expected)


def test_a_checkpoint_recomputes_what_it_first_saved():
    rnn, x = RNN(2, 7), torch.randn(5, 3, 2)
    expected = results(lambda: rnn(x), list(rnn.parameters()), 0)
    for _ in range(2):
        assert_close(
            results(lambda: checkpoint(rnn, x, use_reentrant=False), list(rnn.parameters()), 0),
            expected,
        )


def test_a_script_keeps_no_tensor_alive(monkeypatch):
    watched, add = [], Script.add
    monkeypatch.setattr(Script, "add", lambda s, t: watched.append(weakref.ref(t)) or add(s, t))
    rnn, x = RNN(2, 7), torch.randn(5, 3, 2)
    for _ in range(3):
        rnn(x)[0].sum().backward()
    assert watched
    watched += weakref.ref(x), weakref.ref(rnn.weight_hh_l0)
    del rnn, x
    gc.collect()
    assert [reference() for reference in watched] == [None] * len(watched)
