"""Each shape of table, from `fit` to `predict`, Python and ONNX."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from rnn_layer.training import SequenceModel, Table
from tests.training.runs import (
    checkpoint,
    events,
    fitted,
    predictions,
    printed_figures,
    save_series,
    save_table,
    scalars,
    weights,
)

LAST = f"--ckpt_path {checkpoint()}"
FIT = "fit --data.path a.csv --model.hidden_size 16 --model.learning_rate 0.03"
QUIET = "--monitor.every_n_steps 0"


def exported(command):
    command("export", LAST)
    session = onnxruntime.InferenceSession("model.onnx")
    found = session.get_modelmeta().custom_metadata_map
    return session, {key: json.loads(value) for key, value in found.items() if "." not in key}


def test_texts_are_labelled_and_no_formula_is_written(command):
    names = [f"{a}{b}{end}" for a in "bdfgk" for b in "aeiou" for end in ("ski", "son")]
    save_table("a.csv", name=names, origin=["=pl", "-1.5"] * 25)
    options = "--data.text name --data.target origin --data.target_type labels"
    printed = command(FIT, QUIET, options, "--trainer.max_steps 40")
    assert "Inputs:     characters, from a vocabulary of 13, in 'name'" in printed
    assert scalars("val/macro_f1") == [1]

    texts = ["=1+ski", "@bason", "ba, ski"]
    save_table("new.csv", name=texts)
    assert command("predict", LAST, "--data.path new.csv") == "Wrote predictions.csv\n"
    found, model = predictions(), SequenceModel.load_from_checkpoint(checkpoint())
    assert list(found) == ["name", "prediction", "probability"]
    assert found["name"] == ["'=1+ski", "'@bason", "ba, ski"]
    assert found["prediction"] == ["'=pl", "-1.5", "'=pl"]
    assert (model.predict(texts), model.predict("kuson")) == (["=pl", "-1.5", "=pl"], "-1.5")

    session, metadata = exported(command)
    ids = [[metadata["vocabulary"].index(c) if c.isalpha() else 0 for c in t] for t in texts[:2]]
    (logits,) = session.run(None, {"x": np.array(ids).T, "lengths": np.array([6, 6])})
    expected = torch.from_numpy(logits).softmax(1).numpy()
    command("predict", LAST, "--data.path new.csv --probabilities")
    each = np.array([predictions()[f"probability_{x}"] for x in metadata["labels"]], float).T
    assert_close(each[:2], expected.astype(float), rtol=1e-3, atol=1e-6)
    assert_close(each, np.array(model.predict(texts, probabilities=True)), rtol=1e-5, atol=0)
    assert each.max(1).tolist() == list(map(float, found["probability"]))


def test_sentences_are_read_by_words():
    texts = [f"This film {i} was {word}!" for i in range(20) for word in ("Good", "bad")]
    save_table("a.csv", text=texts, mood=["up", "down"] * 20)
    model = fitted(Table("a.csv", text="text", target="mood"), 30)
    known = set(model.task.inputs.tokens)
    assert model.task.inputs.unit == "words"
    assert {"good", "bad", "!"} < known
    assert model.predict(["that film 3 was GOOD!", "this film 99 was bad !"]) == ["up", "down"]


def test_sequences_get_a_label_each_or_one_for_each_step(command):
    x = np.random.default_rng(0).normal(size=(40, 3)) + np.resize([5, -5], (40, 1))
    columns = {"id": np.repeat([f"s{i}" for i in range(40)], 3), "t": [30, 10, 20] * 40}
    save_table("a.csv", **columns, x=x.ravel(), y=np.resize([7, 8], 40).repeat(3))
    options = "--data.sequence id --data.time t --data.target y --trainer.max_steps 30"
    assert "one of 2 labels for each sequence: 7, 8" in command(FIT, QUIET, options)
    command("predict", LAST, "--data.path a.csv")
    assert predictions()["id"] == [f"s{i}" for i in range(40)]
    assert predictions()["prediction"] == ["7", "8"] * 20

    save_table("a.csv", **columns, x=x.ravel(), y=2 * x.ravel())
    assert "a number for each step: 'y'" in command(FIT, QUIET, options)
    command(f"predict --ckpt_path {checkpoint(1)} --data.path a.csv --output out.tsv")
    found, model = predictions("out.tsv"), SequenceModel.load_from_checkpoint(checkpoint(1))
    assert (found["id"][2:4], found["t"][:4]) == (["s0", "s1"], ["10", "20", "30", "10"])
    expected = np.ravel(model.predict(x[:, [1, 2, 0], None]))
    assert_close(np.array(found["prediction"], float), expected, rtol=0, atol=1e-4)
    assert abs(expected - 2 * x[:, [1, 2, 0]].ravel()).mean() < 2


def test_a_forecast_from_fit_to_export(command):
    y, x = save_series("a.csv")
    options = "--data.target y --data.horizon 2 --data.time day --data.window 8"
    printed = command(FIT, options, "--trainer.max_steps 150 --monitor.every_n_steps 100")
    assert "a number for each of the next 2 rows: 'y'" in printed
    assert any(tag.endswith("memory_horizon") for tag in events().Tags()["scalars"])

    model, rows = SequenceModel.load_from_checkpoint(checkpoint()), np.stack([x, y], 1)
    forecasts = np.array(model.predict([rows[:stop] for stop in range(8, 201)]))
    errors = np.r_[forecasts[-21:-1, 0] - y[180:], forecasts[-21:-2, 1] - y[181:]]
    naive = np.r_[y[180:] - y[179:-1], y[181:] - y[179:-2]]
    assert scalars("val/mae")[-1:] == pytest.approx([abs(errors).mean()], 1e-3)
    assert scalars("val/rmse")[-1:] == pytest.approx([np.sqrt((errors**2).mean())], 1e-3)
    assert abs(errors).mean() < 0.3 * abs(naive).mean()  # though the series has left its range
    baseline = next(line for line in printed.splitlines() if "baseline: the last value" in line)
    assert float(baseline.split()[-2]) == pytest.approx(abs(naive).mean(), abs=1e-4)

    command("predict", LAST, "--data.path a.csv")
    found = predictions()
    assert found["day"][-3:] == ["2024-07-18", "2024-07-19", "2024-07-20"]
    assert (found["rows_ahead"][-3:], found["prediction"][:8]) == (["1", "1", "2"], [""] * 8)
    written = np.array(found["prediction"][8:], float)
    assert_close(written, np.r_[forecasts[:, 0], forecasts[-1, 1]], rtol=0, atol=1e-3)

    session, metadata = exported(command)
    assert (metadata["columns"]["window"], metadata["horizon"]) == (8, 2)
    padded = np.stack([rows[-10:], np.r_[rows[-8:], np.zeros((2, 2))]], 1).astype(np.float32)
    (values,) = session.run(["values"], {"x": padded, "lengths": np.array([8, 8])})
    assert_close(values[..., 0].T.astype(float), forecasts[[-3, -1]], rtol=0, atol=1e-2)


@pytest.mark.parametrize("horizon", [None, 3])
def test_a_later_row_changes_no_earlier_forecast(command, horizon):
    y, x = save_series("a.csv")
    options = f"--data.horizon {horizon}" if horizon else ""
    command(FIT, QUIET, options, "--data.target y --data.fill true --trainer.max_steps 3")
    y[148:150] = x[148:150] = np.nan  # a gap, which the changed row must not fill
    answers = []
    for change in 0, 500:
        y[150] += change
        x[150] += change
        save_table("new.csv", y=y, x=x)
        command("predict", LAST, "--data.path new.csv")
        answers.append(predictions()["prediction"])
    first = 151 if horizon else 150  # a forecast of a row does not read that row
    assert answers[0][:first] == answers[1][:first]
    assert answers[0][first] != answers[1][first]


@pytest.mark.parametrize("horizon", [None, 3])
def test_the_last_tenth_has_no_part_in_training(horizon):
    y, x = save_series("a.csv")
    save_table("b.csv", x=np.r_[x[:180], -x[180:]], y=np.r_[y[:180], 0.5 - y[180:]])
    first, second = (
        fitted(Table(name, target="y", horizon=horizon, window=8), 12)
        for name in ("a.csv", "b.csv")
    )
    assert first.task == second.task
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.evaluation.targets == (20 + 19 + 18 if horizon else 20)


def test_a_long_series_is_scored_as_one_stream(command, monkeypatch):
    monkeypatch.setattr("rnn_layer.training.data.tables.table.SCORED_STEPS", 7)
    _, x = save_series("a.csv")
    save_table("a.csv", x=x, low=np.where(np.arange(200) % 3, x - 1, np.nan), high=10 * x)
    options = "--data.target [low,high] --data.window 8 --trainer.max_steps 60"
    assert "2 numbers for each step: 'low', 'high'" in command(FIT, QUIET, options)
    model = SequenceModel.load_from_checkpoint(checkpoint())
    errors = abs(np.array(model.predict(x[172:]))[8:] - np.stack([x - 1, 10 * x], 1)[180:])
    low, high = errors[np.arange(180, 200) % 3 > 0, 0], errors[:, 1]
    printed = command("validate", LAST)
    expected = {"mae/low": low.mean(), "mae/high": high.mean(), "mae": np.r_[low, high].mean()}
    for name, value in expected.items():
        assert printed_figures(printed)[f"val/{name}"] == pytest.approx(value, 1e-3)
    by_mean = abs(10 * x[180:] - 10 * x[:180].mean()).mean()
    assert f"val/mae/high {by_mean:.4f}" in printed.partition("Baseline, the mean")[2]
    assert high.mean() < 0.2 * by_mean


def test_labels_can_be_forecast():
    save_table("a.csv", sky=["sun", "sun", "rain", "fog"] * 30)
    model = fitted(Table("a.csv", target="sky", horizon=3, window=4), 40)
    assert model.evaluation.figures["accuracy"] == 1
    assert model.predict(["rain", "fog", "sun", "sun"]) == ["rain", "fog", "sun"]


@pytest.mark.parametrize("shape", ["--data.horizon 2", "--data.window 8 --data.batch_size 4"])
def test_resuming_is_exact(command, shape):
    save_series("a.csv")
    run = FIT, QUIET, shape, "--data.target y --model.schedule constant --model.noise_std 0.1"
    command(*run, "--trainer.max_steps 9")
    command(*run, "--trainer.max_steps 4")
    command(f"fit --ckpt_path {checkpoint(1)} --trainer.max_steps 9")
    assert_close(weights(2), weights(0), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "needs --data.target"),
        ({"horizon": 150}, "too few for a window of 45 and a horizon of 150"),
        ({"horizon": 1, "val_path": "short.csv"}, "has 2 rows, but a forecast reads the 50 before"),
        ({"horizon": 1, "sequence": "x"}, "for one long series"),
        ({"bidirectional": True}, "would read the future"),
    ],
)
def test_refusals(options, message):
    save_series("a.csv")
    Path("short.csv").write_text("x,y\n1,2\n3,4\n")
    model = {"bidirectional": options.pop("bidirectional", False)}
    with pytest.raises(ValueError, match=message):
        fitted(Table("a.csv", **{"target": "y"} | options), 1, **model)
