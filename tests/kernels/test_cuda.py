"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from rnn_layer import RNN, ElmanNetwork, kernels, use_backend
from rnn_layer.equations import bptt, softmax
from rnn_layer.kernels import reference
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.programs.primitives import sum_dtype
from tests import loops, oracle

pytest.importorskip("triton")
from rnn_layer.kernels import cuda

HAS_GPU = torch.cuda.is_available()
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if HAS_GPU and not INTERPRETED else "cpu"
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 1e-2}

runs_kernels = pytest.mark.skipif(
    not (HAS_GPU or INTERPRETED), reason="test_in_the_interpreter runs it"
)
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
# The interpreter computes both sides of a `where` in NumPy.
pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::DeprecationWarning:triton"
)


@pytest.fixture(autouse=True)
def _on_device():
    with torch.device(DEVICE):
        yield


@pytest.mark.skipif(INTERPRETED, reason="already there")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert " passed" in result.stdout


@pytest.mark.skipif(INTERPRETED, reason="the interpreter takes CPU tensors")
@pytest.mark.parametrize(("name", "device"), [("triton", "cpu"), ("numba", "cuda")])
def test_named_back_end_raises_where_it_cannot_serve(name, device):
    with pytest.raises(RuntimeError, match=f"{name} back end needs .* {device}"):
        kernels.load(name, torch.device(device))


@runs_kernels
@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rows", "units"),
    [
        (torch.float64, 3, 5),
        (torch.float32, 2, 100),
        (torch.float32, 37, 130),
        (torch.float16, 19, 200),
        (torch.float64, 2, 70),
    ],
)
def test_loops(dtype, rows, units, reverse, general):
    inputs, before, after = torch.randn(3, 4, rows, units).to(dtype)
    weight, initial, leak, timeline = (
        (torch.randn(units, units) / units**0.5).to(dtype),
        None,
        None,
        Timeline(reverse=reverse),
    )
    if general:
        initial, leak = (
            torch.randn(rows, units).to(sum_dtype(dtype)),
            torch.rand(units).to(sum_dtype(dtype)),
        )
        timeline = Timeline(torch.arange(4, 4 + rows) * 3 % 5, torch.rand(4, rows) < 0.3, reverse)
        inputs[~timeline.real(4)] = torch.nan
    arguments = inputs, weight, initial, leak, after.tanh(), before.tanh(), timeline
    ours, plain = (loops.each_loop(k, *arguments) for k in (cuda, reference))
    assert_close(ours, plain, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@runs_kernels
@pytest.mark.parametrize("nonlinearity", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_are_relatively_accurate(nonlinearity, dtype):
    sizes = torch.logspace(-9, 1.2, 64, dtype=dtype)
    x = torch.stack([sizes, -sizes])[None]
    states, _ = bptt.forward(cuda, loops.layer(x, x.new_zeros(64, 64), nonlinearity=nonlinearity))
    exact = oracle.ACTIVATIONS[nonlinearity](x.double())
    assert_close(states.double(), exact, rtol=16 * torch.finfo(dtype).eps, atol=0)


@runs_kernels
@pytest.mark.parametrize("classes", [1, 17, 5000])
@pytest.mark.parametrize("kind", ["ids", "smoothed", "probabilities"])
def test_cross_entropy(classes, kind):
    h, ids, weights = torch.randn(4, 3), torch.randint(classes, (4,)), torch.rand(classes)
    targets, mask, class_weight, smoothing, scale = {
        "ids": (ids, None, None, 0.0, None),
        "smoothed": (ids, torch.tensor([1, 0, 1, 1]).bool(), weights, 0.2, torch.randn(4)),
        "probabilities": (torch.rand(4, classes) / classes, None, None, 0.0, None),
    }[kind]
    head = softmax.Head(
        torch.randn(classes, 3), torch.randn(classes), targets, mask, class_weight, smoothing, "sum"
    )
    arguments = head, h, softmax.HeadGradients(True, True, True), scale
    assert_close(softmax.run(cuda, *arguments), softmax.run(reference, *arguments))


@runs_kernels
@pytest.mark.parametrize("nonlinearity", oracle.ACTIVATIONS)
def test_network(nonlinearity, float64):
    net = ElmanNetwork(3, 5, 4, nonlinearity, leak=torch.nn.Parameter(torch.rand(5)))
    inputs, lengths = (torch.randn(4, 2, 3), torch.randint(4, (4, 2))), [2, 4]
    with use_backend("triton"):
        result = net(*inputs, lengths=lengths)
    oracle.assert_same_values_and_gradients(
        result, oracle.elman(net, *inputs, lengths=lengths), list(net.parameters())
    )


@runs_kernels
def test_callable_noise_and_higher_derivatives_stay_in_the_kernel(float64, monkeypatch):
    rnn = RNN(
        3, 5, nonlinearity=torch.nn.Sequential(torch.nn.PReLU(5), torch.nn.ELU(0.7)), noise_std=0.1
    )
    x, results = torch.randn(4, 2, 3), []
    for name in "reference", "triton":
        torch.manual_seed(1)
        with use_backend(name):
            grads = torch.autograd.grad(
                rnn(x)[0].sin().sum(), list(rnn.parameters()), create_graph=True
            )
            second = torch.autograd.grad(
                sum(g.square().sum() for g in grads), list(rnn.parameters())
            )
            results.append((grads, second, torch.func.jvp(rnn, (x,), (x,))))
        monkeypatch.setattr(reference, "time_loop", None)
    assert_close(*results)


@needs_gpu
@pytest.mark.parametrize("units", [50, 300])
def test_step_repeats_bit_for_bit_as_a_cuda_graph(units):
    rnn, x, graph, stream = (
        RNN(8, units),
        torch.randn(100, 40, 8),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )

    def step():
        with use_backend("triton"):
            return torch.autograd.grad(rnn(x)[0].square().sum(), list(rnn.parameters()))

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    for _ in range(3):
        graph.replay()
        assert_close(replayed, expected, rtol=0, atol=0)
