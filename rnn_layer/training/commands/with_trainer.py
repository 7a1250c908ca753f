"""`fit`, `validate`, `test` and `predict`, which run under Lightning's trainer."""

import atexit
import csv
import gc
import json
import sys
import types
from typing import Any, TextIO

import torch
from jsonargparse import Namespace
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar, TQDMProgressBar
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import TensorBoardLogger

from rnn_layer.training import checkpoint_format
from rnn_layer.training.checkpoints import Checkpoints
from rnn_layer.training.commands import options, settings, signals
from rnn_layer.training.commands.interruptions import Interruptions
from rnn_layer.training.commands.narration import Narrator
from rnn_layer.training.commands.parsing import Parser, peek, source_for
from rnn_layer.training.commands.usage import UsageError
from rnn_layer.training.commands.with_model import restored
from rnn_layer.training.data.source import Source
from rnn_layer.training.divergence import DivergedError
from rnn_layer.training.files import replacing, require_safe_output
from rnn_layer.training.model import SequenceModel
from rnn_layer.training.monitor import BPTTMonitor
from rnn_layer.training.reports import Reports

PREDICTIONS = "predictions.tsv"
TRAINER_DEFAULTS = {
    "accelerator": "cpu",
    "devices": 1,
    "gradient_clip_val": 0.5,
    "default_root_dir": "runs",
    "enable_model_summary": False,
}


