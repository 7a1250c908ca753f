"""A trained model as one ONNX file, with its vocabulary."""

import importlib.util
import json
from pathlib import Path

import torch
from torch import Tensor, nn

from rnn_layer.training.data.conllu import UNKNOWN
from rnn_layer.training.model import SequenceModel
from rnn_layer.training.task import Task


class _Streaming(nn.Module):
    def __init__(self, model: SequenceModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.model(x, None, state)


class _Labelling(nn.Module):
    """Takes features as they are in the user's files, and scales them itself."""

    def __init__(self, model: SequenceModel, task: Task) -> None:
        super().__init__()
        self.model = model
        self.mean = nn.Buffer(torch.tensor(task.coding.get("mean", 0.0)))
        self.std = nn.Buffer(torch.tensor(task.coding.get("std", 1.0)))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return self.model((x - self.mean) / self.std if x.is_floating_point() else x, lengths)[0]


def export_onnx(model: SequenceModel, path: str | Path) -> None:
    """Write the model with T and B free. docs/training.md lists its inputs and metadata."""
    if not importlib.util.find_spec("onnxscript"):
        raise ValueError("export needs the onnx extra: pip install onnx onnxscript")
    if model.hparams.leak != 1 or model.hparams.learn_leak:
        raise ValueError("ONNX's RNN operator cannot express leak")
    task, free = model.task, torch.export.Dim.DYNAMIC
    assert task is not None
    model = model.float().eval()
    trailing = {"floats": (task.input_size,), "ids": (), "sums of ids": (len(UNKNOWN),)}[
        task.inputs
    ]
    x = torch.zeros(
        5, 3, *trailing, dtype=torch.float32 if task.inputs == "floats" else torch.int64
    )
    wrapper: nn.Module
    if task.target == "next token":
        wrapper, second = _Streaming(model), torch.zeros_like(model(x)[1])
        inputs, outputs, row_axis = ["x", "state"], ["logits", "next_state"], second.dim() - 2
    else:
        wrapper, second = _Labelling(model, task), torch.tensor([5, 2, 4])
        inputs, outputs, row_axis = ["x", "lengths"], ["logits"], 0
    shapes = {0: free, 1: free}, {row_axis: free}
    program = torch.onnx.export(
        wrapper.eval(),
        (x, second),
        input_names=inputs,
        output_names=outputs,
        dynamic_shapes=shapes,
        verbose=False,
    )
    assert program is not None
    vocabulary = task.labels if task.source == "Text" else task.coding.get("vocabulary")
    metadata = {
        "vocabulary": vocabulary,
        "labels": task.labels,
        "target": task.target,
        "unit": task.coding.get("unit"),
    }
    program.model.metadata_props.update(
        {key: json.dumps(value) for key, value in metadata.items() if value}
    )
    for node in program.model.graph.all_nodes():  # these name folders on the author's machine
        node.metadata_props.clear()
    program.save(path)
