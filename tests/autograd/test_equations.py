"""Equations (1) to (12) of docs/derivation.md, each on its own against autograd."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from rnn_layer import kernels
from rnn_layer.equations import bptt, softmax
from rnn_layer.equations.softmax import HeadGradients
from tests import loops
from tests.oracle import ACTIVATIONS

T, B, INPUTS, H, V = 5, 3, 2, 7, 4


def unroll(backend, nonlinearity):
    shapes = {"x": (T, B, INPUTS), "a0": (B, H), "w_ax": (H, INPUTS), "w_aa": (H, H), "b_a": (H,)}
    shapes |= {"w_y": (V, H), "b_y": (V,)}
    n = SimpleNamespace(**{name: torch.randn(s, requires_grad=True) for name, s in shapes.items()})
    n.y, n.steps = torch.rand(T * B, V), [n.a0]
    for x_t in n.x:
        n.steps.append(ACTIVATIONS[nonlinearity](n.steps[-1] @ n.w_aa.T + x_t @ n.w_ax.T + n.b_a))
    n.a = torch.stack(n.steps[1:])
    n.z = n.a.flatten(0, 1) @ n.w_y.T + n.b_y
    n.p = n.z.softmax(-1)
    loss = -(n.y * n.p.log()).sum()
    n.grad = lambda *of: torch.autograd.grad(loss, of, retain_graph=True)
    n.kernels = kernels.load(backend, n.x.device)
    n.layer = loops.layer(n.x, n.w_aa, n.a0, None, nonlinearity)._replace(
        weight_ih=n.w_ax, biases=(n.b_a,)
    )
    return n


@pytest.fixture
def net(backend, float64):
    return unroll(backend, "tanh")


@pytest.fixture(params=ACTIVATIONS)
def any_net(request, backend, float64):
    """With tanh, (7), (9) and (10) are (8), (11) and (12)."""
    return unroll(backend, request.param)


@torch.no_grad()
def logit_gradient(n):
    head = softmax.Head(torch.eye(V), None, n.y, None, None, 0.0, "sum")  # its features are logits
    return softmax.run(n.kernels, head, n.z, HeadGradients(True, False, False))[1].features


@torch.no_grad()
def head_gradients(n):
    head = softmax.Head(n.w_y, n.b_y, n.y, None, None, 0.0, "sum")
    return softmax.run(n.kernels, head, n.a.flatten(0, 1), HeadGradients(True, True, True))[1]


@torch.no_grad()
def layer_gradients(n):
    needs = loops.needing(
        n.layer, x=True, weight_ih=True, biases=[True], weight_hh=True, initial=True
    )
    return bptt.backward(n.kernels, n.layer, [n.a, n.a[-1]], *n.grad(n.a), None, needs, True)


def test_1_gradient_of_the_logits(net):
    assert_close(logit_gradient(net), *net.grad(net.z))


def test_2_gradient_of_the_probabilities(net):
    assert_close(-net.y / net.p, *net.grad(net.p))


def test_3_jacobian_of_the_softmax_joins_2_to_1(net):
    jacobian = torch.diag_embed(net.p) - net.p[:, :, None] * net.p[:, None, :]
    assert_close(jacobian, torch.vmap(torch.func.jacrev(lambda z: z.softmax(-1)))(net.z))
    assert_close(torch.einsum("nj,nji->ni", -net.y / net.p, jacobian), logit_gradient(net))


def test_4_output_bias(net):
    assert_close(head_gradients(net).bias, *net.grad(net.b_y))


def test_5_output_weight(net):
    assert_close(head_gradients(net).weight, *net.grad(net.w_y))


def test_6_state_through_its_own_loss(net):
    assert_close(head_gradients(net).features.view(T, B, H), *net.grad(net.a))


def test_7_and_8_state_through_all_later_losses(any_net):
    assert_close(layer_gradients(any_net)[1], torch.stack(any_net.grad(*any_net.steps[1:])))


def test_9_and_11_weights(any_net):
    grads, _ = layer_gradients(any_net)
    assert_close((grads.weight_hh, grads.weight_ih), any_net.grad(any_net.w_aa, any_net.w_ax))


def test_10_and_12_bias(any_net):
    assert_close(layer_gradients(any_net)[0].biases[0], *any_net.grad(any_net.b_a))


def test_input_and_initial_state(any_net):
    grads, _ = layer_gradients(any_net)
    assert_close((grads.x, grads.initial), any_net.grad(any_net.x, any_net.a0))
