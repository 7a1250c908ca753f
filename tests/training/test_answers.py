"""A model gives one answer by every route, or an error, and never loses an earlier one."""

import csv
import errno
import os
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from rnn_layer import ElmanNetwork
from rnn_layer.training import Arrays, SequenceModel, Text
from rnn_layer.training.scores import LabelScores
from tests.training.runs import (
    SMALL_ARRAYS,
    SMALL_TEXT,
    checkpoint,
    events,
    printed_figures,
    save_arrays,
    scalars,
    trainer,
)

LAST = f"--ckpt_path {checkpoint()}"
LEARN = "--trainer.max_steps 60 --model.learning_rate 0.05"


@pytest.mark.parametrize(
    ("offset", "onnx_dtype", "options"),
    [(300, np.float32, "--model.dropout 0.3"), (1.7e9, np.float64, "")],
)
def test_raw_features_give_one_answer(command, offset, onnx_dtype, options):
    arrays = save_arrays("a.npz", 200)
    x = save_arrays("a.npz", 200, x=offset + 5 * arrays["x"])["x"].transpose(1, 0, 2)
    command("fit", SMALL_ARRAYS, LEARN, options)
    model = SequenceModel.load_from_checkpoint(checkpoint())
    logits, _ = model(torch.from_numpy(x))
    assert (logits.argmax(1).numpy() == arrays["y"]).mean() > 0.9
    assert_close(model(x.astype(onnx_dtype))[0], logits, rtol=0, atol=1e-4)
    command("predict", LAST, "--data.path a.npz")
    assert np.loadtxt("predictions.tsv").tolist() == logits.argmax(1).tolist()
    command("export", LAST)
    inputs = {"x": x.astype(onnx_dtype), "lengths": np.full(200, 4)}
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    assert_close(torch.from_numpy(exported), logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.uint8])
def test_features_may_have_any_dtype(dtype):
    save_arrays("a.npz")
    model, x = SequenceModel(4), torch.randint(9, (4, 3, 2))
    model.build(Arrays("a.npz").task)
    assert_close(model(x.to(dtype)), model(x.float()), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"x must have shape \(T, B, 2\)"):
        model(x[..., :1])


def test_half_precision_does_not_round_features_before_they_are_scaled(command):
    save_arrays("a.npz", 200, x=1e4 + save_arrays("a.npz", 200)["x"])
    command("fit", SMALL_ARRAYS, LEARN, "--trainer.precision bf16-true")
    assert scalars("val/accuracy")[-1] >= 0.9


@pytest.mark.parametrize(
    ("values", "later"),
    [
        (np.array([0.3, 0.1 + 0.2]), 0.3001),
        (np.float32([0.3, np.nextafter(np.float32(0.3), 1)]), 0.3001),
        (np.float32([1e12, np.nextafter(np.float32(1e12), 0)]), 1.0001e12),
    ],
)
def test_a_feature_that_varies_by_rounding_is_constant(command, values, later):
    for name, seed, constant in ("a.npz", 0, np.tile(values, 2)), ("val.npz", 1, later):
        x = save_arrays(name, 200, seed)["x"].astype(values.dtype)
        x[..., 1] = constant
        save_arrays(name, 200, seed, x=x)
    command("fit", SMALL_ARRAYS, LEARN, "--data.val_path val.npz")
    assert scalars("val/accuracy")[-1] > 0.9


def test_a_loaded_model_trains_in_training_mode(command):
    save_arrays("a.npz")
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 1")
    model = SequenceModel.load_from_checkpoint(checkpoint())
    assert not any(module.training for module in model.modules())
    trainer(max_steps=1).fit(model, Arrays("a.npz"))
    assert all(module.training for module in model.modules())


def test_evaluation_follows_segment(command, monkeypatch):
    generator, lengths = np.random.default_rng(0), np.arange(60) % 11 + 1
    x, y = generator.normal(size=(60, 11, 2)), generator.integers(3, size=(60, 11))
    save_arrays("a.npz", x=x, y=y, lengths=lengths)
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 3")
    whole = SequenceModel.load_from_checkpoint(checkpoint())
    expected = trainer().validate(whole, Arrays("a.npz"), verbose=False)[0]
    best = whole(x.transpose(1, 0, 2))[0].argmax(2).T.tolist()

    steps, forward = [], ElmanNetwork.forward
    monkeypatch.setattr(
        ElmanNetwork, "forward", lambda net, x, **k: steps.append(len(x)) or forward(net, x, **k)
    )
    assert printed_figures(command("validate", LAST, "--model.segment 4")) == pytest.approx(
        expected
    )
    command("predict", LAST, "--data.path a.npz --model.segment 4")
    rows = [list(map(int, row.split())) for row in Path("predictions.tsv").read_text().splitlines()]
    assert rows == [row[:length] for row, length in zip(best, lengths, strict=True)]
    assert max(steps) == 4


