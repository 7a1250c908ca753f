import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

from rnn_layer import RNN, convert, use_backend
from rnn_layer.equations.recorded import NOISE_COUNTERS
from rnn_layer.programs import noise
from tests import oracle

OPTIONS = [
    {},
    {"nonlinearity": "relu", "bias": False},
    {"num_layers": 3, "bidirectional": True, "batch_first": True},
    {"num_layers": 2, "dropout": 0.4},
]


def twins(**options):
    layers = []
    for kind in RNN, nn.RNN:
        torch.manual_seed(3)
        layers.append(kind(3, 5, **options))
    return layers


def run_seeded(module, *inputs):
    torch.manual_seed(4)
    output, h_n = module(*inputs)
    output = output if isinstance(output, torch.Tensor) else output.data
    loss = output.sin().sum() + h_n.cos().sum()
    return output, h_n, torch.autograd.grad(loss, list(module.parameters()))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_same_seed_attributes_and_state_dict(options):
    ours, stock = twins(**options)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_close(ours.all_weights, stock.all_weights)
    assert all(hasattr(ours, name) for name in dir(stock) if not name.startswith("_"))
    assert all(
        getattr(ours, name) == getattr(stock, name)
        for name in [*stock.__constants__, "nonlinearity"]
    )
    for module in ours, stock:
        torch.manual_seed(9)
        module.reset_parameters()
        module.flatten_parameters()
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(stock.state_dict())
    stock.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", [(6, 4, 3), (1, 1, 3), (6, 3), "empty"], ids=str)
def test_same_results(backend, float64, options, shape):
    ours, stock = twins(**options)
    if ours.dropout and not ours.weight_hh_l0.is_cpu:
        pytest.skip("cuDNN's dropout has a generator of its own")
    x = torch.randn(((0, 6, 3) if ours.batch_first else (6, 0, 3)) if shape == "empty" else shape)
    for hx in None, torch.randn_like(stock(x)[1]):
        assert_close(run_seeded(ours, x, hx), run_seeded(stock, x, hx))


@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
@pytest.mark.parametrize("lengths", [[2, 5, 1, 5], [4, 2], [1] * 30 + [90, 9, 2]], ids=len)
def test_packed_sequences(backend, float64, options, lengths):
    ours, stock = twins(**options)
    is_sorted = lengths == sorted(lengths, reverse=True)
    packed = pack_sequence([torch.randn(n, 3) for n in lengths], enforce_sorted=is_sorted)
    for hx in None, torch.randn_like(stock(packed)[1]):
        assert_close(run_seeded(ours, packed, hx), run_seeded(stock, packed, hx))
    assert_close(ours(packed)[0][1:], packed[1:])
    with pytest.raises(ValueError, match="PackedSequence"):
        ours(packed, resets=torch.zeros(5, 4, dtype=torch.bool))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda kind: kind(3, 0),
        lambda kind: kind(3, 5.0),
        lambda kind: kind(3, 5, dropout=2),
        lambda kind: kind(3, 5, nonlinearity="gelu"),
        lambda kind: kind(3, 5, proj_size=2),
        lambda kind: kind(3, 5, misspelt=2),
        lambda kind: kind(3, 5)(torch.zeros(3)),
        lambda kind: kind(3, 5)(torch.zeros(2, 2, 4)),
        lambda kind: kind(3, 5)(torch.zeros(0, 2, 3)),
        lambda kind: kind(3, 5)(torch.zeros(2, 2, 3).double()),
        lambda kind: kind(3, 5)(torch.zeros(2, 2, 3).long()),
        lambda kind: kind(3, 5)(torch.zeros(2, 2, 3), torch.zeros(2, 5)),
        lambda kind: kind(3, 5)(torch.zeros(2, 3), torch.zeros(1, 1, 5)),
        lambda kind: kind(3, 5)(torch.zeros(2, 2, 3), torch.zeros(1, 3, 5)),
        lambda kind: kind(3, 5)(torch.zeros(2, 2, 3), torch.zeros(1, 2, 5).double()),
    ],
)
def test_same_error_types(misuse):
    errors = []
    for kind in RNN, nn.RNN:
        with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
            misuse(kind)
        errors.append(caught)
    assert errors[0].type is errors[1].type
    assert "\n" not in str(errors[0].value)


