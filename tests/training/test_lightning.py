"""Lightning's stock tools, each of which must change what it is meant to."""

import csv
import math
from pathlib import Path

import fsspec
import lightning_fabric
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import MPSAccelerator
from pytorch_lightning.callbacks import EMAWeightAveraging, LambdaCallback, LearningRateFinder
from pytorch_lightning.tuner import Tuner
from torch.testing import assert_close

from rnn_layer.training import SequenceModel, Text
from tests.training.runs import (
    SMALL_ARRAYS,
    SMALL_TEXT,
    checkpoint,
    folder,
    printed_figures,
    save_arrays,
    scalars,
    trainer,
    weights,
)

QUICK = f"fit {SMALL_TEXT} --monitor.every_n_steps 0"


def text():
    return Text("text.txt", window=8, batch_size=4)


def one_cycle(peak, steps):
    shares = [(step + 0.5) / steps for step in range(steps)]
    return [
        peak * (10 * s if s < 0.1 else math.cos(math.pi / 2 * (s - 0.1) / 0.9) ** 2) for s in shares
    ]


def linear(peak, steps):
    return list(np.interp(np.arange(steps) + 0.5, [0, steps / 10, steps], [0, peak, 0]))


def callback(name, **options):
    given = [f"--trainer.callbacks.{option} {value}" for option, value in options.items()]
    return " ".join([f"--trainer.callbacks {name}", *given])


@pytest.fixture
def rates(monkeypatch):
    """The rate of every optimiser step."""
    seen = []
    monkeypatch.setattr(
        SequenceModel,
        "on_before_optimizer_step",
        lambda _, optimizer: seen.append(optimizer.param_groups[0]["lr"]),
    )
    return seen


@pytest.mark.parametrize("schedule", ["one cycle", "constant"])
def test_the_rate_finder_tries_its_rates_and_training_uses_its_answer(rates, schedule):
    model, tuned = SequenceModel(16, nonlinearity="relu", schedule=schedule), trainer(max_steps=20)
    found = Tuner(tuned).lr_find(model, text(), min_lr=1e-4, max_lr=1e6, num_training=60)
    assert rates == found.results["lr"]
    assert rates[0] == 1e-4
    assert len(rates) < 60  # it stopped by itself, at a rate that diverges
    assert model.hparams.learning_rate == found.suggestion() != 0.015
    rates.clear()
    tuned.fit(model, text())
    peak = found.suggestion()
    assert rates == pytest.approx(one_cycle(peak, 20) if schedule == "one cycle" else [peak] * 20)


def test_the_rate_finder_as_a_callback(rates):
    finder = LearningRateFinder(1e-4, 1, num_training_steps=30, early_stop_threshold=None)
    trainer(max_steps=20, callbacks=[finder]).fit(SequenceModel(16), text())
    assert rates[30:] == pytest.approx(linear(finder.optimal_lr.suggestion(), 20))


def test_training_follows_the_batch_size_finder(command):
    command(
        QUICK,
        callback("BatchSizeFinder", max_trials=2, margin=0),
        "--trainer.max_steps 9 --data.batch_size 3",
    )
    saved = torch.load(checkpoint())
    assert saved["global_step"] == 9
    assert saved["rnn_layer"]["ranks"][0]["state"].shape == (4, 24)


def test_overfitting_repeats_the_same_batches():
    seen = []
    keeper = LambdaCallback(on_train_batch_start=lambda *given: seen.append(given[2].x.tolist()))
    trainer(max_steps=4, overfit_batches=2, callbacks=[keeper]).fit(SequenceModel(4), text())
    assert seen[:2] == seen[2:]


def test_the_rate_monitor_sees_the_curve(command):
    command(
        QUICK,
        callback("LearningRateMonitor"),
        "--trainer.max_steps 30 --trainer.log_every_n_steps 1",
    )
    assert scalars("lr-Muon/pg1") == pytest.approx(linear(0.015, 30))
    assert scalars("train/learning_rate") == pytest.approx(linear(0.015, 30))


def test_a_longer_run_stretches_the_curve_from_where_it_resumes(command, rates):
    command(QUICK, "--trainer.max_steps 10")
    command(f"fit --ckpt_path {checkpoint()} --trainer.max_steps 30")
    assert rates == pytest.approx(linear(0.015, 10) + linear(0.015, 30)[10:])


@pytest.mark.parametrize(
    "length",
    ["--trainer.val_check_interval 2", "--trainer.max_epochs 500"],
    ids=["steps", "epochs"],
)
def test_early_stopping(command, length):
    save_arrays("a.npz", y=torch.randint(2, (60,)))
    stopper = callback("EarlyStopping", monitor="val/loss", patience=3)
    printed = command("fit", SMALL_ARRAYS, "--model.learning_rate 0.5", length, stopper)
    losses = scalars("val/loss")
    assert losses.index(min(losses)) == len(losses) - 4
    assert "Stopped early" in printed
    best = printed_figures(command(f"validate --ckpt_path {checkpoint(name='best')}"))
    assert best["val/loss"] == min(losses)


def test_early_stopping_survives_resuming(command):
    save_arrays("a.npz", y=torch.randint(2, (60,)))
    stopper = callback("EarlyStopping", monitor="val/loss", patience=5)
    run = f"fit {SMALL_ARRAYS} {stopper} --model.learning_rate 0.5 --model.schedule constant"
    command(run, "--trainer.max_epochs 500")
    command(run, "--trainer.max_epochs 3")
    command(f"fit --ckpt_path {checkpoint(1)} --trainer.max_epochs 500")
    assert scalars("val/loss", 1) + scalars("val/loss", 2) == scalars("val/loss", 0)


