"""The `rnn-layer` command."""

import csv
import json
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import jsonargparse
from pytorch_lightning.callbacks import ProgressBar, TQDMProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from rnn_layer import training
from rnn_layer.training import checkpoints
from rnn_layer.training.checkpoints import Checkpoints
from rnn_layer.training.data.source import Source
from rnn_layer.training.data.text import Text
from rnn_layer.training.export import export_onnx
from rnn_layer.training.model import DivergedError, SequenceModel
from rnn_layer.training.monitor import BPTTMonitor
from rnn_layer.training.reports import Reports
from rnn_layer.training.sampling import generate
from rnn_layer.training.task import Task

DEFAULT_STEPS, VALIDATION_STEPS = 2000, 500
# What a resumed run repeats. Nothing here names a class, so a checkpoint cannot choose code to run.
RESUMED_SETTINGS = (
    "max_steps", "max_epochs", "limit_train_batches", "limit_val_batches", "val_check_interval",
    "check_val_every_n_epoch", "accumulate_grad_batches", "gradient_clip_val",
    "gradient_clip_algorithm", "precision", "devices", "num_nodes", "log_every_n_steps",
    "default_root_dir",
)  # fmt: skip


def _load(ckpt_path: str) -> SequenceModel:
    checkpoint = checkpoints.read(ckpt_path)
    model = SequenceModel(**checkpoint["hyper_parameters"])
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    return model.eval()


def _require_safe_output(output: str, *inputs: Any) -> None:
    if not Path(output).parent.is_dir():
        raise FileNotFoundError(f"the folder {Path(output).parent} does not exist")
    if Path(output).exists() and any(
        path and Path(path).exists() and Path(output).samefile(path) for path in inputs
    ):
        raise ValueError(f"--output {output} would overwrite an input")


def sample(
    ckpt_path: str,
    prompt: str = "",
    length: int = 500,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int | None = None,
) -> None:
    """Write text with a model trained on Text.

    Args:
        ckpt_path: The checkpoint.
        prompt: The text to go on from.
        length: Tokens to write.
        temperature: Higher is more varied; 0 always takes the likeliest token.
        top_k: Draw from this many of the likeliest tokens.
        seed: The same seed gives the same text.
    """
    print(generate(_load(ckpt_path), prompt, length, temperature, top_k, seed))


def export(ckpt_path: str, output: str = "model.onnx") -> None:
    """Write a model, with its vocabulary, as ONNX.

    Args:
        ckpt_path: The checkpoint.
        output: The file to write.
    """
    _require_safe_output(output, ckpt_path)
    export_onnx(_load(ckpt_path), output)
    print(f"Wrote {output}")