@atexit.register
def _end_process_group() -> None:
    """Lightning ends only NCCL's. Gloo's threads would outlive Python, and abort the process.

    They take the interpreter's lock to free the tensors of their last exchange.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        gc.collect()  # the threads end with the last reference to the group, and DDP holds one
        torch.distributed.destroy_process_group()


class _RowWriter(Callback):
    def __init__(self, file: TextIO) -> None:
        # csv quotes only the line ends that it writes itself, so it writes both and we drop one.
        lines = types.SimpleNamespace(write=lambda line: file.write(f"{line[:-2]}\n"))
        self.writer = csv.writer(lines, delimiter="\t", lineterminator="\r\n")

    def on_predict_batch_end(self, trainer: Trainer, module: Any, rows: Any, *_: Any) -> None:
        self.writer.writerows(rows)


class Command(LightningCLI):
    """With --ckpt_path, the saved settings are the defaults."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command, self.arguments = command, arguments
        self.trained: SequenceModel | None = None
        super().__init__(
            SequenceModel,
            Source,
            subclass_mode_data=True,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            seed_everything_default=0,
            save_config_kwargs={"overwrite": True},
            trainer_defaults=TRAINER_DEFAULTS,
            parser_class=Parser,
        )

    # Reading the options

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self.command: LightningCLI.subcommands()[self.command]}  # each is slow to describe

    def init_parser(self, **keywords: Any) -> Any:
        return super().init_parser(command=self.command, **keywords)

    def add_arguments_to_parser(self, parser: Any) -> None:
        parser.tell_counts_from_shares()
        parser.add_class_arguments(Checkpoints, "checkpoints")
        parser.add_class_arguments(BPTTMonitor, "monitor")
        parser.add_argument("--output", type=str, default=PREDICTIONS, help="What predict writes.")

    def parse_arguments(self, parser: Any, args: Any) -> None:
        given, saved = peek(self.arguments), None
        defaults: dict[str, Any] = {"data": {"class_path": source_for(given.get("data.path"))}}
        if path := given.get("ckpt_path"):
            checkpoint = checkpoint_format.read(str(path))
            saved = options.Saved(checkpoint, self.command)
            defaults |= saved.defaults(given)
        own: Any = self._parser(self.command)
        with own.naming_mistakes(self.arguments, defaults["data"]["class_path"]):
            first = ["--config", json.dumps(defaults)]
            self.config = parser.parse_args([self.command, *first, *self.arguments])
        config = self.options = self.config[self.command]
        options.set_length(config.trainer)
        if self.command != "predict" and config.output != PREDICTIONS:
            raise UsageError(f"{self.command} writes no --output; predict does")
        if saved is None:
            if self.command != "fit":
                raise ValueError(f"{self.command} needs a trained model: give --ckpt_path")
            return
        self.trained = restored(checkpoint, config.ckpt_path, segment=config.model.segment)
        saved.require_same_model(config)
        data = config.data.get("init_args", Namespace())
        if self.command == "fit":
            options.require_work(checkpoint, config)
        else:
            saved.choose_file(data, given)
        if self.command == "predict":
            inputs = [each.get(name) for each in (data, saved.data) for name in settings.FILES]
            require_safe_output(config.output, config.ckpt_path, *inputs)

    def _parse_ckpt_path(self) -> None:
        """`parse_arguments` has read the checkpoint, with more care than Lightning would."""

    def before_instantiate_classes(self) -> None:
        if self.command == "predict":
            self.options.trainer.update(Namespace(devices=1, num_nodes=1, logger=False))
            self.save_config_callback = None
        self.settings = settings.of_run(self.options)

    # Making the trainer and the model

    def instantiate_trainer(self, **keywords: Any) -> Trainer:
        made = self.config_init[self.command]
        asked = made.trainer
        callbacks = asked.callbacks or []
        callbacks = list(callbacks) if isinstance(callbacks, list) else [callbacks]
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        shows_bar = asked.enable_progress_bar
        shows_bar = has_bar or sys.stdout.isatty() if shows_bar is None else shows_bar
        if shows_bar and not has_bar:
            callbacks.append(TQDMProgressBar(refresh_rate=25))
        callbacks += [Reports(), made.monitor]
        self.saver: Checkpoints | None = None
        self.interruptions: Interruptions | None = None
        if asked.enable_checkpointing is not False and not asked.fast_dev_run:
            again = settings.to_give_again(self.settings["trainer"])
            self.saver = made.checkpoints
            self.interruptions = Interruptions(made.checkpoints, list(again.values()))
            callbacks += [self.saver, self.interruptions]
        callbacks.append(Narrator(self.saver))
        if asked.logger in (None, True):
            # Its default also logs a made-up metric, which would be the first chart.
            keywords["logger"] = TensorBoardLogger(asked.default_root_dir, default_hp_metric=False)
        return super().instantiate_trainer(
            callbacks=callbacks, enable_progress_bar=shows_bar, **keywords
        )

    def after_instantiate_classes(self) -> None:
        if self.trained is None:
            self.model.build(self.datamodule.task)  # so that bad data leaves no folder of logs
        else:
            self.model = self.trained
        self.model.settings = self.settings

    # The commands

    def fit(self, **arguments: Any) -> None:
        arguments["weights_only"] = True
        try:
            self.trainer.fit(**arguments)
        except DivergedError as error:
            good = (self.saver and self.saver.last_model_path) or arguments["ckpt_path"]
            sequel = f"The last good checkpoint is {good}" if good else "Nothing was saved"
            raise DivergedError(f"{error}. {sequel}") from None
        if self.interruptions and self.interruptions.received and self.trainer.is_global_zero:
            raise signals.Stopped(self.interruptions.received, " as the run ended")

    def validate(self, **arguments: Any) -> None:
        self._score(self.trainer.validate, arguments)

    def test(self, **arguments: Any) -> None:
        self._score(self.trainer.test, arguments)

    def _score(self, run: Any, arguments: dict[str, Any]) -> None:
        if not run(**arguments | {"ckpt_path": None}):  # the model has its weights
            raise ValueError("there is nothing to do: the trainer's limits allow no batch")

    def predict(self, **arguments: Any) -> None:
        output = self.options.output
        arguments.update(ckpt_path=None, return_predictions=False)
        with replacing(output) as path, path.open("w", encoding="utf-8", newline="") as file:
            self.trainer.callbacks.append(_RowWriter(file))  # type: ignore[attr-defined]
            self.trainer.predict(**arguments)
        print(f"Wrote {output}")
