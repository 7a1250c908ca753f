"""Small inputs, with known answers, that have broken other recurrent layers and loss heads."""

import copy
import math

import pytest
import torch
from torch.nn.utils.parametrizations import weight_norm

from rnn_layer import RNN, ElmanNetwork, SoftmaxHead, trace
from rnn_layer.functional import linear_cross_entropy, recurrence
from tests.oracle import autocast, near, one_unit

pytestmark = pytest.mark.usefixtures("backend")


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1).requires_grad_()


def zero_head(bias=False):
    head = SoftmaxHead(1, 2, bias)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    return head, torch.tensor([[1.0], [2.0]]), torch.tensor([0, 1])


def only_where_errors_are_immediate():
    if torch.get_default_device().type != "cpu":
        pytest.skip("a GPU reports a bad value by a device-side assert")


@pytest.mark.parametrize("class_weight", [None, [1.0, 2.0]])
def test_nothing_to_average(class_weight):
    head, h, _ = zero_head()
    head.class_weight = class_weight and torch.tensor(class_weight)
    loss = head(h, torch.tensor([-100, -100])) + head(h[:0], torch.zeros(0, dtype=torch.long))
    loss.backward()
    near(loss, 0, 0)
    near(head.weight.grad, [0, 0], 0)


def test_gradient_waits_for_the_loss_scale():
    weight = torch.tensor([[0.0], [-12.0]], requires_grad=True)
    with autocast(torch.float16):
        loss = linear_cross_entropy(
            torch.ones(4096, 1), weight, torch.zeros(4096, dtype=torch.long)
        )
    (loss * 1024).backward()
    assert weight.grad[1].item() / 1024 == pytest.approx(6.14e-6, rel=0.02)


@pytest.mark.parametrize("bias", [False, True])
def test_mixed_dtypes(bias):
    head, h, targets = zero_head(bias)
    with autocast(torch.bfloat16):
        loss = head(h, targets)
    loss.backward()
    assert loss.dtype == head.weight.grad.dtype == torch.float32
    near(loss, 0.693147)
    near(head.weight.grad, [0.25, -0.25])


def test_bias():
    head, h, targets = zero_head(bias=True)
    head.bias.data[1] = math.log(3)
    loss = head(h, targets)
    loss.backward()
    near(loss, 0.836988)
    near(head.bias.grad, [-0.25, 0.25])


def test_ignored_row_is_not_read():
    head, _, _ = zero_head()
    h = torch.tensor([[1.0], [2.0], [torch.nan]], requires_grad=True)
    loss = head(h, torch.tensor([0, 1, -100]))
    loss.backward()
    near(loss, 0.693147)
    near(head.weight.grad, [0.25, -0.25])
    near(h.grad, [0, 0, 0])


def test_class_ruled_out_by_an_infinite_bias():
    bias = torch.tensor([0, -torch.inf, 0], requires_grad=True)
    loss = linear_cross_entropy(torch.ones(1, 1), torch.zeros(3, 1), torch.tensor([0]), bias=bias)
    loss.backward()
    near(loss, 0.693147)
    near(bias.grad, [-0.5, 0, 0.5])


def test_tangent_of_the_head():
    head, h, targets = zero_head()
    direction = torch.tensor([[1.0], [0.0]])
    near(
        torch.func.jvp(lambda w: linear_cross_entropy(h, w, targets), (head.weight,), (direction,))[
            1
        ],
        0.25,
    )


@pytest.mark.parametrize("bad", [2, -1])
def test_index_out_of_range(bad):
    only_where_errors_are_immediate()
    head, h, _ = zero_head()
    with pytest.raises(IndexError, match=f"target {bad} .* 0 to 1"):
        head(h, torch.tensor([0, bad]))
    with pytest.raises(IndexError, match=f"input id {bad} .* 0 to 1"):
        ElmanNetwork(2, 3, 4)(torch.tensor([[0, bad]]))


def test_backward_twice_on_a_retained_graph():
    rnn, (head, h, targets), net = one_unit(), zero_head(), ElmanNetwork(2, 3, 2)
    for module, loss in [
        (rnn, rnn(column(1, 1, 1))[0].sum()),
        (head, head(h, targets) * 3),
        (net, net(targets[None], targets[None])[0] * 3),
    ]:
        first, second = (
            torch.autograd.grad(loss, list(module.parameters()), retain_graph=True) for _ in "12"
        )
        torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_empty_row():
    h0 = torch.tensor([[[0.0], [4.0]]], requires_grad=True)
    _, h_n = one_unit()(torch.ones(2, 2, 1), h0, lengths=[2, 0])
    h_n.sum().backward()
    near(h_n, [1.5, 4])
    near(h0.grad, [0.25, 1])


def test_length_past_the_end():
    x = torch.ones(3, 2, 1)
    with pytest.raises(ValueError, match=r"length 5 .* 0 to 3"):
        one_unit()(x, lengths=[5, 2])
    with pytest.raises(ValueError, match=r"length -1 .* 0 to 3"):
        one_unit()(x, lengths=[-1, 2])
    with pytest.raises(RuntimeError, match=r"\(1, 2, 1\), got \[1, 5, 1\]"):
        one_unit()(x, torch.zeros(1, 5, 1))


def test_reverse_pass_starts_at_the_last_real_step():
    near(one_unit(bidirectional=True)(column(1, 4, 9), lengths=[2])[1], [4.5, 3])


