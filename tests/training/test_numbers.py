"""Numeric targets in an archive, and the figures of numbers and labels."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchmetrics.functional.classification import multiclass_f1_score

from rnn_layer.training import Arrays, SequenceModel
from rnn_layer.training.scores import IGNORED, LabelScores
from tests.training.runs import SMALL_ARRAYS, checkpoint, fitted, save_arrays


@pytest.mark.parametrize(
    ("of_x", "options"),
    [
        (lambda x: x[:, -1, 0], {}),
        (lambda x: x[:, -1], {"dropout": 0.01}),
        (lambda x: x[..., 0], {"bidirectional": True}),
        (lambda x: x, {"segment": 3}),
    ],
    ids=["(N,)", "(N, C)", "(N, T)", "(N, T, C)"],
)
def test_numbers_are_learnt_and_scored_in_their_own_units(of_x, options):
    x, new = save_arrays("a.npz", 200)["x"], save_arrays("val.npz", 30, seed=1)["x"]
    y, wanted = 1e9 + 50 * of_x(x), 1e9 + 50 * of_x(new)
    y[::7] = wanted[::7] = np.nan
    save_arrays("a.npz", 200, y=y)
    save_arrays("val.npz", 30, seed=1, y=wanted)
    model = fitted(Arrays("a.npz", "val.npz"), 80, **options)
    errors, figures = np.array(model.predict(new)) - wanted, model.evaluation.figures
    assert figures["mae"] == pytest.approx(np.nanmean(abs(errors)), 1e-3)
    assert figures["rmse"] == pytest.approx(np.sqrt(np.nanmean(errors**2)), 1e-3)
    assert figures["mae"] < 10  # the mean's is 40


def test_the_loss_is_the_mean_squared_error_of_the_scaled_targets():
    lengths = np.arange(60) % 4 + 1
    x = save_arrays("a.npz")["x"]
    y = np.where(x[..., 1] > 1, np.nan, 3 * x[..., 0] + 5)
    save_arrays("a.npz", y=y, lengths=lengths)
    model = fitted(Arrays("a.npz", "a.npz", batch_size=60), 1, learning_rate=0.0)
    real = y[np.arange(4) < lengths[:, None]]
    answers = np.concatenate(model.predict([row[:n] for row, n in zip(x, lengths, strict=True)]))
    expected = np.nanmean((answers - real) ** 2) / np.nanvar(real)
    assert (model.step_loss, model.evaluation.figures["loss"]) == pytest.approx(
        [expected] * 2, 1e-5
    )


def test_whole_numbers_on_request(command):
    x = save_arrays("a.npz", y=np.arange(120).reshape(60, 2))["x"]
    printed = command("fit", SMALL_ARRAYS, "--data.target_type numbers --trainer.max_steps 2")
    assert "Targets:    2 numbers for each sequence" in printed
    predict = f"predict --ckpt_path {checkpoint()} --data.path a.npz"
    command(predict)
    outputs, _ = SequenceModel.load_from_checkpoint(checkpoint())(x.transpose(1, 0, 2))
    assert_close(torch.from_numpy(np.loadtxt("predictions.tsv")), outputs, rtol=1e-5, atol=0)
    with pytest.raises(SystemExit, match="numbers, which have no probabilities"):
        command(predict, "--probabilities")


def test_macro_f1_is_that_of_torchmetrics():
    logits, targets = torch.randn(5, 8, 6), torch.randint(4, (5, 8))
    logits[..., 5], targets[0] = -9, IGNORED  # class 4 is only predicted, and class 5 never comes
    scores = LabelScores(6, torch.device("cpu"), False)
    for part in slice(2), slice(2, None):
        scores.update(logits[part], targets[part])
    expected = multiclass_f1_score(logits.argmax(2), targets, 6, ignore_index=IGNORED)
    assert scores.compute().figures["macro_f1"] == pytest.approx(expected.item())
