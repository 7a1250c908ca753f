"""Every route to a derivative, against finite differences or against a plain loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rnn_layer import RNN, ElmanNetwork, SoftmaxHead, kernels
from rnn_layer.autograd import loop
from rnn_layer.equations import softmax
from rnn_layer.functional import elman_cross_entropy, linear_cross_entropy, recurrence
from tests import loops, oracle

pytestmark = pytest.mark.usefixtures("backend", "float64")


def leaves(*shapes):
    return [(torch.randn(shape) / 2).requires_grad_() for shape in shapes]


def leak(units):
    return (torch.rand(units) * 0.8 + 0.1).requires_grad_()


def ragged():
    return {
        "lengths": torch.tensor([4, 0, 3]),
        "resets": torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 1]]).bool(),
    }


def check_two_orders(function, inputs):
    batched = {"check_batched_grad": True}
    assert gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True, **batched)


@pytest.mark.parametrize("nonlinearity", oracle.ACTIVATIONS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("general", [False, True])
def test_gradcheck_recurrence(nonlinearity, reverse, general):
    def run(drive, weight, h0, leak=1.0):
        options = ragged() if general else {}
        return recurrence(
            drive, weight, h0, leak=leak, nonlinearity=nonlinearity, reverse=reverse, **options
        )

    check_two_orders(run, leaves((4, 3, 2), (2, 2), (3, 2)) + [leak(2)] * general)


@pytest.mark.parametrize("reverse", [False, True])
def test_gradcheck_linear_scan(backend, reverse):
    def run(*tensors):
        finals, outputs, totals = loop.run(
            loops.linear_scan(*tensors, backend, reverse, **ragged())
        )
        return *finals, *outputs, *totals

    check_two_orders(
        run, [*leaves((4, 3, 2), (2, 2), (3, 2)), leak(2), *leaves((4, 3, 2), (4, 3, 2))]
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("targets", ["ids", "probabilities", "learned probabilities"])
def test_gradcheck_head(reduction, targets):
    fixed = torch.tensor([2, -100, 0, 1]) if targets == "ids" else torch.rand(4, 3)
    weights = torch.rand(3)

    def run(h, weight, bias, y=fixed, class_weight=weights):
        options = {"reduction": reduction, "label_smoothing": 0.1, "class_weight": class_weight}
        return linear_cross_entropy(h, weight, y, bias=bias, **options)

    learned = (
        [fixed.requires_grad_(), weights.requires_grad_()] if targets.startswith("learned") else []
    )
    check_two_orders(run, leaves((4, 2), (3, 2), (3,)) + learned)


@pytest.mark.parametrize("segment", [None, 3])
@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck_elman(segment, per_step, reduction):
    targets = torch.randint(3, (4, 3) if per_step else (3,))

    def run(x, leak, *tensors):
        options = {"leak": leak, "noise_std": 0.1, "segment": segment, "reduction": reduction}
        with pytest.MonkeyPatch.context() as patch:  # the same noise in every evaluation
            patch.setattr("rnn_layer.programs.noise.new_keys", lambda *_: keys)
            return elman_cross_entropy(x, targets, *tensors, **options, **ragged())

    keys = torch.randint(99, (4, 3, 2), dtype=torch.int32)
    check_two_orders(
        run, [*leaves((4, 3, 1)), leak(2), *leaves((2, 1), (2, 2), (2,), (3, 2), (3,), (3, 2))]
    )


class Plain(torch.nn.Module):
    """Runs the oracle on a module's parameters, so that `functional_call` can replace them."""

    def __init__(self, module, run):
        super().__init__()
        self.module, self.run = module, run

    def forward(self, x):
        return self.run(self.module, x)


