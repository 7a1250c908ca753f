"""A layer as ONNX's own RNN operator."""

import torch
from torch import Tensor

from rnn_layer.autograd.bptt import Layer

_ACTIVATIONS = {
    "tanh": "Tanh",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "identity": "Affine",
}


def rnn_node(layer: Layer) -> tuple[Tensor, Tensor]:
    """Emit one RNN node, and return its states and final state."""
    if torch.jit.is_tracing():
        raise RuntimeError("the TorchScript exporter is not supported: pass dynamo=True")
    for name, value in ("leak", layer.leak), ("resets", layer.resets), ("noise_std", layer.noise):
        if value is not None:
            raise NotImplementedError(f"ONNX's RNN operator cannot express {name}")

    x, weight_ih, weight_hh, initial, lengths = (
        layer.x,
        layer.weight_ih,
        layer.weight_hh,
        layer.initial,
        layer.lengths,
    )
    steps, rows, units = x.shape[0], x.shape[1], weight_hh.shape[0]
    if weight_ih is None or not x.is_floating_point():
        x = x if weight_ih is None else torch.nn.functional.embedding(x, weight_ih.T)
        weight_ih = torch.eye(units, dtype=weight_hh.dtype, device=weight_hh.device)
    attributes: dict[str, object] = {
        "hidden_size": units,
        "direction": "reverse" if layer.reverse else "forward",
        "activations": [_ACTIVATIONS[layer.nonlinearity]],
    }
    if layer.nonlinearity == "identity":
        attributes |= {"activation_alpha": [1.0], "activation_beta": [0.0]}
    states, final = torch.onnx.ops.symbolic_multi_out(
        "RNN",
        [
            x,
            weight_ih[None],
            weight_hh[None],
            None
            if layer.bias is None
            else torch.cat([layer.bias, torch.zeros_like(layer.bias)])[None],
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
