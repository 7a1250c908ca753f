"""What the command says: help, mistakes, limits, and the account of a run."""

import collections
import importlib.metadata
import io
import math
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from rnn_layer.training import cli
from tests.training.runs import (
    SMALL_ARRAYS,
    SMALL_TEXT,
    TAGGED,
    checkpoint,
    save_arrays,
    scalars,
)

HELP_ALONE = """
import contextlib, sys
from rnn_layer.training import cli
for sys.argv[1:] in ["--help"], ["--version"], ["smaple"]:
    with contextlib.suppress(SystemExit):
        cli.main()
assert not [name for name in sys.modules if "lightning" in name]
"""


def test_help_and_version_load_no_lightning():
    printed = subprocess.check_output([sys.executable, "-c", HELP_ALONE], text=True)
    commands = ["fit", "validate", "test", "predict", "sample", "export"]
    assert re.findall(r"^  (\w+)  ", printed, re.M) == commands
    assert printed.endswith(f"rnn-layer {importlib.metadata.version('rnn-layer')}\n")


@pytest.mark.parametrize("name", ["fit", "validate", "test", "predict"])
def test_help_begins_with_the_common_options(command, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        command(name, "--help")
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("  --data.path FILE") for line in lines[:8])
    assert any("--trainer.max_time" in line for line in lines[20:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("smaple", "there is no command 'smaple': did you mean sample?"),
        ("fit --model.hiden_size 8", "--model.hiden_size: did you mean --model.hidden_size?"),
        ("fit --hidden_size=8", "did you mean --model.hidden_size?"),
        ("fit --config typo.yaml", "did you mean --trainer.max_steps?"),
        ("fit --data.pth a.txt", "Text has no option --data.pth: did you mean --data.path?"),
        ("fit --data.path a.conllu --data.colum xpos", "did you mean --data.column?"),
        ("fit --data Txet", "there is no data source 'Txet': did you mean Text?"),
        ("fit --data.window abc", "--data.window: Expected a <class 'int'>. Got value: abc"),
        ("sample --ckpt a", "did you mean --ckpt_path?"),
        ("fit --output a.tsv", "fit writes no --output; predict does"),
    ],
)
def test_a_mistake_gets_one_line(command, capsys, arguments, message):
    Path("typo.yaml").write_text("trainer:\n  max_step: 3\n")
    with pytest.raises(SystemExit, match="2"):
        command(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(message)


@pytest.mark.parametrize(
    "arguments",
    [
        "--data TemporalOrder --data.length 1000000000000",
        "--data CopyMemory --data.delay 1000000000000",
        "--data DelayedDecision --data.stimulus 1000000000000",
        "--data Reber --data.batch_size 1000000000000",
        "--data Reber --model.hidden_size 1000000000",
        "--data Reber --model.num_layers 1000000000000",
        "--data.path claims.npz",
    ],
)
def test_sizes_past_the_limit_are_refused(command, arguments):
    with zipfile.ZipFile("claims.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(SystemExit, match=r"would take [\d,]+ MB, but the limit is this machine's"):
        command("fit", arguments)


def test_states_past_the_limit_point_to_segment(command, monkeypatch):
    monkeypatch.setattr("rnn_layer.training.model.memory", lambda: 3000)
    run = f"fit {SMALL_TEXT} --trainer.max_steps 1"
    with pytest.raises(SystemExit, match=r"4 sequences of 8 steps .* give --model.segment"):
        command(run)
    assert "Last checkpoint" in command(run, "--model.segment 2")


@pytest.mark.parametrize("given", ["--data.path a.CONLLU", "--data.path=a.CONLLU", "-c a.yaml"])
def test_the_suffix_picks_the_source(command, given):
    Path("a.CONLLU").write_text(TAGGED, "utf-8")
    Path("a.yaml").write_text("data:\n  init_args:\n    path: a.CONLLU\n")
    run = f"fit {given} --model.hidden_size 4 --trainer.max_steps 1 --monitor.every_n_steps 0"
    assert command(run, "--data.word_dropout 0").startswith("Source:     Conllu\n")
    assert command(run, "--data Text --data.batch_size 2").startswith("Source:     Text\n")


def test_limits_that_allow_no_step_are_an_error(command):
    with pytest.raises(SystemExit, match="nothing to do"):
        command("fit", SMALL_TEXT, "--trainer.max_time 00:00:00:00")


def test_fit_says_what_it_read_and_how_a_baseline_does(command):
    y = np.repeat(["ant", "bee"], [40, 20])
    save_arrays("a.npz", x=np.ones((60, 3, 50)), y=y)  # channels and steps are swapped
    lines = command(
        "fit", SMALL_ARRAYS, "--trainer.max_steps 4 --trainer.val_check_interval 2"
    ).splitlines()
    assert lines[:6] == [
        "Source:     Arrays",
        "Training:   54 sequences of 3 steps, from the training part of a.npz",
        "Validation: 6 sequences of 3 steps, from the held-out part of a.npz",
        "Inputs:     50 features at each step",
        "Targets:    one of 2 labels for each sequence: 'ant', 'bee'",
        f"Model:      {2 * 4 * (50 + 4 + 2) + 2 * (8 + 1)} weights, on cpu",
    ]
    for line, step, loss in zip(lines[-8:-6], (2, 4), scalars("val/loss"), strict=True):
        assert re.fullmatch(f"Step {step} of 4: .*val/loss {loss:.4f}, .*", line)
    assert lines[-5].split()[:4] == ["at", "step", "4", f"{loss:.4f}"]
    loss = -(4 * math.log(37 / 56) + 2 * math.log(19 / 56)) / 6
    figures = [f"{loss:.4f}", f"{math.exp(loss):.4f}", "66.67%", "40.00%"]  # F1 is 0.8 and 0
    assert lines[-4].split() == ["baseline:", "the", "commonest", "label", *figures]
    best = str(checkpoint(name="best"))
    assert shlex.split(lines[-1])[-5:] == ["predict", "--ckpt_path", best, "--data.path", "FILE"]


def test_the_baseline_of_text_is_its_unigram_frequencies(command):
    Path("text.txt").write_text("aaab" * 90 + "ab" * 20)
    *_, baseline, _, _, advice = command("fit", SMALL_TEXT, "--trainer.max_epochs 1").splitlines()
    counts = collections.Counter(a=270 + 1, b=90 + 1, unknown=1)
    loss = -sum(math.log(counts[letter] / counts.total()) for letter in "ab") / 2
    assert baseline.split()[:4] == ["baseline:", "unigram", "frequencies", f"{loss:.4f}"]
    assert len(command(shlex.split(advice)[2:])) == 501


def test_a_terminal_gets_a_bar_in_place_of_the_lines(command, capsys, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True, raising=False)
    printed = command("fit", SMALL_TEXT, "--trainer.max_steps 2")
    assert "Epoch 0" in printed
    assert "Step 2 of 2" not in printed


def test_redirected_output_is_utf8(command, monkeypatch):
    Path("text.txt").write_text("春眠不觉晓处处闻啼鸟" * 20, "utf-8")
    command("fit", SMALL_TEXT, "--trainer.max_steps 1")
    file = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "argv", ["rnn-layer", "sample", "--ckpt_path", str(checkpoint())])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        cli.main()
    assert set(file.buffer.getvalue().decode().strip()) == set("春眠不觉晓处闻啼鸟")