def test_scores_need_no_float64_on_mps(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, _: module)
    assert LabelScores(3, torch.device("mps"), False).loss.sum_value.dtype == torch.float32
    assert LabelScores(3, torch.device("cpu"), False).loss.sum_value.dtype == torch.float64


def test_a_state_that_overflows_is_an_error(command):
    command("fit", SMALL_TEXT, "--trainer.max_steps 1 --model.nonlinearity relu")
    saved = torch.load(checkpoint())
    saved["state_dict"]["network.weight_hh"] = 30 * torch.eye(24)
    torch.save(saved, checkpoint())
    for arguments in "sample", "sample --top_k 2", "predict --data.path text.txt", "validate":
        with pytest.raises(SystemExit, match="the network's state overflowed"):
            command(arguments, LAST)


def test_a_sample_that_overflows_does_not_stop_training(command):
    explosive = (
        "--model.nonlinearity relu --model.recurrent_init identity --model.spectral_radius 2"
    )
    command("fit", SMALL_TEXT, explosive, "--trainer.max_steps 1 --trainer.limit_val_batches 1")
    (sample,) = events().Tensors("sample/text_summary")
    assert b"overflowed" in sample.tensor_proto.string_val[0]


def test_a_damaged_checkpoint_is_refused(command):
    command("fit", SMALL_TEXT, "--trainer.max_steps 1")
    with zipfile.ZipFile(checkpoint()) as archive:
        tensor = archive.read(next(name for name in archive.namelist() if name.endswith("data/1")))
    checkpoint().write_bytes(checkpoint().read_bytes().replace(tensor, bytes(len(tensor)), 1))
    assert not torch.load(checkpoint())["state_dict"]["network.weight_hh"].any()
    for name in "fit", "validate", "sample", "export":
        with pytest.raises(SystemExit, match=r"last.ckpt is damaged: .* has a wrong checksum$"):
            command(name, LAST)
    with pytest.raises(ValueError, match="is damaged"):
        SequenceModel.load_from_checkpoint(checkpoint())
    with pytest.raises(ValueError, match="is damaged"):
        trainer().validate(SequenceModel(24), Text("text.txt"), ckpt_path=checkpoint())


def test_a_foreign_file_is_refused(command):
    command("fit", SMALL_TEXT, "--trainer.max_steps 1")
    ours = torch.load(checkpoint())
    for foreign in [
        torch.ones(3),
        {"rnn_layer": torch.ones(3)},
        {"rnn_layer": {"weight": torch.ones(3)}},
        {"rnn_layer": {"format": 1}},
        {"rnn_layer": ours["rnn_layer"]},
        ours | {"hyper_parameters": {"width": 3}},
        ours | {"state_dict": {}},
    ]:
        torch.save(foreign, "foreign.pt")
        for name in "fit", "sample":
            with pytest.raises(SystemExit, match=r"^rnn-layer: error: foreign.pt [^\n]*$"):
                command(name, "--ckpt_path foreign.pt")


@pytest.mark.parametrize("arguments", ["predict --data.path a.npz", "export"])
def test_a_full_disk_leaves_the_earlier_output(command, monkeypatch, arguments):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_arrays("a.npz")
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 1")
    Path("output").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SystemExit, match="No space left"):
        command(arguments, LAST, "--output output")
    assert [path.read_text() for path in Path().glob("output*")] == ["earlier"]


@pytest.mark.parametrize("label", ["a\rb", "a\nb", "a\tb", '"a"'])
def test_a_label_never_splits_its_row(command, label):
    save_arrays("a.npz", y=[label] * 60)
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 1")
    command("predict", LAST, "--data.path a.npz")
    with open("predictions.tsv", newline="") as file:
        assert list(csv.reader(file, delimiter="\t")) == [[label]] * 60
