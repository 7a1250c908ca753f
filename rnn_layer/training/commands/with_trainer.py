"""`fit`, `validate`, `test` and `predict`, which run under Lightning's trainer."""

import atexit
import gc
import json
import sys
from typing import Any

import torch
from jsonargparse import ActionYesNo, Namespace
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar, TQDMProgressBar
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import TensorBoardLogger

from rnn_layer.training import checkpoint_format
from rnn_layer.training.checkpoints import Checkpoints
from rnn_layer.training.commands import options, predictions, settings, signals
from rnn_layer.training.commands.interruptions import Interruptions
from rnn_layer.training.commands.narration import Narrator
from rnn_layer.training.commands.parsing import Parser, peek, source_for
from rnn_layer.training.commands.usage import UsageError
from rnn_layer.training.commands.with_model import restored
from rnn_layer.training.data.source import Source
from rnn_layer.training.divergence import DivergedError
from rnn_layer.training.files import require_safe_output
from rnn_layer.training.fine_tuning import take_weights
from rnn_layer.training.model import SequenceModel
from rnn_layer.training.monitor import BPTTMonitor
from rnn_layer.training.reports import Reports
from rnn_layer.training.task import Amount

_OWNERS = {"output": "predict", "probabilities": "predict", "init_from": "fit"}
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


class Command(LightningCLI):
    """With --ckpt_path, the saved settings are the defaults."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command, self.arguments = command, arguments
        self.trained: SequenceModel | None = None
        self.parent: SequenceModel | None = None  # whose weights a new run starts from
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
        purpose = "What predict writes: predictions.tsv, or for a table predictions.csv."
        parser.add_argument("--output", type=str | None, help=purpose)
        purpose = "Make predict add the probability of every label."
        parser.add_argument("--probabilities", action=ActionYesNo, nargs="?", help=purpose)
        purpose = "Make fit start a new run from this checkpoint's weights, unless it resumes."
        parser.add_argument("--init_from", type=str | None, help=purpose)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        given, saved = peek(self.arguments), None
        defaults: dict[str, Any] = {"data": {"class_path": source_for(given.get("data.path"))}}
        if path := given.get("ckpt_path"):
            checkpoint = checkpoint_format.read(str(path))
            saved = options.Saved(checkpoint, self.command)
            defaults |= saved.defaults(given)
        elif (path := given.get("init_from")) and self.command == "fit":
            checkpoint = checkpoint_format.read(str(path))
            self.parent = restored(checkpoint, str(path))
            defaults |= options.Saved(checkpoint, self.command).starting_point(given)
        own: Any = self._parser(self.command)
        with own.naming_mistakes(self.arguments, defaults["data"]["class_path"]):
            first = ["--config", json.dumps(defaults)]
            self.config = parser.parse_args([self.command, *first, *self.arguments])
        config = self.options = self.config[self.command]
        for name, owner in _OWNERS.items():
            # A run's config.yaml can have that output, which was the default.
            if config[name] and config[name] != "predictions.tsv" and self.command != owner:
                verb = "writes" if owner == "predict" else "takes"
                raise UsageError(f"{self.command} {verb} no --{name}; {owner} does")
        if saved is None:
            if self.command != "fit":
                raise ValueError(f"{self.command} needs a trained model: give --ckpt_path")
            return
        self.trained = restored(checkpoint, config.ckpt_path, segment=config.model.segment)
        saved.require_same_model(config)
        config.trainer.update(Namespace(**options.length(config.trainer, saved.task, Amount())))
        data = config.data.get("init_args", Namespace())
        if self.command == "fit":
            options.require_work(checkpoint, config)
        else:
            saved.choose_file(data, given)
        self.files = [each.get(name) for each in (data, saved.data) for name in settings.FILES]

    def _parse_ckpt_path(self) -> None:
        """`parse_arguments` has read the checkpoint, with more care than Lightning would."""

    def before_instantiate_classes(self) -> None:
        if self.command == "predict":
            self.options.trainer.update(Namespace(devices=1, num_nodes=1, logger=False))
            self.save_config_callback = None

    # Making the trainer and the model

    def _prepare_model(self, asked: Namespace) -> dict[str, Any]:
        """Return the options that were left to us, which also go into the saved config."""
        chosen, source = {}, self.datamodule
        if self.trained is not None:
            self.model = self.trained
        else:
            if self.parent is not None:
                take_weights(self.model, self.parent, source)
            task, amount = source.task, source.amount()
            if self.parent is None:  # already, so that bad data leaves no folder of logs
                self.model.build(task, amount)
            length = options.length(asked, task, amount)
            for trainer in asked, self.options.trainer:
                trainer.update(Namespace(**length))
            self.options.model.update(Namespace(**self.model.chosen))
            chosen = self.model.chosen | length
        self.model.settings = settings.of_run(self.options)
        return chosen

    def instantiate_trainer(self, **keywords: Any) -> Trainer:
        made = self.config_init[self.command]
        asked = made.trainer
        chosen = self._prepare_model(asked)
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
            again = settings.to_give_again(self.model.settings["trainer"])
            self.saver = made.checkpoints
            self.interruptions = Interruptions(made.checkpoints, list(again.values()))
            callbacks += [self.saver, self.interruptions]
        callbacks.append(Narrator(self.saver, chosen))
        if asked.logger in (None, True):
            # Its default also logs a made-up metric, which would be the first chart.
            keywords["logger"] = TensorBoardLogger(asked.default_root_dir, default_hp_metric=False)
        return super().instantiate_trainer(
            callbacks=callbacks, enable_progress_bar=shows_bar, **keywords
        )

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
        source, config = self.datamodule, self.options
        output = config.output or f"predictions.{'csv' if source.writes_table else 'tsv'}"
        require_safe_output(output, config.ckpt_path, *self.files)
        arguments.update(ckpt_path=None, return_predictions=False)
        with predictions.writer(output, source, self.model, config.probabilities) as writer:
            self.trainer.callbacks.append(writer)  # type: ignore[attr-defined]
            self.trainer.predict(**arguments)
        print(f"Wrote {output}")
