import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from torch.testing import assert_close

from rnn_layer import ElmanNetwork
from rnn_layer.training import Checkpoints
from tests.training.runs import (
    SMALL_ARRAYS,
    SMALL_TEXT,
    TAGGED,
    checkpoint,
    folder,
    save_arrays,
    scalars,
    weights,
)

RANDOM = "--model.weight_dropout 0.2 --model.noise_std 0.1 --monitor.every_n_steps 0"
TWELVE_WINDOWS = f"{SMALL_TEXT} --data.window 70"
SWA = "pytorch_lightning.callbacks.StochasticWeightAveraging"
RUNS = {
    "steps": f"{TWELVE_WINDOWS} --trainer.max_steps 27 --trainer.val_check_interval 4",
    "epochs": f"{TWELVE_WINDOWS} --trainer.max_epochs 3",
    "early stopping": (
        f"{TWELVE_WINDOWS} --trainer.max_epochs 3 --trainer.callbacks EarlyStopping "
        "--trainer.callbacks.monitor val/loss"
    ),
    "accumulation": (
        f"{TWELVE_WINDOWS} --trainer.max_steps 14 --trainer.accumulate_grad_batches 5 "
        "--trainer.val_check_interval 4"
    ),
    "float64 and averaging": (
        f"{TWELVE_WINDOWS} --trainer.max_steps 20 --trainer.precision 64-true "
        "--trainer.callbacks EMAWeightAveraging --trainer.callbacks.decay 0.9"
    ),
    "sentences": (
        "--data Conllu --data.path a.conllu --data.batch_size 7 --model.hidden_size 8 "
        "--model.dropout 0.2 --model.adversarial 0.1 --trainer.max_epochs 4"
    ),
}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("run", RUNS)
def test_every_checkpoint_resumes_to_the_same_bits(command, run, monkeypatch):
    Path("a.conllu").write_text(TAGGED, "utf-8")
    copies, replace = [], Path.replace

    def keep_a_copy(partial, path):
        if path.name == "last.ckpt":
            copies.append(partial.read_bytes())
        return replace(partial, path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", keep_a_copy)
        command("fit", RUNS[run], RANDOM, "--checkpoints.every_n_steps 3")
    assert len(copies) > 5
    for version, saved in enumerate(copies[:-1][:7], 1):
        Path("saved.ckpt").write_bytes(saved)
        command("fit --ckpt_path saved.ckpt --monitor.every_n_steps 0")
        assert_close(weights(version), weights(), rtol=0, atol=0)


def test_a_finished_run_can_be_extended(command):
    constant = f"fit {TWELVE_WINDOWS} {RANDOM} --model.schedule constant"
    command(constant, "--trainer.max_steps 9")
    command(constant, "--trainer.max_steps 5")
    command(f"fit --ckpt_path {checkpoint(1)} --trainer.max_steps 9")
    assert_close(weights(2), weights(), rtol=0, atol=0)


def test_resuming_with_another_batch_size(command):
    command("fit", SMALL_TEXT, "--trainer.max_steps 2")
    command(f"fit --ckpt_path {checkpoint()} --trainer.max_steps 4 --data.batch_size 3")
    assert torch.load(checkpoint(1), weights_only=True)["rnn_layer"]["ranks"][0]["state"].shape == (
        3,
        24,
    )


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint(command, monkeypatch):
    save = pl.Trainer.save_checkpoint

    def die_half_way(trainer, path, **options):
        save(trainer, path, **options)
        if trainer.global_step == 4:
            os.truncate(path, 100)
            raise Killed

    monkeypatch.setattr(pl.Trainer, "save_checkpoint", die_half_way)
    with pytest.raises(Killed):
        command("fit", SMALL_TEXT, "--checkpoints.every_n_steps 2")
    assert torch.load(checkpoint(), weights_only=True)["global_step"] == 2


def test_a_process_that_is_really_killed(command):
    arguments = f"fit {SMALL_TEXT} {RANDOM} --trainer.max_steps 600 --checkpoints.every_n_steps 7"
    with subprocess.Popen(
        [sys.executable, "-m", "rnn_layer", *arguments.split()], stdout=subprocess.DEVNULL
    ) as process:
        while not checkpoint().exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert torch.load(checkpoint(), weights_only=True)["global_step"] < 600
    command(f"fit --ckpt_path {checkpoint()}")
    command(arguments, "--checkpoints.every_n_steps 600")
    assert_close(weights(1), weights(2), rtol=0, atol=0)


def test_divergence_stops_and_keeps_the_last_good_checkpoint(command):
    with pytest.raises(
        SystemExit, match=f"diverged at step .* last good checkpoint is {checkpoint()}"
    ):
        command(
            "fit",
            SMALL_TEXT,
            "--model.nonlinearity identity --model.learning_rate 30 --checkpoints.every_n_steps 1",
        )
    assert all(weight.isfinite().all() for weight in weights().values())


def test_a_passing_spike_neither_stops_the_run_nor_is_saved(command, monkeypatch):
    loss, calls, saved = ElmanNetwork.forward, itertools.count(1), []

    def spiking(net, x, targets=None, **options):
        result, state = loss(net, x, targets, **options)
        return result * 1e9 if targets is not None and next(calls) in (2, 3) else result, state

    monkeypatch.setattr(ElmanNetwork, "forward", spiking)
    monkeypatch.setattr(
        Checkpoints, "_save", lambda _, trainer, *__: saved.append(trainer.global_step)
    )
    command("fit", SMALL_TEXT, "--trainer.max_steps 5 --checkpoints.every_n_steps 1")
    assert set(saved) == {1, 4, 5}


def test_runs_without_a_logger_do_not_overwrite_each_other(command):
    for _ in range(2):
        command("fit", SMALL_TEXT, "--trainer.max_steps 1 --trainer.logger false")
    assert len(list(Path("runs").glob("*/last.ckpt"))) == 2


@pytest.mark.parametrize(
    ("limit", "more"),
    [
        ("--trainer.max_steps 3", "--trainer.max_steps 6"),
        ("--trainer.max_epochs 1", "--trainer.max_epochs 2"),
    ],
)
def test_a_finished_run_says_how_to_go_on(command, limit, more):
    command("fit", TWELVE_WINDOWS, RANDOM, limit)
    with pytest.raises(SystemExit, match=f"nothing to do: .* {more}$") as refusal:
        command(f"fit --ckpt_path {checkpoint()}")
    assert not folder(1).exists()
    words = shlex.split(str(refusal.value).rpartition(": ")[2])
    command(words[words.index("fit") :])
    assert torch.load(checkpoint(1))["global_step"] == 2 * torch.load(checkpoint())["global_step"]


def test_resuming_repeats_the_options(command):
    options = (
        "--trainer.accelerator auto --trainer.num_sanity_val_steps 0 --monitor.every_n_steps 3 "
        "--checkpoints.every_n_steps 7 --trainer.logger CSVLogger --trainer.logger.save_dir runs "
        "--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor val/loss"
    )
    command("fit", SMALL_TEXT, options, "--trainer.max_steps 2")
    command(f"fit --ckpt_path {checkpoint()} --trainer.max_steps 4")
    command(f"fit --ckpt_path {checkpoint(1)} --trainer.max_steps 6", options)
    first, *resumed = (yaml.safe_load((folder(i) / "config.yaml").read_text()) for i in range(3))
    for config in resumed:
        assert config["monitor"] == {"every_n_steps": 3}
        assert config["checkpoints"] == {"every_n_steps": 7}
        assert config["trainer"]["logger"]["class_path"].endswith("CSVLogger")
        for name in "accelerator", "num_sanity_val_steps", "callbacks":
            assert config["trainer"][name] == first["trainer"][name]


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": [{"class_path": "planted.Class"}]},
        {"callbacks": "planted.Class"},
        {"accelerator": '{"class_path": "planted.Class"}'},
        {"logger.class_path": "planted.Class"},
        {"callbacks": {"class_path": SWA, "init_args": {"swa_lrs": 0.1, "avg_fn": "planted.f"}}},
    ],
)
def test_a_checkpoint_cannot_choose_code_to_run(command, monkeypatch, tmp_path, caplog, options):
    Path("planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    command("fit", SMALL_TEXT, RANDOM, "--trainer.max_steps 1")
    saved = torch.load(checkpoint())
    saved["rnn_layer"]["settings"]["trainer"] |= options
    torch.save(saved, checkpoint())
    command(f"fit --ckpt_path {checkpoint()} --trainer.max_steps 2")
    assert not Path("ran").exists()
    assert "planted" in caplog.text


def best_of(printed):
    return Path(re.search("Best checkpoint: (.*)", printed)[1]).resolve()


def test_the_best_checkpoint_is_never_another_runs(command):
    arrays = save_arrays("a.npz")
    save_arrays("b.npz", y=1 - arrays["y"])
    run = f"fit {SMALL_ARRAYS} --data.val_path b.npz --model.learning_rate 0.05"
    command(run, "--trainer.max_steps 5")  # from here on, training can only raise val/loss
    shutil.copy(checkpoint(), "saved.ckpt")
    resume = "fit --ckpt_path saved.ckpt --trainer.max_steps 30"
    assert best_of(command(resume)) == checkpoint(0, "best").resolve()

    save_arrays("c.npz", 30, y=1 - arrays["y"][:30])
    assert best_of(command(resume, "--data.val_path c.npz")) == checkpoint(2, "best").resolve()
    assert scalars("val/loss", 2) > scalars("val/loss", 0)

    shutil.copy(checkpoint(2, "best"), checkpoint(0, "best"))
    assert best_of(command(resume)) == checkpoint(3, "best").resolve()