@pytest.mark.parametrize("create_graph", [False, True])
def test_nan_in_padding(create_graph):
    rnn, x = one_unit(), column(1, 1, torch.nan)
    output, _ = rnn(x, lengths=[2])
    leaves, upstream = (x, rnn.weight_ih_l0, rnn.weight_hh_l0), column(1, 1, torch.nan).detach()
    grads = torch.autograd.grad(output, leaves, upstream, create_graph=create_graph)
    near(output, [1, 1.5, 0])
    near(torch.cat([grad.flatten() for grad in grads]), [1.5, 1, 0, 2.5, 1])


def test_strided_tensors():
    x = torch.tensor([[1.0, 2, 3], [4, 5, 6]], requires_grad=True)
    output, _ = one_unit()(x.T[..., None])
    output.sum().backward()
    near(output[..., 0].T, [[1, 2.5, 4.25], [4, 7, 9.5]])
    near(x.grad, [[1.75, 1.5, 1]] * 2)


@pytest.mark.parametrize("batched", [False, True])
def test_in_place_edits(batched):
    rnn = one_unit()
    output, h_n = rnn(column(1, 1, 1) if batched else torch.ones(3, 1))
    h_n.detach_().zero_()
    near(output, [1, 1.5, 1.75])
    with pytest.raises(RuntimeError, match="inplace"):
        output.mul_(2).sum().backward()


def test_editing_the_networks_final_state_changes_no_gradient():
    net, x, labels = (
        ElmanNetwork(2, 3, 2, reduction="none"),
        torch.randn(4, 2, 2),
        torch.tensor([0, 1]),
    )
    expected = torch.autograd.grad(net(x, labels)[0].sum(), list(net.parameters()))
    loss, h_n = net(x, labels)
    h_n.detach_().zero_()
    torch.testing.assert_close(torch.autograd.grad(loss.sum(), list(net.parameters())), expected)


def test_second_derivative():
    x = column(1)
    (first,) = torch.autograd.grad(one_unit("tanh")(x)[0], x, create_graph=True)
    near(first, 0.419974)
    near(torch.autograd.grad(first, x)[0], -0.639700)


def test_deepcopy_after_a_parametrized_forward():
    rnn, x = weight_norm(RNN(2, 3), "weight_hh_l0"), torch.randn(4, 2, 2)
    output, _ = rnn(x)
    twin = copy.deepcopy(rnn)
    torch.nn.init.ones_(rnn.parametrizations.weight_hh_l0.original1)
    assert torch.equal(twin(x)[0], output)


def test_done_flags_as_integers():
    with pytest.raises(TypeError, match="bool"):
        one_unit()(column(1, 1), resets=torch.zeros(2, 1, dtype=torch.long))


def test_reset():
    x = column(1, 1, 1)
    output, h_n = one_unit(bidirectional=True)(x, resets=torch.tensor([[False], [False], [True]]))
    near(output[:, 0].T, [[1, 1.5, 1], [1.5, 1, 1]])
    near(torch.autograd.grad(h_n[0], x)[0], [0, 0, 1])


def test_nan_does_not_cross_a_reset():
    output, _ = one_unit(leak=0.5)(column(torch.nan, 2), resets=torch.tensor([[False], [True]]))
    near(output, [torch.nan, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("units", [1, 16, 67])
def test_activations_at_extremes(dtype, units):
    drive = (
        torch.tensor([100, -100, torch.inf, 1e-8, torch.nan], dtype=dtype)
        .view(1, 5, 1)
        .expand(1, 5, units)
    )
    for name, expected in [
        ("tanh", [1, -1, 1, 1e-8, torch.nan]),
        ("relu", [100, 0, torch.inf, 1e-8, torch.nan]),
        ("sigmoid", [1, 0, 1, 0.5, torch.nan]),
        ("softplus", [100, 0, torch.inf, math.log(2), torch.nan]),
    ]:
        states, _ = recurrence(drive, torch.zeros(units, units, dtype=dtype), nonlinearity=name)
        expected = torch.tensor(expected, dtype=dtype).view(1, 5, 1).expand_as(states)
        torch.testing.assert_close(states, expected, rtol=1e-7, atol=1e-40, equal_nan=True)


@pytest.mark.parametrize("streamed", [False, True])
def test_slow_leak_in_half_precision(streamed):
    rnn, x, h = one_unit("identity", leak=0.005), torch.ones(2000, 1, 1), None
    torch.nn.init.zeros_(rnn.weight_hh_l0)
    with torch.no_grad(), autocast(torch.bfloat16):
        for x_t in x if streamed else [x]:
            y, h = rnn.step(x_t, h) if streamed else rnn(x_t)
    assert (y.dtype, h.dtype) == (torch.bfloat16, torch.float32)
    assert h.item() > 0.99


def test_state_gradients_are_totals():
    rnn = one_unit("tanh")
    with trace(rnn) as seen:
        rnn(column(1, 1, 1))[1].sum().backward()
    near(seen.state_grads, [0.011242, 0.100551, 1])


def test_truncation():
    rnn, x = one_unit(), column(1, 1, 1, 1)
    _, h_n = rnn(x[2:], rnn(x[:2])[1].detach())
    near(h_n, 1.875)
    near(torch.autograd.grad(h_n, x)[0], [0, 0, 0.5, 1])
