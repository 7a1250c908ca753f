"""Helpers for reading what a training run left behind."""

from pathlib import Path

import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SMALL_TEXT = (
    "--data Text --data.path text.txt --data.batch_size 4 --data.window 8 --model.hidden_size 24"
)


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


def sentence(*words):
    lines = [f"{i}\t{form}\t_\t{tag}\t_\t_\t0\t_\t_\t_\n" for i, (form, tag) in enumerate(words, 1)]
    return "# text = a sentence\n" + "".join(lines) + "\n"


TAGGED = (
    sentence(("The", "DET"), ("café", "NOUN"), ("closes", "VERB"))
    + sentence(("A", "DET"), ("naïve", "ADJ"), ("dog", "NOUN"), ("barks", "VERB"), (".", "PUNCT"))
    + sentence(("Run", "VERB"))
) * 10
