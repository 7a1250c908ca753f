"""Helpers for reading what a training run left behind."""

import csv
import re
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rnn_layer.training import SequenceModel

SMALL_TEXT = (
    "--data Text --data.path text.txt --data.batch_size 4 --data.window 8 --model.hidden_size 24"
)


SMALL_ARRAYS = "--data.path a.npz --model.hidden_size 4 --monitor.every_n_steps 0"


def folder(version=0):
    return Path(f"runs/lightning_logs/version_{version}")


def checkpoint(version=0, name="last"):
    return folder(version) / f"checkpoints/{name}.ckpt"


def weights(version=0, name="last"):
    return torch.load(checkpoint(version, name), weights_only=True)["state_dict"]


def events(version=0):
    return EventAccumulator(str(folder(version)), {"images": 0, "histograms": 0}).Reload()


def scalars(tag, version=0):
    return [event.value for event in events(version).Scalars(tag)]


def trainer(flavour=pl, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return flavour.Trainer(**quiet | {"accelerator": "cpu", "default_root_dir": "runs"} | options)


def fitted(source, steps, **options):
    """A small model, trained from Python and validated at its last step."""
    torch.manual_seed(0)
    model = SequenceModel(**{"hidden_size": 16, "learning_rate": 0.03} | options)
    every = {"check_val_every_n_epoch": None, "val_check_interval": steps}
    trainer(max_steps=steps, num_sanity_val_steps=0, **every).fit(model, source)
    return model


def sentence(*words):
    lines = [f"{i}\t{form}\t_\t{tag}\t_\t_\t0\t_\t_\t_\n" for i, (form, tag) in enumerate(words, 1)]
    return "# text = a sentence\n" + "".join(lines) + "\n"


TAGGED = (
    sentence(("The", "DET"), ("café", "NOUN"), ("closes", "VERB"))
    + sentence(("A", "DET"), ("naïve", "ADJ"), ("dog", "NOUN"), ("barks", "VERB"), (".", "PUNCT"))
    + sentence(("Run", "VERB"))
) * 10


def save_arrays(name, rows=60, seed=0, **changes):
    """Sequences of 4 steps and 2 features, whose label is the sign of the first feature."""
    x = np.random.default_rng(seed).normal(size=(rows, 4, 2))
    arrays = {"x": x, "y": (x[..., 0].sum(1) > 0).astype(int)} | changes
    np.savez(name, **arrays)
    return arrays


def save_table(path, /, **columns):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def save_series(path):
    """200 days of a rising wave y, and of a feature x."""
    t = np.arange(200)
    y, x = 1000 + 2 * t + 30 * np.sin(t), np.cos(t / 3)
    save_table(path, day=np.datetime64("2024-01-01") + t, y=y, x=x)
    return y, x


def predictions(path="predictions.csv"):
    """The columns of what predict wrote, by their headings."""
    with open(path, encoding="utf-8", newline="") as file:
        rows = csv.reader(file, delimiter="\t" if path.endswith(".tsv") else ",")
        return {name: cells for name, *cells in zip(*rows, strict=True)}


def printed_figures(printed):
    """The table that validate and test print."""
    return {
        tag: float(x) for tag, x in re.findall(r"^ *((?:val|test)/[\w/]+) +(\S+)$", printed, re.M)
    }
