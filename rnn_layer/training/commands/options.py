"""The options of one command: what was given, over what its checkpoint saved, over the defaults."""

import logging
from typing import Any

from jsonargparse import Namespace

from rnn_layer.training import choices
from rnn_layer.training.commands import settings
from rnn_layer.training.commands.parsing import SOURCES
from rnn_layer.training.commands.usage import command_line
from rnn_layer.training.data.decoding import is_utf8
from rnn_layer.training.data.file_source import existing
from rnn_layer.training.model import SequenceModel
from rnn_layer.training.task import Amount, Task, from_plain

_log = logging.getLogger(__name__)

_OWN_FILE = {"validate": "val_path", "test": "test_path", "predict": "path"}
_OF_THE_FILES = *settings.FILES, "encoding", "decimal", "time_format"
# To give one option of such a group is to replace all that was saved of it.
_GROUPS = ("max_steps", "max_epochs"), ("callbacks",), ("logger",)


class Saved:
    """The options in a checkpoint, as one command may repeat them."""

    def __init__(self, checkpoint: dict[str, Any], command: str) -> None:
        ours, self.command = checkpoint["rnn_layer"], command
        self.settings = ours["settings"]
        self.model = settings.accepted_by(SequenceModel, checkpoint["hyper_parameters"])
        self.task, origin = from_plain(ours["task"]), from_plain(ours["origin"])
        # A run from Python has no settings, but it knows its file.
        self.data = self.settings.get("data") or ({"path": origin.path} if origin else {})
        self.trainer = self.settings.get("trainer", {})

    def defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """A configuration to parse before the command line, whose options are `given`."""
        trainer, data = settings.repeatable(self.trainer), self.data
        defaults = {"model": self.model}
        named = {name.rstrip("+").split(".")[1] for name in given if name.startswith("trainer.")}
        if self.command == "fit":
            replaced = {name for group in _GROUPS if named.intersection(group) for name in group}
            trainer = {name: value for name, value in trainer.items() if name not in replaced}
            defaults |= {name: dict(self.settings.get(name, {})) for name in settings.CALLBACKS}
            for name, option in settings.to_give_again(self.trainer).items():
                if name not in named:
                    _log.warning("A checkpoint cannot run your own code. The run had %s", option)
        else:
            trainer = {name: trainer[name] for name in trainer.keys() & {"default_root_dir"}}
            data = {name: value for name, value in data.items() if name not in settings.FILES}
        if self.task.source in SOURCES:
            defaults["data"] = {"class_path": self.task.source, "init_args": data}
        return defaults | {"trainer": trainer}

    def starting_point(self, given: dict[str, Any]) -> dict[str, Any]:
        """As `defaults`, for a new run from these weights. Without a new file, it has the old."""
        data = dict(self.data)
        if given.get("data.path"):
            data = {name: value for name, value in data.items() if name not in _OF_THE_FILES}
        if "data.target" in given and given["data.target"] != data.get("target"):
            data.pop("target_type", None)
        source = {"class_path": self.task.source, "init_args": data}
        return {"model": self.model} | ({"data": source} if self.task.source in SOURCES else {})

    def require_same_model(self, config: Namespace) -> None:
        source = SOURCES.get(config.data.class_path.rpartition(".")[2])
        fixed = {f"model.{name}": value for name, value in self.model.items()}
        fixed.pop("model.segment", None)  # which changes the memory, and no result
        if source is not None:
            source.require_kind(self.task)
            names = self.data.keys() & source.fixed_options
            fixed |= {f"data.init_args.{name}": self.data[name] for name in names}
        for name, value in fixed.items():
            if config[name] != value:
                option = name.replace("init_args.", "")
                raise ValueError(f"--{option} cannot change: the checkpoint has {value}")

    def choose_file(self, data: Namespace, given: dict[str, Any]) -> None:
        """Make validate, test or predict read the file that was named, or else the saved one."""
        if "path" not in data:  # a generated task
            return
        own, named = _OWN_FILE[self.command], [name for name in settings.FILES if data[name]]
        if not named and self.command != "predict":
            data.update(Namespace({name: self.data.get(name) for name in settings.FILES}))
            return
        data[own] = data[own] or data.path
        if data[own] is None:
            instead = f", not --data.{named[0]}" if named else ""
            raise ValueError(f"{self.command} needs a file: give --data.path{instead}")
        if data.get("encoding") and "data.encoding" not in given:  # it was that of another file
            content = existing(data[own]).read_bytes()
            data.encoding = "utf-8" if is_utf8(content) else data.encoding


def length(trainer: Namespace, task: Task, amount: Amount) -> dict[str, Any]:
    """The trainer's options that were left to us. Without max_epochs, they count steps."""
    chosen: dict[str, Any] = {}
    if trainer.max_epochs is not None:
        return chosen
    steps, interval = trainer.max_steps, trainer.val_check_interval
    if steps == -1:
        steps = chosen["max_steps"] = choices.steps(task, amount)
    if interval is None:
        interval = choices.steps_between_validations(steps) * trainer.accumulate_grad_batches
        chosen["val_check_interval"] = interval
    if isinstance(interval, int) and trainer.check_val_every_n_epoch == 1:
        chosen["check_val_every_n_epoch"] = None  # count batches across epochs
    return chosen


def require_work(checkpoint: dict[str, Any], config: Namespace) -> None:
    """Refuse to resume a run that cannot go on."""
    path = config.ckpt_path
    if "optimizer_states" not in checkpoint:
        raise ValueError(f"{path} holds only weights, so its run cannot be resumed")
    loop = checkpoint["loops"]["fit_loop"]
    in_an_epoch = not loop["epoch_loop.batch_progress"]["is_last_batch"]
    epochs = loop["epoch_progress"]["current"]["started"] - in_an_epoch
    for unit, done in ("steps", checkpoint["global_step"]), ("epochs", epochs):
        if (limit := config.trainer[f"max_{unit}"]) not in (None, -1) and done >= limit:
            more = command_line("fit", "--ckpt_path", path, f"--trainer.max_{unit}", 2 * done)
            raise ValueError(
                f"there is nothing to do: the run has finished {done:,} {unit}. To go on, raise "
                f"the limit: {more}"
            )
