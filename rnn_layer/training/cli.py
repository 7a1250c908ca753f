"""The entry to the `rnn-layer` command. It answers --help and --version before any heavy import."""

import argparse
import importlib.metadata
import io
import logging
import sys
import warnings

from rnn_layer.training.commands import signals
from rnn_layer.training.commands.usage import COMMANDS, UsageError, nearest


def _command(arguments: list[str]) -> str:
    lines = [f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        "rnn-layer",
        "%(prog)s COMMAND [options]",
        "\n".join(["Train and use recurrent networks.\n\ncommands:", *lines]),
        "`rnn-layer COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    if parser.parse_known_args(arguments[:1] or ["--help"])[0].version:
        print(f"rnn-layer {importlib.metadata.version('rnn-layer')}")
        parser.exit()
    if arguments[0] not in COMMANDS:
        advice = nearest(arguments[0], COMMANDS) or f": begin with one of {', '.join(COMMANDS)}"
        raise UsageError(f"there is no command {arguments[0]!r}{advice}")
    return arguments[0]


def _prepare_output() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            encoding = None if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace", line_buffering=True)


def _silence_advice() -> None:
    """Lightning's advice on hardware, services and its own use of torch is no news of the run."""
    for package in "pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric":
        for part in "rank_zero", "seed":
            logging.getLogger(f"{package}.utilities.{part}").setLevel(logging.WARNING)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    for words in "LeafSpec", "the logging interval", "GPU available but", "SWA is currently only":
        warnings.filterwarnings("ignore", f".*{words}")


def _run(command: str, arguments: list[str]) -> None:
    from pytorch_lightning.utilities.exceptions import MisconfigurationException

    from rnn_layer.training.commands import with_model, with_trainer
    from rnn_layer.training.divergence import DivergedError

    _silence_advice()
    try:
        if command in with_model.COMMANDS:
            with_model.run(command, arguments)
        else:
            with_trainer.Command(command, arguments)
    except (DivergedError, MisconfigurationException) as error:
        raise ValueError(error) from None
    except RuntimeError as error:  # torch has no error type for the CPU's memory
        if "allocate" not in str(error):
            raise
        raise MemoryError(error) from None


def main() -> None:
    _prepare_output()
    try:
        with signals.exiting():
            _run(_command(sys.argv[1:]), sys.argv[2:])
    except UsageError as error:
        print(f"rnn-layer: error: {error}", file=sys.stderr)
        sys.exit(2)
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        # jsonargparse buries a data source's own message in a long one.
        cause = error.__cause__ if isinstance(error.__cause__, ValueError) else error
        sys.exit(f"rnn-layer: error: {' '.join(str(cause).splitlines()) or type(cause).__name__}")