@pytest.mark.parametrize(
    ("message", "misuse"),
    [
        ("device meta", lambda rnn, x: rnn(x.to("meta"))),
        ("device meta", lambda rnn, x: rnn(x, torch.zeros(1, 2, 5, device="meta"))),
        ("hx must be a tensor", lambda rnn, x: rnn(x, (x, x))),
        ("dense", lambda rnn, x: rnn(x.to_sparse())),
        (r"lengths must have shape \(2,\)", lambda rnn, x: rnn(x, lengths=[1, 2, 3])),
        (r"lengths must have shape \(1,\)", lambda rnn, x: rnn(x[:, 0], lengths=3)),
        ("lengths must hold integers", lambda rnn, x: rnn(x, lengths=[1.5, 2])),
        (
            r"resets must have shape \(4, 2\)",
            lambda rnn, x: rnn(x, resets=torch.zeros(2, 4).bool()),
        ),
        (
            "weight_hh_l0 must have shape",
            lambda rnn, x: replace(rnn, "weight_hh_l0", torch.zeros(4, 4))(x),
        ),
        (
            "weight_ih_l0 has dtype",
            lambda rnn, x: replace(rnn, "weight_ih_l0", torch.zeros(5, 3).double())(x),
        ),
        ("leak 0 is out of range", lambda rnn, x: RNN(3, 5, leak=0)),
        ("leak 2.0 is out of range", lambda rnn, x: RNN(3, 5, leak=torch.full((5,), 2.0))),
        (r"shape \(5,\)", lambda rnn, x: RNN(3, 5, leak=torch.ones(4))),
        ("noise_std", lambda rnn, x: RNN(3, 5, noise_std=-1)),
        ("one direction", lambda rnn, x: RNN(3, 5, bidirectional=True).step(x[0])),
        (r"shape \(B, 3\)", lambda rnn, x: rnn.step(x)),
        ("hidden size", lambda rnn, x: rnn.step(x[0], torch.zeros(2, 5))),
        ("unknown back end", lambda rnn, x: use_backend("fast").__enter__()),
    ],
)
def test_errors_name_the_cause(message, misuse):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        misuse(RNN(3, 5), torch.zeros(4, 2, 3))


def replace(module, name, value):
    setattr(module, name, nn.Parameter(value))
    return module


def test_convert_keeps_parameters_hooks_and_subclasses():
    class Custom(nn.RNN):
        pass

    stock, x, calls = nn.RNN(3, 5, 2, "relu").eval(), torch.randn(4, 2, 3), []
    stock.register_forward_hook(lambda *_: calls.append(1))
    model = nn.ModuleDict({"a": stock, "again": nn.Sequential(stock), "custom": Custom(3, 5)})
    expected, parameters = stock(x), list(model.parameters())
    assert convert(model) is model
    assert [type(m) for m in (model.a, model.again[0], model.custom)] == [RNN, RNN, Custom]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_close(model.a(x), expected)
    assert len(calls) == 2
    assert not model.a.training


@pytest.mark.parametrize("leak", [1.0, 0.3, "tensor"])
@pytest.mark.parametrize("nonlinearity", oracle.ACTIVATIONS)
def test_step_equals_the_loop(backend, float64, leak, nonlinearity):
    rnn = RNN(3, 5, 2, nonlinearity, leak=torch.rand(5) if leak == "tensor" else leak)
    x, h, outputs = torch.randn(4, 2, 3), None, []
    for x_t in x:
        y, h = rnn.step(x_t, h)
        outputs.append(y)
    oracle.assert_same_values_and_gradients(
        (torch.stack(outputs), h), oracle.rnn(rnn, x), list(rnn.parameters())
    )


def test_only_a_tensor_leak_is_saved_and_no_leak_is_reset():
    assert "leak" not in RNN(3, 5, leak=0.5).state_dict()
    for leak in torch.full((5,), 0.5), nn.Parameter(torch.full((5,), 0.5)):
        rnn = RNN(3, 5, leak=leak)
        rnn.reset_parameters()
        assert rnn.state_dict()["leak"].tolist() == [0.5] * 5
        assert ("leak" in dict(rnn.named_parameters())) == isinstance(leak, nn.Parameter)


@pytest.mark.parametrize("pushed_to", [-50.3, -1e-12, 0.0, 1.0, 2.0, 7.6])
def test_learned_leak_stays_in_range_and_comes_back(pushed_to):
    rnn, x = (
        RNN(1, 1, nonlinearity="identity", bias=False, leak=nn.Parameter(torch.ones(1))),
        torch.ones(1, 1, 1),
    )
    rnn.weight_ih_l0.data.fill_(1)
    rnn.leak.data.fill_(pushed_to)
    optimiser = torch.optim.SGD([rnn.leak], lr=0.2)
    for _ in range(30):
        assert 0 < rnn.effective_leak.item() <= 1
        optimiser.zero_grad()
        (rnn(x)[0] - 0.4).square().sum().backward()
        optimiser.step()
    assert rnn.effective_leak.item() == pytest.approx(0.4, abs=1e-4)


