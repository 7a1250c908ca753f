"""Checkpoints that the first release wrote, against what that release did with them."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from rnn_layer.training import Arrays, Checkpoints, SequenceModel, generate
from tests.training.format_1.runs import HERE, RUNS, file_to_predict, write_data
from tests.training.runs import checkpoint, printed_figures, trainer, weights

ANSWERS = torch.load(HERE / "answers.pt")


@pytest.fixture(autouse=True)
def _their_data():
    write_data()


def old(name):
    return ["--ckpt_path", HERE / f"{name}.ckpt"]


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_validates_predicts_and_samples(command, name):
    answers = ANSWERS[name]
    command("fit", old(name), "--monitor.every_n_steps 0")
    assert_close(weights(), answers["weights"], rtol=1e-4, atol=1e-5)
    assert torch.load(checkpoint())["rnn_layer"]["format"] == 2
    figures = printed_figures(command("validate", old(name)))
    figures.pop("val/macro_f1", None)  # which format 1's release did not report
    assert figures == pytest.approx(answers["figures"], 1e-5)
    command("predict", old(name), file_to_predict(name))
    assert Path("predictions.tsv").read_text("utf-8")[:300] == answers["predictions"]
    if "sample" in answers:
        assert command("sample", old(name), "--length 30 --seed 0") == answers["sample"]


@pytest.mark.parametrize("option", ["optimizer muon", "pooling max", "adversarial 0.1"])
def test_an_option_that_it_never_had_cannot_change_on_resuming(command, option):
    with pytest.raises(SystemExit, match="cannot change"):
        command("fit", old("features"), f"--model.{option}")


def test_it_exports(command):
    command("export", old("features"))
    arrays = np.load("features.npz")
    x = arrays["x"].transpose(1, 0, 2).astype(np.float32)
    session = onnxruntime.InferenceSession("model.onnx")
    (logits,) = session.run(None, {"x": x, "lengths": arrays["lengths"]})
    expected = ANSWERS["features"]["predictions"].split()
    assert [["down", "up"][i] for i in logits.argmax(1)] == expected


def test_it_opens_from_python():
    model = SequenceModel.load_from_checkpoint(HERE / "abc.ckpt", weights_only=True)
    assert generate(model, "ab", 7, temperature=0) == "abcabcabc"


def test_its_training_file_is_known_without_a_fingerprint(command):
    shutil.copy("features.npz", "moved.npz")
    np.savez("features.npz", **{name: array[1:] for name, array in np.load("moved.npz").items()})
    shutil.copy("features.npz", "other.npz")
    validate = "validate", old("features"), "--data.path"
    assert "3 targets in the held-out part of moved.npz" in command(*validate, "moved.npz")
    assert "29 targets in other.npz" in command(*validate, "other.npz")
    with pytest.raises(SystemExit, match=r"features\.npz has changed"):
        command("fit", old("features"))


def test_a_test_file_with_the_same_tokens_is_scored_whole(command):
    Path("new.txt").write_text(Path("old.txt").read_text("utf-8") * 2, "utf-8")
    assert "1,320 targets in new.txt" in command(
        "test", old("characters"), "--data.test_path new.txt"
    )


@pytest.mark.parametrize("has_val_path", [False, True])
def test_a_run_from_python_resumes_though_it_has_no_settings(has_val_path):
    saved = torch.load(HERE / "features.ckpt")
    saved["rnn_layer"]["settings"] = {}
    if has_val_path:  # and so its scaling came from all the rows
        arrays = np.load("features.npz")
        steps = arrays["x"][np.arange(5) < arrays["lengths"][:, None]]
        saved["rnn_layer"]["task"]["coding"]["mean"] = steps.mean(0).tolist()
    torch.save(saved, "saved.ckpt")
    resuming = trainer(max_steps=6, callbacks=[Checkpoints()], enable_checkpointing=True)
    data = Arrays("features.npz", "features.npz" if has_val_path else None, batch_size=3)
    resuming.fit(SequenceModel(**saved["hyper_parameters"]), data, ckpt_path="saved.ckpt")
    assert resuming.global_step == 6


@pytest.mark.parametrize(("options", "is_kept"), [("", True), ("--data.seed 1", False)])
def test_its_best_checkpoint_counts_on_the_same_data(command, options, is_kept):
    saved = torch.load(HERE / "xor.ckpt")
    saved["callbacks"]["Checkpoints"]["best_loss"] = 0.0
    for name in "best", "last":
        torch.save(saved, f"{name}.ckpt")
    printed = command("fit --ckpt_path last.ckpt --monitor.every_n_steps 0", options)
    assert ("Best checkpoint: best.ckpt" in printed) == is_kept