@pytest.fixture(params=["RNN", "leaky RNN", "SoftmaxHead", "ElmanNetwork"])
def pair(request, backend, float64):
    """Two scalar functions of (flat parameters, x), ours and the oracle's, and a point."""
    x, targets, options = torch.randn(4, 3, 2), torch.randint(3, (4, 3)), ragged()
    plain = {"lengths": options["lengths"].tolist(), "resets": options["resets"].cpu().numpy()}

    def total(outputs):
        return outputs[0].sin().sum() + outputs[1].cos().sum()

    if request.param == "RNN":
        module, runs = RNN(2, 2), (lambda m, x: total(m(x)), lambda m, x: total(oracle.rnn(m, x)))
    elif request.param == "leaky RNN":
        module = RNN(2, 2, bidirectional=True, leak=torch.nn.Parameter(leak(2)))
        runs = lambda m, x: total(m(x, **options)), lambda m, x: total(oracle.rnn(m, x, **plain))
    elif request.param == "SoftmaxHead":
        module = SoftmaxHead(2, 3)
        runs = (
            lambda m, x: m(x, targets),
            lambda m, x: stock_loss(F.linear(x, m.weight, m.bias), targets),
        )
    else:

        def looped(m, x):
            states, final = oracle.recurrence(
                x, m.weight_hh, project=oracle.affine(m.weight_ih, m.bias_h)
            )
            return total((stock_loss(F.linear(states, m.weight_out, m.bias_out), targets), final))

        module, runs = ElmanNetwork(2, 2, 3, segment=3), (lambda m, x: total(m(x, targets)), looped)

    shapes = {f"module.{name}": parameter.shape for name, parameter in module.named_parameters()}

    def of_flat(run):
        def function(flat, x):
            parts = zip(
                shapes.items(), flat.split([s.numel() for s in shapes.values()]), strict=True
            )
            return func.functional_call(
                Plain(module, run), {n: p.view(s) for (n, s), p in parts}, x
            )

        return function

    return *map(of_flat, runs), torch.nn.utils.parameters_to_vector(module.parameters()).detach(), x


def stock_loss(logits, targets):
    return (
        -(F.one_hot(targets, 3) * (logits - logits.exp().sum(-1, keepdim=True).log()))
        .sum(-1)
        .mean()
    )


def along(f, w):
    return lambda s: f(w + s * w.cos() / 10)


def third_by_autograd(f, w, x):
    w = w.clone().requires_grad_()
    value = f(w, x)
    for _ in range(3):
        value = torch.autograd.grad(value.square().sum(), w, create_graph=True)[0]
    return value


def through_a_batched_jacobian(f, w, x):
    w = w.clone().requires_grad_()
    jacobian = torch.autograd.functional.jacobian(
        lambda x: f(w, x), x, create_graph=True, vectorize=True
    )
    return torch.autograd.grad(jacobian.square().sum(), w)