def history(hook):
    """A callback that keeps the recurrent weights at each call of a hook, and what it kept."""
    kept = []

    def keep(_, module, *__):
        kept.append(module.network.weight_hh.detach().clone())

    return LambdaCallback(**{hook: keep}), kept


def test_exponential_averaging():
    model, (keeper, steps) = SequenceModel(hidden_size=8), history("on_train_batch_end")
    trainer(max_steps=6, callbacks=[keeper, EMAWeightAveraging(decay=0.75)]).fit(model, text())
    average = steps[0]
    for step in steps[1:]:
        average = 0.75 * average + 0.25 * step
    assert_close(model.network.weight_hh, average)
    assert (average - steps[-1]).abs().max() > 1e-3


def test_checkpoints_hold_the_exponential_average_that_was_validated(command):
    command(QUICK, "--trainer.max_steps 6")
    command(QUICK, "--trainer.max_steps 6", callback("EMAWeightAveraging", decay=0.75))
    assert_close(torch.load(checkpoint(1))["current_model_state"], weights(0), rtol=0, atol=0)
    again = printed_figures(command(f"validate --ckpt_path {checkpoint(1)}"))["val/loss"]
    assert again == scalars("val/loss", 1)[0] != scalars("val/loss", 0)[0]


def test_stochastic_averaging(command, monkeypatch, rates):
    epochs = []
    monkeypatch.setattr(
        SequenceModel,
        "on_train_epoch_start",
        lambda model: epochs.append(model.network.weight_hh.detach().clone()),
    )
    averaging = callback(
        "StochasticWeightAveraging", swa_lrs=0.02, swa_epoch_start=3, annealing_epochs=1
    )
    command(QUICK, "--trainer.max_epochs 5 --trainer.limit_train_batches 3", averaging)
    assert_close(weights()["network.weight_hh"], torch.stack(epochs[2:]).mean(0))
    assert rates[-3:] == pytest.approx([0.02] * 3)


def test_model_checkpoint(command):
    saver = callback(
        "ModelCheckpoint", monitor="val/accuracy", mode="max", save_top_k=2, dirpath="top"
    )
    command(QUICK, "--trainer.max_steps 20 --trainer.val_check_interval 4", saver)
    kept = [command(f"validate --ckpt_path {path}") for path in Path("top").iterdir()]
    accuracies = sorted(printed_figures(printed)["val/accuracy"] for printed in kept)
    assert accuracies == sorted(scalars("val/accuracy"))[-2:]
    assert checkpoint().exists()


def test_a_link_of_model_checkpoints_is_not_written_through(command):
    saver = callback("ModelCheckpoint", save_last="link", every_n_train_steps=2, save_top_k=-1)
    command(QUICK, "--trainer.max_steps 3", saver)
    assert torch.load(checkpoint(name="epoch=0-step=2"))["global_step"] == 2
    assert torch.load(checkpoint())["global_step"] == 3


def test_csv_logger(command):
    run = f"fit {SMALL_TEXT} --trainer.max_steps 6 --trainer.log_every_n_steps 2"
    command(run)
    command(run, "--trainer.logger CSVLogger --trainer.logger.save_dir runs")
    with (folder(1) / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for tag in "train/loss", "val/loss", "val/accuracy", "bptt/gradient_norm_before_clipping":
        assert [float(row[tag]) for row in rows if row[tag]] == pytest.approx(scalars(tag))
    assert_close(weights(1), weights(0), rtol=0, atol=0)


def test_checkpoints_go_where_the_logs_go(command, tmp_path):
    root = f"memory://{tmp_path.name}"
    command(QUICK, f"--trainer.max_steps 2 --trainer.default_root_dir {root}")
    last = f"{root}/lightning_logs/version_0/checkpoints/last.ckpt"
    command(f"fit --ckpt_path {last} --trainer.max_steps 4")
    assert len(command(f"sample --ckpt_path {last.replace('version_0', 'version_1')}")) == 501
    assert fsspec.filesystem("memory").glob(f"{root}/lightning_logs/version_1/events.*")
    assert [path.name for path in Path().iterdir()] == ["text.txt"]


def test_the_default_is_the_cpu_where_lightning_would_pick_mps(command, monkeypatch):
    for accelerator in MPSAccelerator, lightning_fabric.accelerators.MPSAccelerator:
        monkeypatch.setattr(accelerator, "is_available", staticmethod(lambda: True))
    assert isinstance(pl.Trainer(logger=False).accelerator, MPSAccelerator)
    assert "weights, on cpu" in command(QUICK, "--trainer.max_steps 1")


def test_clipping_on_a_device_without_foreach(command, monkeypatch):
    clipped = f"{QUICK} --trainer.max_steps 3 --trainer.gradient_clip_val"
    command(clipped, "1e-9")
    for name in "_has_foreach_support", "_device_has_foreach_support":
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_: False)
    command(clipped, "1e-9")
    command(clipped, "0")
    assert_close(weights(1), weights(0))
    assert (weights(2)["network.weight_hh"] - weights(0)["network.weight_hh"]).abs().max() > 1e-3
