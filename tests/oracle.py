"""Independent answers: one row and one step at a time, under ordinary autograd."""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rnn_layer import RNN

ACTIVATIONS = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softplus": lambda x: torch.log1p(torch.exp(x)),
    "identity": lambda x: x,
}


def recurrence(
    drive, weight, h0=None, *, nonlinearity="tanh", leak=1.0, lengths=None, resets=None,
    reverse=False, project=lambda x: x, seen=None,
):  # fmt: skip
    steps, rows, units = *drive.shape[:2], len(weight)
    zero = weight.new_zeros(units)
    outputs, finals, g = [], [], ACTIVATIONS.get(nonlinearity, nonlinearity)
    for row in range(rows):
        length = steps if lengths is None else int(lengths[row])
        h, column = zero if h0 is None else h0[row], [zero] * steps
        for t in reversed(range(length)) if reverse else range(length):
            boundary = t + 1 if reverse else t
            if resets is not None and boundary < length and resets[boundary, row]:
                h = zero
            h = (1 - leak) * h + leak * g((project(drive[t, row]) + weight @ h)[None])[0]
            column[t] = h
            if seen is not None:
                seen[t, row] = h
        outputs.append(torch.stack(column))
        finals.append(h)
    return torch.stack(outputs, 1), torch.stack(finals)


def scan(step, carry, xs=None, steps=None, lengths=None, reverse=False):
    """The loop that a user would write."""
    steps, ys = steps or len(tree_leaves(xs)[0]), {}
    for t in reversed(range(steps)) if reverse else range(steps):
        following, y = step(carry, tree_map_only(torch.Tensor, lambda x, t=t: x[t], xs))
        if lengths is not None:

            def choose(new, old, t=t):
                real = t < torch.as_tensor(lengths)
                return torch.where(real.view(-1, *[1] * (new.dim() - 1)), new, old)

            following = tree_map(choose, following, carry)
            y = tree_map_only(torch.Tensor, lambda each: choose(each, torch.zeros_like(each)), y)
        carry, ys[t] = following, y
    return carry, tree_map(
        lambda *each: None if each[0] is None else torch.stack(each), *map(ys.get, range(steps))
    )


def affine(weight, bias):
    return lambda x: (weight @ x if x.is_floating_point() else weight[:, x]) + bias


def rnn(module, x, hx=None, lengths=None, resets=None, seen=None):
    """Time-major."""
    directions, finals = 1 + module.bidirectional, []
    for layer in range(module.num_layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            weight_ih, weight_hh, *biases = module.all_weights[index]
            output, final = recurrence(
                x,
                weight_hh,
                None if hx is None else hx[index],
                nonlinearity=module.nonlinearity,
                leak=module.leak,
                lengths=lengths,
                resets=resets,
                reverse=index % directions == 1,
                project=affine(weight_ih, sum(biases)),
                seen=None if seen is None else seen.setdefault(index, {}),
            )
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, 2)
    return x, torch.stack(finals)


def elman(net, x, targets, hx=None, lengths=None, resets=None):
    """Time-major, and with no mean over nothing."""
    options = {
        "nonlinearity": net.nonlinearity,
        "leak": net.leak,
        "lengths": lengths,
        "resets": resets,
    }
    states, final = recurrence(
        x, net.weight_hh, hx, project=affine(net.weight_ih, net.bias_h), **options
    )
    steps, rows = x.shape[:2]
    real = torch.arange(steps)[:, None] < torch.as_tensor(
        [steps] * rows if lengths is None else lengths
    )
    if targets.dim() - targets.is_floating_point() == 1:
        states, real = final, real[0]
    loss = F.cross_entropy(
        F.linear(states[real], net.weight_out, net.bias_out),
        targets[real],
        weight=net.class_weight,
        reduction=net.reduction,
        label_smoothing=net.label_smoothing,
    )
    return loss.new_zeros(real.shape).masked_scatter(real, loss) if loss.dim() else loss, final


def assert_same_values_and_gradients(ours, theirs, inputs, **tolerances):
    """Compare two tuples of outputs, and their gradients for random upstream gradients."""
    torch.testing.assert_close(ours, theirs, **tolerances)
    upstream = [torch.randn_like(output) for output in theirs]

    def gradients(outputs):
        total = sum((output * grad).sum() for output, grad in zip(outputs, upstream, strict=True))
        total = total + sum(0 * value.nan_to_num().sum() for value in inputs)
        return torch.autograd.grad(total, inputs)

    torch.testing.assert_close(gradients(ours), gradients(theirs), **tolerances)


def one_unit(nonlinearity="relu", **options):
    """W_ih = 1, W_hh = 0.5 and zero biases."""
    module = RNN(1, 1, nonlinearity=nonlinearity, **options)
    for name, parameter in module.named_parameters():
        torch.nn.init.constant_(parameter, {"weight_ih": 1.0, "weight_hh": 0.5}.get(name[:9], 0.0))
    return module


def near(tensor, expected, tolerance=1e-6):
    expected = torch.tensor(expected, dtype=torch.float64).flatten()
    torch.testing.assert_close(
        tensor.double().flatten(), expected, rtol=0, atol=tolerance, equal_nan=True
    )


def autocast(dtype):
    return torch.autocast(torch.get_default_device().type, dtype)