def dual_numbers(f, w, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(
            f(torch.autograd.forward_ad.make_dual(w, w.cos()), x)
        ).tangent


def checkpointed(reentrant):
    def run(f, w, x):
        w = w.clone().requires_grad_()
        checkpoint(f, w, x, use_reentrant=reentrant).backward()
        return w.grad

    return run


def autograd_over_vmap(f, w, x):
    w = w.clone().requires_grad_()
    return torch.autograd.grad(func.vmap(f, (None, 0))(w, torch.stack([x, -x])).square().sum(), w)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def under(mode):
    def run(f, w, x):
        w = w.clone().requires_grad_()
        with mode():
            return torch.autograd.grad(f(w, x), w)

    return run


ROUTES = {
    "grad": lambda f, w, x: func.grad(f, (0, 1))(w, x),
    "vjp": lambda f, w, x: func.vjp(f, w, x)[1](torch.tensor(2.0)),
    "jvp": lambda f, w, x: func.jvp(f, (w, x), (w.cos(), x.cos())),
    "jacrev": lambda f, w, x: func.jacrev(f)(w, x),
    "jacfwd": lambda f, w, x: func.jacfwd(f, 1)(w, x),
    "hessian": lambda f, w, x: func.hessian(f)(w, x),
    "jacfwd of jacfwd": lambda f, w, x: func.jacfwd(func.jacfwd(f))(w, x),
    "jacrev of jacfwd": lambda f, w, x: func.jacrev(func.jacfwd(f))(w, x),
    "jacrev of jacrev": lambda f, w, x: func.jacrev(func.jacrev(f, 1))(w, x),
    "jacfwd of hessian": lambda f, w, x: func.jacfwd(func.hessian(along(lambda v: f(v, x), w)))(
        torch.zeros(())
    ),
    "jacrev of hessian": lambda f, w, x: func.jacrev(func.hessian(along(lambda v: f(v, x), w)))(
        torch.zeros(())
    ),
    "vmap over data": lambda f, w, x: func.vmap(func.grad(f), (None, 1))(
        w, torch.stack([x, -x], 1)
    ),
    "vmap over weights": lambda f, w, x: func.vmap(func.grad(f), (0, None))(
        torch.stack([w, w * 0.9]), x
    ),
    "functionalize": lambda f, w, x: func.functionalize(f)(w, x),
    "autograd over vmap": autograd_over_vmap,
    "third order": third_by_autograd,
    "batched jacobian": through_a_batched_jacobian,
    "vectorized hessian": lambda f, w, x: torch.autograd.functional.hessian(
        lambda v: f(v, x), w, vectorize=True
    ),
    "dual numbers": dual_numbers,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "dispatch mode": under(Watching),
    "counting operations": under(lambda: FlopCounterMode(display=False)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_route(pair, route):
    ours, theirs, weights, x = pair
    assert_close(ROUTES[route](ours, weights, x), ROUTES[route](theirs, weights, x))


def test_vmap_over_lengths_ids_and_targets():
    net, ids, lengths = (
        ElmanNetwork(3, 4, 3),
        torch.randint(3, (2, 5, 2)),
        torch.tensor([[5, 1], [0, 3]]),
    )
    losses = func.vmap(lambda i, n: net(i, i, lengths=n)[0])(ids, lengths)
    assert_close(
        losses,
        torch.stack(
            [oracle.elman(net, i, i, lengths=n)[0] for i, n in zip(ids, lengths, strict=True)]
        ),
    )


@pytest.mark.parametrize(("randomness", "equal"), [("same", True), ("different", False)])
def test_vmap_randomness(randomness, equal):
    x = torch.zeros(2, 4, 1, 3)
    for module in RNN(3, 4, noise_std=1.0), ElmanNetwork(3, 4, 2, noise_std=1.0):
        first, second = func.vmap(lambda each, m=module: m(each)[0], randomness=randomness)(x)
        assert torch.equal(first, second) == equal


def test_lazily_zero_and_lazily_negated_tensors():
    drive, weight = leaves((3, 2, 4), (4, 4))
    negated = torch.complex(weight, weight).conj().imag
    assert negated.is_neg()
    states, _ = recurrence(drive, negated)
    assert_close(states, oracle.recurrence(drive, -weight)[0])
    assert_close(torch.autograd.grad(states.sgn().sum(), drive)[0], torch.zeros_like(drive))


def test_frozen_weights_cost_no_products(backend, monkeypatch):
    rnn, x = RNN(2, 3).requires_grad_(False), torch.randn(4, 2, 2, requires_grad=True)
    monkeypatch.setattr(kernels.load(backend, x.device), "outer", None)
    oracle.assert_same_values_and_gradients(rnn(x), oracle.rnn(rnn, x), [x])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_head_holds_one_chunk_of_logits_at_a_time(backend, monkeypatch, reduction):
    head, h, targets = (
        SoftmaxHead(5, 11, reduction=reduction),
        *leaves((50, 5)),
        torch.randint(11, (50,)),
    )
    targets[::3], chosen, heights = -100, kernels.load(backend, h.device), []
    monkeypatch.setattr(chosen, "CHUNK_BYTES", 11 * 8 * 8)
    original = softmax._distribution
    monkeypatch.setattr(
        softmax, "_distribution", lambda part: heights.append(len(part.targets)) or original(part)
    )
    expected = F.cross_entropy(head(h), targets, reduction=reduction)
    oracle.assert_same_values_and_gradients([head(h, targets)], [expected], [h, *head.parameters()])
    assert max(heights) == 8
