import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from rnn_layer import ElmanNetwork, SoftmaxHead, use_backend
from rnn_layer.equations import bptt
from tests import oracle


def gradients(net, *inputs, **keywords):
    torch.manual_seed(5)
    loss, h_n = net(*inputs, **keywords)
    return loss, h_n, torch.autograd.grad(loss, list(net.parameters()))


def test_loss_is_one_autograd_node():
    net, ids = ElmanNetwork(5, 6, 5), torch.randint(5, (4, 2))
    loss, _ = net(ids, ids)
    parents = [node for node, _ in loss.grad_fn.next_functions if node is not None]
    assert {node.variable for node in parents} == set(net.parameters())


def test_initial_weights_are_those_of_stock_layers():
    net = ElmanNetwork(3, 6, 5)
    torch.manual_seed(0)
    assert_close(list(net.parameters())[:3], list(nn.RNN(3, 6).parameters())[:3], rtol=0, atol=0)
    torch.manual_seed(1)
    head = SoftmaxHead(6, 5)
    torch.manual_seed(1)
    assert_close(head.state_dict(), nn.Linear(6, 5).state_dict(), rtol=0, atol=0)
    assert list(SoftmaxHead(6, 5, class_weight=torch.ones(5)).state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("batch_first", [False, True])
def test_logits_and_classify(backend, float64, batch_first):
    net, ids, lengths = (
        ElmanNetwork(5, 6, 3, batch_first=batch_first),
        torch.randint(5, (4, 3)),
        [4, 1, 2],
    )
    states, final = oracle.recurrence(
        ids, net.weight_hh, lengths=lengths, project=oracle.affine(net.weight_ih, net.bias_h)
    )
    expected = F.linear(states, net.weight_out, net.bias_out) * states.any(2, keepdim=True)
    given = ids.T if batch_first else ids
    for x in given, given.to(torch.uint8), F.one_hot(given, 5).double():
        assert_close(
            net(x, lengths=lengths), (expected.transpose(0, 1) if batch_first else expected, final)
        )
        assert_close(
            net.classify(x, lengths=lengths), F.linear(final, net.weight_out, net.bias_out)
        )


@pytest.mark.parametrize("segment", [1, 7, 29])
def test_noise_is_the_same_for_any_segment_and_back_end(backend, float64, segment):
    net, ids = ElmanNetwork(5, 7, 5, noise_std=0.5, leak=0.5), torch.randint(5, (30, 3))
    with use_backend("reference"):
        expected = gradients(net, ids, ids)
        torch.manual_seed(5)
        assert_close(F.cross_entropy(net(ids)[0].flatten(0, 1), ids.flatten()), expected[0])
    net.segment = segment
    assert_close(gradients(net, ids, ids), expected)
    assert not torch.allclose(gradients(net.eval(), ids, ids)[1], expected[1])


def test_noise_is_gaussian_and_fresh():
    net = ElmanNetwork(1, 1, 1, "identity", noise_std=0.5)
    for name, parameter in net.named_parameters():
        nn.init.constant_(parameter, name == "weight_out")
    first, second = (net(torch.zeros(400, 500, 1))[0].detach() for _ in "12")
    assert first.std().item() == pytest.approx(0.5, rel=0.01)
    assert (first.abs() < 0.5).float().mean().item() == pytest.approx(0.6827, abs=0.005)
    assert abs((first * second).mean()) < 0.003
    assert len(first.unique(dim=0)) == 400


def test_segments_keep_only_their_last_states(backend):
    net, ids, sizes = ElmanNetwork(5, 32, 5, segment=50), torch.randint(5, (500, 4)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        net(ids, ids)
    assert max(sizes) == ids.numel()


def test_empty_batch_and_all_padding(backend):
    net = ElmanNetwork(5, 6, 5, segment=2)
    for ids, lengths in (torch.zeros(3, 0).long(), None), (torch.zeros(3, 2).long(), [0, 0]):
        loss, _, grads = gradients(net, ids, ids, lengths=lengths)
        assert loss == 0
        assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("segment", [None, 4])
def test_autocast(backend, dtype, segment):
    net, x = (
        ElmanNetwork(5, 20, 7, segment=segment, leak=nn.Parameter(torch.rand(20))),
        torch.randn(9, 4, 5),
    )
    inputs = x, torch.randint(7, (9, 4))
    expected = gradients(net, *inputs, lengths=[9, 0, 3, 5])
    with oracle.autocast(dtype):
        result = gradients(net, *inputs, lengths=[9, 0, 3, 5])
    for ours, exact in zip([*result[:2], *result[2]], [*expected[:2], *expected[2]], strict=True):
        assert ours.dtype == torch.float32
        assert (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize(
    ("message", "misuse"),
    [
        (r"x must hold floats \(T, B, 5\)", lambda net, ids: net(ids.float(), ids)),
        (r"x must hold floats \(T, B, 5\)", lambda net, ids: net(torch.zeros(4, 2, 6), ids)),
        ("x must hold integers", lambda net, ids: net(ids.bool())),
        ("x has dtype torch.float64", lambda net, ids: net(torch.zeros(4, 2, 5).double())),
        (r"targets must be integer ids \(4, 2\)", lambda net, ids: net(ids, ids.T)),
        ("targets must be integer ids", lambda net, ids: net(ids, ids.float())),
        ("targets must be a tensor", lambda net, ids: net(ids, [0, 1])),
        ("targets is on device meta", lambda net, ids: net(ids, ids.to("meta"))),
        (
            r"initial state must have shape \(2, 6\)",
            lambda net, ids: net(ids, hx=torch.zeros(1, 2, 6)),
        ),
        ("segment must be greater than zero", lambda net, ids: ElmanNetwork(5, 6, 3, segment=0)),
        ("reduction", lambda net, ids: SoftmaxHead(5, 3, reduction="max")),
        ("label_smoothing", lambda net, ids: SoftmaxHead(5, 3, label_smoothing=2)),
        ("class_weight", lambda net, ids: SoftmaxHead(5, 3, class_weight=torch.ones(2))),
        (r"features must have shape \(..., 5\)", lambda net, ids: SoftmaxHead(5, 3)(ids.float())),
        (
            r"features must have shape \(..., 5\)",
            lambda net, ids: SoftmaxHead(5, 3)(ids.float(), ids[:, 0]),
        ),
    ],
)
def test_errors_name_the_cause(message, misuse):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        misuse(ElmanNetwork(5, 6, 3), torch.zeros(4, 2).long())


@pytest.mark.parametrize("every_step", [False, True])
def test_logits_follow_the_segments(every_step, backend, float64, monkeypatch):
    net, x, results, spans = ElmanNetwork(3, 6, 4, noise_std=0.3), torch.randn(11, 4, 3), [], []
    options = {"lengths": [11, 0, 5, 8], "resets": torch.rand(11, 4) < 0.2}
    forward = bptt.forward
    for net.segment in None, 4:
        torch.manual_seed(1)
        results.append(net(x, **options) if every_step else (net.classify(x, **options),))
        monkeypatch.setattr(
            bptt, "forward", lambda k, layer: spans.append(len(layer.x)) or forward(k, layer)
        )
    assert spans == [4, 4, 3]
    oracle.assert_same_values_and_gradients(*results, list(net.parameters()))
