"""The runs whose checkpoints lie here, and their data.

`python tests/training/format_1/runs.py`, with commit c44b688 first on the import path, makes them
again: NAME.ckpt, from step 4 of 8, and in answers.pt what that commit did with each.
"""

import contextlib
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

HERE = Path(__file__).parent.resolve()
SHARED = (
    "--model.hidden_size 4 --data.batch_size 3 --trainer.max_steps 8 --monitor.every_n_steps 0 "
    "--trainer.val_check_interval 4 --trainer.limit_val_batches 4 --model.learning_rate 0.05"
)
RUNS = {
    "characters": "--data.path old.txt --data.window 5",
    "words": "--data.path old.txt --data.window 5 --data.unit words --model.tie_weights true",
    "tags": "--data Conllu --data.path old.conllu --model.bidirectional true",
    "features": "--data Arrays --data.path features.npz --model.schedule constant",
    "ids": "--data Arrays --data.path ids.npz --data.val_path ids.npz --model.num_layers 2",
    "xor": "--data SequentialXor",
    "reber": "--data Reber",
    "order": "--data TemporalOrder --data.length 10",
    "copy": "--data CopyMemory --data.delay 2",
    "decision": "--data DelayedDecision --data.stimulus 3 --data.delay 4",
}


def write_data():
    Path("old.txt").write_text("a cat sat on a mat\nthe café shut\n" * 20, "utf-8")
    words = [("The", "DET"), ("café", "NOUN"), ("shuts", "VERB"), ("early", "ADV")]
    lines = [f"{i}\t{form}\t_\t{tag}" + "\t_" * 6 + "\n" for i, (form, tag) in enumerate(words, 1)]
    sentences = ["".join(lines[: 1 + i % 4]) + "\n" for i in range(30)]
    Path("old.conllu").write_text("".join(sentences), "utf-8")
    rows, waves = np.arange(30), np.sin(np.arange(300.0) ** 2).reshape(30, 5, 2)
    labels = np.where(waves[:, 0, 0] > 0, "up", "down")
    np.savez("features.npz", x=50 + 10 * waves, y=labels, lengths=1 + rows % 5)
    ids = (waves[..., 0] * 3).astype(int)
    np.savez("ids.npz", x=ids, y=ids % 2)


def file_to_predict(name):
    words = RUNS[name].split()
    return f"--data.path {words[words.index('--data.path') + 1]}" if "--data.path" in words else ""


def _command(arguments):
    from rnn_layer.training import cli

    sys.argv = ["rnn-layer", *arguments.split()]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main()
    return printed.getvalue()


def _record(name):
    from rnn_layer.training import Checkpoints, cli

    kept, save = HERE / f"{name}.ckpt", Checkpoints._save

    def save_and_keep(self, trainer, module, file):
        path = save(self, trainer, module, file)
        if trainer.global_step == 4:
            shutil.copy(path, kept)
        return path

    # The paths stay relative, so that the checkpoints find their data in any folder.
    relative = mock.Mock(path=mock.Mock(abspath=str, expanduser=str))
    keeping = mock.patch.object(Checkpoints, "_save", save_and_keep)
    with mock.patch.object(cli, "os", relative), keeping:
        _command(f"fit {RUNS[name]} {SHARED}")
    last = torch.load("runs/lightning_logs/version_0/checkpoints/last.ckpt")
    rows = [line.split() for line in _command(f"validate --ckpt_path {kept}").splitlines()]
    _command(f"predict --ckpt_path {kept} {file_to_predict(name)}")
    answers = {
        "weights": last["state_dict"],
        "figures": {row[0]: float(row[1]) for row in rows if row and row[0].startswith("val/")},
        "predictions": Path("predictions.tsv").read_text("utf-8")[:300],
    }
    if "old.txt" in RUNS[name]:
        answers["sample"] = _command(f"sample --ckpt_path {kept} --length 30 --seed 0")
    shutil.rmtree("runs")
    return answers


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        torch.save({name: _record(name) for name in RUNS}, HERE / "answers.pt")
