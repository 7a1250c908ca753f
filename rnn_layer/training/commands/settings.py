"""The options that a checkpoint carries, so that a later command can repeat them."""

import inspect
import json
import re
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning import Trainer

from rnn_layer.training.files import absolute

FILES = "path", "val_path", "test_path"
CALLBACKS = "checkpoints", "monitor"
# These belong to one sitting, and not to the run.
_NOT_REPEATED = {
    "max_time", "fast_dev_run", "profiler", "detect_anomaly", "enable_progress_bar",
    "model_registry",
}  # fmt: skip
# A checkpoint must not choose code to run, so it can name no classes but these.
_STOCK_CLASSES = {
    "pytorch_lightning.callbacks.EarlyStopping",
    "pytorch_lightning.callbacks.EMAWeightAveraging",
    "pytorch_lightning.callbacks.LearningRateMonitor",
    "pytorch_lightning.callbacks.ModelCheckpoint",
    "pytorch_lightning.callbacks.StochasticWeightAveraging",
    "pytorch_lightning.callbacks.WeightAveraging",
    "pytorch_lightning.loggers.CSVLogger",
    "pytorch_lightning.loggers.TensorBoardLogger",
}
_FREE_TEXT = re.compile(r".*(path|_dir|name)|monitor|prefix|version")
_NAMES_NO_CLASS = re.compile(r"[a-z0-9_:, -]*")


def of_run(config: Namespace) -> dict[str, Any]:
    """Plain values, with absolute paths."""
    trainer = {k: v for k, v in vars(config.trainer).items() if k not in _NOT_REPEATED}
    groups = {"data": config.data.get("init_args", {}), "trainer": trainer}
    groups |= {name: config[name] for name in CALLBACKS}
    text = json.dumps(groups, default=lambda v: v.as_dict() if isinstance(v, Namespace) else str(v))
    return json.loads(text, object_hook=_with_absolute_paths)


def _with_absolute_paths(options: dict[str, Any]) -> dict[str, Any]:
    paths = {*FILES, "default_root_dir", "save_dir", "dirpath"}
    return options | {name: absolute(options[name]) for name in paths if options.get(name)}


def _is_harmless(name: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_harmless(name, each) for each in value)
    if isinstance(value, dict):
        arguments = value.get("init_args", {})
        return (
            value.keys() <= {"class_path", "init_args"}
            and str(value.get("class_path")) in _STOCK_CLASSES
            and isinstance(arguments, dict)
            and all(_is_harmless(*argument) for argument in arguments.items())
        )
    is_text = name.isidentifier() and _FREE_TEXT.fullmatch(name)
    return not isinstance(value, str) or bool(is_text or _NAMES_NO_CLASS.fullmatch(value))


def accepted_by(kind: type, options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(kind).parameters
    return {name: value for name, value in options.items() if name in parameters}


def repeatable(saved: dict[str, Any]) -> dict[str, Any]:
    """Of the saved trainer options, those that are safe to repeat."""
    kept = {}
    for name, value in accepted_by(Trainer, saved).items():  # another Lightning may have saved them
        value = [v for v in value if _is_harmless(name, v)] if isinstance(value, list) else value
        if name not in _NOT_REPEATED and _is_harmless(name, value):
            kept[name] = value
    return kept


def to_give_again(saved: dict[str, Any]) -> dict[str, str]:
    """The other trainer options, as command-line arguments."""
    kept = repeatable(saved)
    return {
        name: f"--trainer.{name}={json.dumps(value)}"
        for name, value in saved.items()
        if kept.get(name) != value
    }