def test_noise_is_seeded_by_torch_and_only_in_training(backend):
    rnn, x = RNN(3, 5, bias=False, noise_std=0.3), torch.zeros(6, 2, 3)
    torch.manual_seed(1)
    uniform = noise.uniform(noise.new_keys(6, 2, x.device), NOISE_COUNTERS, 5, torch.float64)
    expected, _ = oracle.recurrence(0.3 * torch.special.ndtri(uniform).float(), rnn.weight_hh_l0)
    torch.manual_seed(1)
    assert_close(rnn(x)[0], expected)
    assert rnn.step(x[0])[0].all()
    assert not rnn.eval()(x)[0].any()
    assert not rnn.step(x[0])[0].any()


def test_parametrization_is_evaluated_once_a_call():
    class Doubled(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return 2 * weight

    rnn, doubled, x = RNN(3, 5), Doubled(), torch.randn(4, 2, 3)
    parametrize.register_parametrization(rnn, "weight_hh_l0", doubled)
    doubled.calls = 0
    result = rnn(x)
    rnn.step(x[0])
    assert doubled.calls == 2
    oracle.assert_same_values_and_gradients(result, oracle.rnn(rnn, x), list(rnn.parameters()))


def test_pruned_weights_follow_the_optimiser():
    rnn, x, h = (
        prune.random_unstructured(RNN(3, 5), "weight_hh_l0", 0.5),
        torch.randn(1, 2, 3),
        torch.randn(1, 2, 5),
    )
    for run in lambda: rnn(x, h)[1], lambda: rnn.step(x[0], h)[1]:
        rnn.weight_hh_l0_orig.data.mul_(2)
        result = run()
        assert_close(rnn.weight_hh_l0, rnn.weight_hh_l0_orig * rnn.weight_hh_l0_mask)
        assert_close(result, oracle.rnn(rnn, x, h)[1])


def test_tied_weights(backend, float64):
    rnn, x = RNN(5, 5, 2), torch.randn(4, 2, 5)
    rnn.weight_ih_l0 = rnn.weight_hh_l1 = rnn.weight_hh_l0
    oracle.assert_same_values_and_gradients(rnn(x), oracle.rnn(rnn, x), list(rnn.parameters()))


def test_copies_and_inference_mode(backend):
    rnn, x = RNN(3, 5, leak=torch.rand(5)), torch.randn(4, 2, 3)
    with torch.inference_mode():
        inferred = rnn(x)
    for twin in copy.deepcopy(rnn), pickle.loads(pickle.dumps(rnn)):
        oracle.assert_same_values_and_gradients(
            twin(x), oracle.rnn(twin, x), list(twin.parameters())
        )
        assert_close(twin(x), inferred)


def test_meta_device():
    with torch.device("meta"):
        rnn = RNN(3, 5, bidirectional=True, leak=0.5)
        output, h_n = rnn(torch.empty(4, 2, 3), lengths=torch.empty(2, dtype=torch.long))
    output.sum().backward()
    assert (output.shape, h_n.shape, rnn.weight_hh_l0.grad.shape) == ((4, 2, 10), (2, 2, 5), (5, 5))
    rnn.to_empty(device="cpu").reset_parameters()
    x = torch.randn(4, 2, 3)
    assert_close(rnn(x), oracle.rnn(rnn, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mixed", [False, True])
def test_half_precision_errs_no_more_than_twice_stock(backend, dtype, mixed):
    stock, x = nn.RNN(8, 101, 2).to(dtype), torch.randn(30, 6, 8).to(dtype)
    hx = torch.randn(2, 6, 101).to(dtype)
    truth = run_seeded(copy.deepcopy(stock).double(), x.double(), hx.double())
    if mixed:
        stock, x, hx = stock.float(), x.float(), hx.float()
    with torch.autocast(x.device.type, dtype, enabled=mixed):
        ours, theirs = run_seeded(convert(copy.deepcopy(stock)), x, hx), run_seeded(stock, x, hx)
    assert (ours[0].dtype, ours[1].dtype) == (dtype, torch.float32 if mixed else dtype)
    for mine, peer, exact in zip(*([*r[:2], *r[2]] for r in (ours, theirs, truth)), strict=True):
        assert (mine - exact).norm() <= 2 * (peer - exact).norm()
