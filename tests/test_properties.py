"""Random sizes, options, strides and back ends against float64 autograd loops."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rnn_layer import RNN, ElmanNetwork, SoftmaxHead
from tests import oracle

pytestmark = pytest.mark.usefixtures("backend", "float64")

TIGHT = {"rtol": 1e-9, "atol": 1e-10}
UNITS = st.sampled_from([1, 2, 7, 8, 9, 31, 33, 70, 131])
FLAG = st.booleans()


def strided(draw, tensor):
    """The same values, in another memory layout."""
    layout = draw(st.sampled_from(["dense", "reversed axes", "gaps"]))
    if layout == "reversed axes":
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    return torch.stack([tensor, tensor], -1)[..., 0] if layout == "gaps" else tensor


def draw_dynamics(draw, units):
    torch.manual_seed(draw(st.integers(0, 1000)))
    leak = draw(st.sampled_from([1.0, 0.3, "learned"]))
    leak = (
        torch.nn.Parameter(strided(draw, torch.rand(units) * 0.9 + 0.05))
        if leak == "learned"
        else leak
    )
    return {"nonlinearity": draw(st.sampled_from(list(oracle.ACTIVATIONS))), "leak": leak}


def draw_timeline(draw):
    steps, rows = draw(st.integers(1, 7)), draw(st.sampled_from([1, 2, 5, 7, 13]))
    lengths = strided(draw, torch.randint(steps + 1, (rows,))) if draw(FLAG) else None
    resets = strided(draw, torch.rand(steps, rows) < 0.3) if draw(FLAG) else None
    padding = torch.arange(steps)[:, None].expand(-1, rows) >= (
        steps if lengths is None else lengths
    )
    return steps, rows, lengths, resets, padding


def draw_loss(draw, classes):
    return {
        "reduction": draw(st.sampled_from(["mean", "sum", "none"])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.2])),
        "class_weight": strided(draw, torch.rand(classes) + 0.1) if draw(FLAG) else None,
    }


def draw_targets(draw, shape, classes):
    if draw(FLAG):
        return torch.rand(*shape, classes)
    ids = torch.randint(classes, shape)
    return ids.masked_fill(torch.rand(shape) < 0.3, -100) if draw(FLAG) else ids


def swap(tensor, batch_first):
    return tensor.transpose(0, 1) if batch_first and tensor is not None else tensor


@settings(max_examples=150)
@given(st.data())
def test_rnn(data):
    draw = data.draw
    units, inputs, layers, batch_first = (
        draw(UNITS),
        draw(UNITS),
        draw(st.integers(1, 2)),
        draw(FLAG),
    )
    dynamics = draw_dynamics(draw, units)
    rnn = RNN(
        inputs,
        units,
        layers,
        bias=draw(FLAG),
        batch_first=batch_first,
        bidirectional=draw(FLAG),
        **dynamics,
    )
    steps, rows, lengths, resets, padding = draw_timeline(draw)
    x = strided(draw, torch.randn(steps, rows, inputs).masked_fill(padding[..., None], torch.nan))
    hx = strided(draw, torch.randn(len(rnn.all_weights), rows, units)) if draw(FLAG) else None
    leaves = [
        t
        for t in (x, hx, *rnn.parameters())
        if t is not None and t.requires_grad_(draw(FLAG)).requires_grad
    ]
    assume(leaves)

    output, h_n = rnn(swap(x, batch_first), hx, lengths=lengths, resets=swap(resets, batch_first))
    expected = oracle.rnn(rnn, x, hx, lengths, resets)
    used = draw(st.sampled_from([slice(0, 1), slice(1, 2), slice(0, 2)]))
    ours = swap(output, batch_first), h_n
    oracle.assert_same_values_and_gradients(ours[used], expected[used], leaves, **TIGHT)


@settings(max_examples=200)
@given(st.data())
def test_elman_network(data):
    draw = data.draw
    units, inputs, classes, batch_first = draw(UNITS), draw(UNITS), draw(UNITS), draw(FLAG)
    options = draw_dynamics(draw, units) | draw_loss(draw, classes)
    segment = draw(st.sampled_from([None, 1, 3, 50]))
    net = ElmanNetwork(inputs, units, classes, batch_first=batch_first, segment=segment, **options)
    steps, rows, lengths, resets, padding = draw_timeline(draw)
    if draw(FLAG):
        x = torch.randint(inputs, (steps, rows)).masked_fill(padding, -7)
    else:
        x = torch.randn(steps, rows, inputs).masked_fill(padding[..., None], torch.nan)
    per_step = draw(FLAG)
    unread = padding if per_step else padding[0]
    targets = draw_targets(draw, unread.shape, classes)
    targets[unread] = torch.nan if targets.is_floating_point() else 10**6
    x, targets = strided(draw, x), strided(draw, targets)
    hx = strided(draw, torch.randn(rows, units)) if draw(FLAG) else None
    candidates = [t for t in (x, hx, *net.parameters()) if t is not None and t.is_floating_point()]
    leaves = [t for t in candidates if t.requires_grad_(draw(FLAG)).requires_grad]
    expected = oracle.elman(net, x, targets, hx, lengths, resets)
    assume(leaves and not expected[0].isnan().any())

    flipped = batch_first and per_step
    loss, h_n = net(
        swap(x, batch_first),
        swap(targets, flipped),
        hx=hx,
        lengths=lengths,
        resets=swap(resets, batch_first),
    )
    ours = swap(loss, flipped and net.reduction == "none"), h_n
    used = draw(st.sampled_from([slice(0, 1), slice(1, 2), slice(0, 2)]))
    oracle.assert_same_values_and_gradients(ours[used], expected[used], leaves, **TIGHT)


@settings(max_examples=100)
@given(st.data())
def test_softmax_head(data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 1000)))
    units, classes = draw(UNITS), draw(UNITS)
    shape = draw(st.sampled_from([(), (1,), (29,), (3, 50)]))
    head = SoftmaxHead(units, classes, draw(FLAG), **draw_loss(draw, classes))
    h, targets = (
        strided(draw, torch.randn(*shape, units)),
        strided(draw, draw_targets(draw, shape, classes)),
    )
    candidates = [t for t in (h, targets, *head.parameters()) if t.is_floating_point()]
    leaves = [t for t in candidates if t.requires_grad_(draw(FLAG)).requires_grad]
    expected = F.cross_entropy(
        F.linear(h, head.weight, head.bias).reshape(-1, classes),
        targets.reshape(-1, *targets.shape[len(shape) :]),
        weight=head.class_weight,
        reduction=head.reduction,
        label_smoothing=head.label_smoothing,
    )
    assume(leaves and not expected.isnan().any())
    expected = expected.view(shape) if head.reduction == "none" else expected
    oracle.assert_same_values_and_gradients([head(h, targets)], [expected], leaves, **TIGHT)
