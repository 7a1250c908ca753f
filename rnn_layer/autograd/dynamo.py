"""Importing this tells Dynamo to leave routing to run when the graph is traced further down.

It refuses a Function that has a `jvp`. The import loads Dynamo, which takes over a second, so it
happens only once something is being compiled.
"""

import torch

from rnn_layer.autograd import elman, head, noise, ranges, recurrence, routing

torch.compiler.allow_in_graph(
    [
        elman.elman_cross_entropy,
        head.linear_cross_entropy,
        noise.seeded_noise,
        ranges.counted_targets,
        ranges.in_range,
        recurrence.recurrence,
    ]
)
# Dynamo would take `is_in_onnx_export()` to be False.
torch.compiler.assume_constant_result(routing.in_onnx_export)
