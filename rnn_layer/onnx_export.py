"""A layer as ONNX's own RNN operator."""

import torch
from torch import Tensor

from rnn_layer.equations.activations import ACTIVATIONS
from rnn_layer.equations.bptt import Layer


def rnn_node(layer: Layer) -> tuple[Tensor, Tensor] | None:
    """Emit one RNN node, and return its states and final state; or None if it cannot serve."""
    if torch.jit.is_tracing():
        raise RuntimeError("the TorchScript exporter is not supported: pass dynamo=True")
    if layer.noise_std:
        raise NotImplementedError("an ONNX export cannot express noise_std: call eval() first")
    x, weight_ih, biases, weight_hh, initial, leak = layer[:6]
    lengths, resets, reverse = layer.timeline
    name = ACTIVATIONS[layer.nonlinearity].onnx if layer.nonlinearity in ACTIVATIONS else None
    # onnxruntime has no RNN in float64.
    if name is None or leak is not None or resets is not None or weight_hh.dtype == torch.float64:
        return None
    steps, rows, units = x.shape[0], x.shape[1], weight_hh.shape[0]
    if weight_ih is None or not x.is_floating_point():
        x = x if weight_ih is None else torch.nn.functional.embedding(x, weight_ih.T)
        weight_ih = torch.eye(units, dtype=weight_hh.dtype, device=weight_hh.device)
    attributes: dict[str, object] = {
        "hidden_size": units,
        "direction": "reverse" if reverse else "forward",
        "activations": [name],
    }
    if name == "Affine":
        attributes |= {"activation_alpha": [1.0], "activation_beta": [0.0]}
    states, final = torch.onnx.ops.symbolic_multi_out(
        "RNN",
        [
            x,
            weight_ih[None],
            weight_hh[None],
            torch.cat([*biases, *[torch.zeros_like(biases[0])] * (2 - len(biases))])[None]
            if biases
            else None,
            None if lengths is None else lengths.int(),
            None if initial is None else initial[None],
        ],
        attributes,  # type: ignore[arg-type]
        dtypes=[x.dtype] * 2,
        shapes=[(steps, 1, rows, units), (1, rows, units)],
    )
    final = final[0]
    if lengths is not None and initial is not None:  # ONNX does not say what an empty row keeps
        final = final.where(lengths[:, None] > 0, initial)
    return states[:, 0], final