class Command(LightningCLI):
    """fit, validate, test and predict. With --ckpt_path, the saved settings are the defaults."""

    _checkpoint: dict[str, Any] | None = None

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"data": {"class_path": f"{Text.__module__}.Text"}})
        parser.add_lightning_class_args(Checkpoints, "checkpoints")
        parser.add_lightning_class_args(BPTTMonitor, "monitor")
        parser.add_argument(
            "--output", type=str, default="predictions.tsv", help="The file that predict writes."
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        command = self.config.subcommand
        path = self.config[command].ckpt_path
        if path is None:
            if command != "fit":
                raise ValueError(f"{command} needs a trained model: give --ckpt_path")
            return
        self._checkpoint = checkpoints.read(path)
        settings, saved_model = (
            self._checkpoint["rnn_layer"]["settings"],
            self._checkpoint["hyper_parameters"],
        )
        names = RESUMED_SETTINGS if command == "fit" else ("default_root_dir",)
        defaults = {
            "model": dict(saved_model),
            "trainer": {k: v for k, v in settings.get("trainer", {}).items() if k in names},
        }
        source = self._checkpoint["rnn_layer"]["task"]["source"]
        if source in training.__all__:
            defaults["data"] = {"class_path": source, "init_args": settings.get("data", {})}
        asked = self.config[command].trainer
        # A new limit replaces both old ones.
        if asked.max_steps != -1 or asked.max_epochs is not None:
            defaults["trainer"] |= {"max_steps": -1, "max_epochs": None}
        rest = sys.argv[sys.argv.index(command) + 1 :]
        self.config = parser.parse_args([command, "--config", json.dumps(defaults), *rest])
        for name, value in saved_model.items():
            if self.config[command].model[name] != value:
                raise ValueError(f"--model.{name} cannot change: the checkpoint has {value}")

    def before_instantiate_classes(self) -> None:
        config = self.config[self.config.subcommand]
        trainer = config.trainer
        if trainer.max_epochs is None:
            trainer.max_steps = DEFAULT_STEPS if trainer.max_steps == -1 else trainer.max_steps
            if trainer.val_check_interval is None:
                trainer.val_check_interval = VALIDATION_STEPS * trainer.accumulate_grad_batches
            if isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch == 1:
                trainer.check_val_every_n_epoch = None  # count batches across epochs
        if self.subcommand == "predict":
            trainer.update(jsonargparse.Namespace(devices=1, num_nodes=1, logger=False))
            files = [
                config.data.get(f"init_args.{name}") for name in ("path", "val_path", "test_path")
            ]
            _require_safe_output(config.output, config.ckpt_path, *files)
            self.save_config_callback = None

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        config = self.config_init[self.config.subcommand]
        callbacks = config.trainer.callbacks or []
        callbacks = [*(callbacks if isinstance(callbacks, list) else [callbacks]), Reports()]
        if config.trainer.enable_progress_bar is not False and not any(
            isinstance(c, ProgressBar) for c in callbacks
        ):
            callbacks.append(TQDMProgressBar(refresh_rate=25))
        if config.trainer.enable_checkpointing is False:
            self._parser(self.subcommand).callback_keys.remove("checkpoints")
        if config.trainer.logger in (None, True):
            # Its default also logs a made-up metric, which would be the first chart.
            kwargs["logger"] = TensorBoardLogger(
                config.trainer.default_root_dir, default_hp_metric=False
            )
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)

    def after_instantiate_classes(self) -> None:
        config = self.config[self.config.subcommand]
        self.model.build(
            Task(**self._checkpoint["rnn_layer"]["task"])
            if self._checkpoint
            else self.datamodule.task
        )
        settings = {
            "data": config.data.get("init_args", jsonargparse.Namespace()).as_dict(),
            "trainer": {name: config.trainer[name] for name in RESUMED_SETTINGS},
        }
        for group in settings.values():
            for name, value in group.items():
                if name.endswith(("path", "_dir")) and value is not None:
                    group[name] = os.path.abspath(os.path.expanduser(value))
        self.model.settings = json.loads(json.dumps(settings, default=str))
        self._checkpoint = None

    def fit(self, **arguments: Any) -> None:
        saver: Any = self.trainer.checkpoint_callback
        try:
            self.trainer.fit(**arguments)
        except DivergedError as error:
            good = getattr(saver, "last_model_path", None) or arguments["ckpt_path"]
            raise DivergedError(
                f"{error}. "
                + (f"The last good checkpoint is {good}" if good else "Nothing was saved")
            ) from None
        if self.trainer.is_global_zero:
            for name in "best", "last":
                if path := getattr(saver, f"{name}_model_path", None):
                    print(f"{name.capitalize()} checkpoint: {path}")

    def predict(self, **arguments: Any) -> None:
        arguments["return_predictions"] = True
        batches: Any = self.trainer.predict(**arguments)
        output = self.config["predict"].output
        with open(output, "w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t", lineterminator="\n").writerows(
                row for rows in batches for row in rows
            )
        print(f"Wrote {output}")


def main() -> None:
    # Lightning's advice on hardware, services and its own use of torch is no news about the run.
    for package in "pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric":
        for part in "rank_zero", "seed":
            logging.getLogger(f"{package}.utilities.{part}").setLevel(logging.WARNING)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*(LeafSpec|smaller than the logging interval)")
    try:
        if sys.argv[1:2] in (["sample"], ["export"]):
            jsonargparse.auto_cli([sample, export], as_positional=False, prog="rnn-layer")
            return
        Command(
            SequenceModel,
            Source,
            subclass_mode_data=True,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            seed_everything_default=0,
            save_config_kwargs={"overwrite": True},
            trainer_defaults={
                "gradient_clip_val": 0.5,
                "devices": 1,
                "default_root_dir": "runs",
                "enable_model_summary": False,
            },
            parser_kwargs={
                "prog": "rnn-layer",
                "description": (
                    "Train and use recurrent networks. Besides the subcommands below: "
                    "sample, export."
                ),
            },
        )
    except (ValueError, OSError, DivergedError, MisconfigurationException) as error:
        # jsonargparse buries a data source's own message in a long one.
        cause = error.__cause__ if isinstance(error.__cause__, ValueError) else error
        sys.exit(f"rnn-layer: error: {cause}")
