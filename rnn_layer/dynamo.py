"""Importing this tells Dynamo to leave routing to run when the graph is traced further down.

It refuses a Function that has a `jvp`. The import loads Dynamo, which takes over a second, so it
happens only once something is being compiled.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnn_layer import nonlinearity, records
from rnn_layer.autograd import ranges, routing
from rnn_layer.autograd.rule import RULES


def apply_in_graph(name: str, *arguments: Any) -> Sequence[Tensor]:
    return tuple(RULES[name].apply(records.from_arguments(RULES[name].Call, arguments)))


torch.compiler.allow_in_graph([apply_in_graph, ranges.counted_targets, ranges.in_range])
# Dynamo would take `is_in_onnx_export()` to be False.
torch.compiler.assume_constant_result(routing.in_onnx_export)
torch.compiler.assume_constant_result(nonlinearity.recorded_for_good)
