"""A trained model as one ONNX file, with its vocabulary."""

import dataclasses
import importlib.util
import json
from pathlib import Path

import torch
from torch import Tensor, nn

from rnn_layer.training.files import replacing
from rnn_layer.training.model import SequenceModel
from rnn_layer.training.objectives import Numbers
from rnn_layer.training.scaler import Scaler
from rnn_layer.training.task import Task


class _Graph(nn.Module):
    """The model with the inputs and outputs of its ONNX file: it streams, or it takes lengths."""

    def __init__(self, model: SequenceModel, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, x: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        if isinstance(self.task.inputs, Scaler):  # in x's dtype, since many runtimes lack float64
            x = self.task.inputs.scale(x, x.dtype).float()
        objective = self.task.objective
        if objective.predicts_input:
            return self.model.run(x, None, second)
        is_wide = isinstance(objective, Numbers) and objective.scaler.needs_float64
        outputs, _ = self.model.run(x, second)
        return (objective.unscaled(outputs, torch.float64 if is_wide else torch.float32),)


@torch.no_grad()
def export_onnx(model: SequenceModel, path: str | Path) -> None:
    """Write the model with T and B free. docs/training.md lists its inputs and metadata."""
    if not importlib.util.find_spec("onnxscript"):
        raise ValueError("export needs the onnx extra: pip install onnx onnxscript")
    task, free = model.task, torch.export.Dim.DYNAMIC
    assert task is not None
    model, encoder = model.float().eval(), task.inputs
    if isinstance(encoder, Scaler):
        dtype = torch.float64 if encoder.needs_float64 else torch.float32
        x = torch.zeros(5, 3, len(encoder), dtype=dtype)
    else:
        x = torch.zeros(5, 3, *encoder.step_shape, dtype=torch.int64)
    if task.objective.predicts_input:
        second = torch.zeros_like(model(x)[1])
        inputs, outputs, row_axis = ["x", "state"], ["logits", "next_state"], second.dim() - 2
    else:
        second = torch.tensor([5, 2, 4])
        outputs = ["values" if isinstance(task.objective, Numbers) else "logits"]
        inputs, row_axis = ["x", "lengths"], 0
    program = torch.onnx.export(
        _Graph(model, task).eval(),
        (x, second),
        input_names=inputs,
        output_names=outputs,
        dynamic_shapes=({0: free, 1: free}, {row_axis: free}),
        verbose=False,
    )
    assert program is not None
    metadata = encoder.metadata() | task.objective.metadata()
    if task.columns is not None:
        metadata["columns"] = dataclasses.asdict(task.columns)
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    for node in program.model.graph.all_nodes():  # these name folders on the author's machine
        node.metadata_props.clear()
    with replacing(path) as partial:
        program.save(partial)
