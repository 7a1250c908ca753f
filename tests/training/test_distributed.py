"""Two CPU processes on loopback, against one process on the same tokens."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.training.runs import SMALL_TEXT, checkpoint, save_series, scalars, weights

RECORDER = """
import torch
from pytorch_lightning import Callback

class Gradients(Callback):
    seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append([parameter.grad.clone() for parameter in module.parameters()])

    def on_train_end(self, trainer, module):
        torch.save(self.seen, f"gradients_{trainer.logger.version}_{trainer.global_rank}.pt")
        self.seen.clear()
"""
SHARED = (
    "--trainer.callbacks recorder.Gradients --trainer.accelerator cpu --trainer.precision 64-true"
)


@pytest.fixture(autouse=True)
def _recorder(tmp_path, monkeypatch):
    (tmp_path / "recorder.py").write_text(RECORDER)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def on_two_processes(loopback):
    def run(arguments):
        result = subprocess.run(
            [sys.executable, "-m", "rnn_layer", *arguments.split(), "--trainer.devices=2"],
            env=loopback, capture_output=True, text=True, timeout=300,
        )  # fmt: skip
        assert result.returncode == 0, result.stderr

    return run


def assert_same_gradients_and_validation(figures=("val/accuracy",)):
    for rank in 0, 1:
        assert_close(
            torch.load(f"gradients_1_{rank}.pt"),
            torch.load("gradients_0_0.pt"),
            rtol=1e-8,
            atol=1e-10,
        )
    for tag in "train/loss", "val/loss", *figures:
        assert scalars(tag, 1) == pytest.approx(scalars(tag, 0))


def test_ragged_batches_with_accumulation(command, on_two_processes):
    generator = np.random.default_rng(0)
    for name, count in ("train", 25), ("val", 7):  # the last batch leaves one rank without a row
        shape = count, 9
        np.savez(
            name,
            x=generator.normal(size=(*shape, 2)),
            y=generator.integers(3, size=shape),
            lengths=generator.integers(1, 10, count),
        )
    run = (
        "fit --data Arrays --data.path train.npz --data.val_path val.npz --model.hidden_size "
        f"8 --model.adversarial 0.1 --trainer.max_epochs 2 {SHARED}"
    )
    command(run, "--data.batch_size 12")
    on_two_processes(f"{run} --data.batch_size 3 --trainer.accumulate_grad_batches 2")
    assert_same_gradients_and_validation(["val/accuracy", "val/macro_f1"])


def test_a_forecast_of_several_numbers(command, on_two_processes):
    save_series("a.csv")  # 169 windows, so that the last batch leaves one rank without a row
    run = (
        "fit --data.path a.csv --data.target [x,y] --data.horizon 3 --data.window 11 "
        f"--model.hidden_size 8 --trainer.max_epochs 1 {SHARED}"
    )
    command(run, "--data.batch_size 56")
    on_two_processes(f"{run} --data.batch_size 28")
    assert_same_gradients_and_validation(["val/mae", "val/rmse/y"])


def test_each_rank_carries_and_resumes_its_own_streams(command, on_two_processes):
    run = f"fit {SMALL_TEXT} --data.window 50 --model.schedule constant {SHARED}"
    run += " --model.weight_dropout 0"
    command(run, "--trainer.max_steps 9")
    on_two_processes(f"{run} --data.batch_size 2 --trainer.max_steps 9")
    assert_same_gradients_and_validation()
    command(f"fit --ckpt_path {checkpoint(0)} --trainer.max_steps 12")
    on_two_processes(
        f"fit --ckpt_path {checkpoint(1)} --trainer.max_steps 12 --trainer.accelerator cpu"
    )
    assert_close(weights(3), weights(2), rtol=1e-8, atol=1e-10)
    assert len(list(Path("runs").glob("*/version_1/events.*"))) == 1
