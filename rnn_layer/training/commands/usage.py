"""The words in which the command explains itself."""

import difflib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection

COMMANDS = {
    "fit": "Train a model, resume a run (--ckpt_path), or fine-tune one (--init_from).",
    "validate": "Score a model on its validation data, or on a file.",
    "test": "Score a model on its test data, or on a file.",
    "predict": "Write a model's labels, numbers or forecast for a file.",
    "sample": "Write text with a model trained on Text.",
    "export": "Write a model, with its vocabulary, as ONNX.",
}

_MODEL = {"--ckpt_path FILE": "The trained model."}
_SCORED = {"--data.path FILE": "The file to score; of the training file, its held-out part."}
COMMON_OPTIONS = {
    "fit": {
        "--data.path FILE": "Text, .csv, .tsv, .parquet, .conllu or .npz; or the Python reference.",
        "--data.target COLUMN": "What to predict in a table; with one of the next three, or none.",
        "--data.text COLUMN": "Each row has a text to label.",
        "--data.sequence COLUMN": "Each row is a step of the sequence that this column names.",
        "--data.horizon K": "The table is one long series: forecast its next K rows.",
        "--data.val_path FILE": "The validation data. Without it, a tenth is held out.",
        "--data SOURCE": "Text, Table, Conllu, Arrays or a generated task. The suffix picks one.",
        "--data.help SOURCE": "List that source's options.",
        "--data.batch_size N": "Sequences for each process (32, or 128 texts of a table).",
        "--model.hidden_size N": "Units in each layer. Without it, the data decides.",
        "--model.learning_rate X": "The highest rate. Without it, the data decides.",
        "--trainer.max_steps N": "Or --trainer.max_epochs. Without either, the data decides.",
        "--trainer.accelerator NAME": "cpu (the default), cuda or mps.",
        "--ckpt_path FILE": "Resume this run, with its settings.",
        "--init_from FILE": "Start a new run from this checkpoint's weights.",
        "--config FILE": "Take options from a YAML file.",
    },
    "validate": _MODEL | _SCORED,
    "test": _MODEL | _SCORED,
    "predict": _MODEL
    | {"--data.path FILE": "The file to label.", "--output FILE": "The file to write."}
    | {"--probabilities": "Add the probability of every label."},
}


class UsageError(Exception):
    """The command line is wrong."""


def nearest(name: str, known: Collection[str]) -> str:
    """The end of a message about a name that does not exist."""
    longer = sorted((each for each in known if each.startswith(name)), key=len)
    close = longer or difflib.get_close_matches(name, known, 1, cutoff=0.74)
    return f": did you mean {close[0]}?" if close else ""


def command_line(*arguments: object) -> str:
    """A command to print, which a shell reads back as these arguments."""
    if os.path.basename(sys.argv[0]) == "__main__.py":
        program = [sys.executable, "-m", "rnn_layer"]
    else:
        program = ["rnn-layer" if shutil.which("rnn-layer") else sys.argv[0]]
    words = [*program, *map(str, arguments)]
    return " ".join(map(_for_windows, words)) if os.name == "nt" else shlex.join(words)


def _for_windows(word: str) -> str:
    # list2cmdline quotes only for spaces, but the shells give a meaning to more than those.
    quoted = subprocess.list2cmdline([word])
    return f'"{quoted}"' if quoted == word and set(word) & set("&|<>^();,'") else quoted
