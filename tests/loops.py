"""Calls that go straight to a back end's time loop."""

from rnn_layer import records
from rnn_layer.equations import bptt
from rnn_layer.kernels.interface import Loop
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.programs.builder import Builder, Matrix


def linear_scan(inputs, weight, initial, leak, after, before, backend, reverse, lengths, resets):
    """y_t = inputs_t + (1 - leak) y + after_t ((before_t y) W), with resets, and Σ y_t."""
    builder, units = Builder(), inputs.shape[2]
    given = {"inputs": inputs, "after": after, "before": before}
    u, a, b = (builder.input("sequence", name, units) for name in given)
    y = builder.input("sequence", "resets", 1).select(0, builder.input("carry", 0, units))
    y = (
        u
        + (1 - builder.input("constant", "leak", units)) * y
        + a * ((b * y) @ Matrix("W", weight.shape))
    )
    given |= {"W": weight, "leak": leak, "resets": resets[..., None].to(inputs.dtype)}
    named, frame = builder.finish([y], {0: y}, {0: y}), inputs.new_empty(*inputs.shape[:2], 0)
    return Loop.of(named, given, backend, frame, [initial], None, lengths, reverse)


def layer(drive, weight, initial=None, leak=None, nonlinearity="tanh", timeline=None):
    fields = drive, None, (), weight, initial, leak, nonlinearity, (), None, 0.0
    return bptt.Layer(*fields, timeline or Timeline(), "").keeping(True, leak is not None)


def needing(record, **needs):
    """`needs` for a record's backward: False, but for those given."""
    return records.refilled(record, (False for _ in records.leaves(record)))._replace(**needs)


def each_loop(kernels, inputs, weight, initial, leak, after, before, timeline):
    """What the recurrence, a linear scan and backpropagation give on one back end."""
    call = layer(inputs, weight, initial, leak, "tanh", timeline)
    needs = needing(call, x=True, initial=initial is not None, leak=leak is not None)
    kept = [before.tanh(), None, before.tanh(), after]
    grads, totals = bptt.backward(kernels, call, kept, inputs, initial, needs, True)
    found = [bptt.forward(kernels, call), grads.x, grads.initial, grads.leak, totals]
    if leak is not None:
        options = "", timeline.reverse, timeline.lengths, timeline.resets
        found.append(
            kernels.time_loop(linear_scan(inputs, weight, initial, leak, after, before, *options))
        )
    return found
