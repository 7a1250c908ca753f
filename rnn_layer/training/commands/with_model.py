"""`sample` and `export`, which need a model and nothing else."""

from collections.abc import Callable
from typing import Any

from rnn_layer.training import checkpoint_format
from rnn_layer.training.commands.parsing import Parser
from rnn_layer.training.export import export_onnx
from rnn_layer.training.files import require_safe_output
from rnn_layer.training.model import SequenceModel
from rnn_layer.training.sampling import generate


def restored(checkpoint: dict[str, Any], path: str, **changes: Any) -> SequenceModel:
    """The model of a checkpoint that `checkpoint_format.read` gave."""
    try:
        model = SequenceModel(**checkpoint["hyper_parameters"] | changes)
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
    except (TypeError, RuntimeError):
        raise ValueError(f"{path} holds weights that do not fit its own options") from None
    return model.eval()


def _load(path: str) -> SequenceModel:
    return restored(checkpoint_format.read(path), path)


def sample(
    ckpt_path: str,
    prompt: str = "",
    length: int = 500,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int | None = None,
) -> None:
    """Print a sample.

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
    """Write an ONNX file.

    Args:
        ckpt_path: The checkpoint.
        output: The file to write.
    """
    require_safe_output(output, ckpt_path)
    export_onnx(_load(ckpt_path), output)
    print(f"Wrote {output}")


COMMANDS: dict[str, Callable[..., None]] = {"sample": sample, "export": export}


def run(command: str, arguments: list[str]) -> None:
    parser = Parser(command)
    parser.add_argument("--config", action="config", help="Take options from a YAML file.")
    names = parser.add_function_arguments(COMMANDS[command], as_group=False)
    with parser.naming_mistakes(arguments):
        options = parser.parse_args(arguments)
    COMMANDS[command](**{name: options[name] for name in names})
