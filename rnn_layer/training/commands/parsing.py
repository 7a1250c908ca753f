"""Reading a command line, with help that starts from what is common, and errors of one line."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml
from jsonargparse.typing import register_type
from pytorch_lightning.cli import LightningArgumentParser

from rnn_layer import training
from rnn_layer.training.commands.usage import COMMANDS, COMMON_OPTIONS, UsageError, nearest
from rnn_layer.training.data.source import Source

SOURCES = {
    name: kind
    for name in dir(training)
    if isinstance(kind := getattr(training, name), type) and issubclass(kind, Source)
}
_NAME_CLASSES = "callbacks", "logger", "plugins", "profiler", "strategy", "accelerator"
_TAKE_FILES = {"--config": "", "-c": "", "--trainer": "trainer", "--data": "data"}
_KEY = re.compile(r'Parser key "([\w.]+)":')
_NOISE = re.compile(
    r"Does not validate|Subtypes:|Errors:|Given value|Problem with given class_path \S+$"
    r"|Expected a (path but|<class '(list|NoneType)'>)"
)

register_type(torch.device, fail_already_registered=False)  # weight averaging has one, to be saved


class Parser(LightningArgumentParser):
    """jsonargparse also makes these for its own use, with no command."""

    def __init__(self, command: str = "", **options: Any) -> None:
        if command:
            usage = f"rnn-layer {command} [options]"
            options |= {"usage": usage, "description": COMMANDS[command], "allow_abbrev": False}
        super().__init__(**options)
        self.command = command

    def format_help(self, *arguments: Any, **options: Any) -> str:
        whole = super().format_help(*arguments, **options)
        if self.command not in COMMON_OPTIONS:
            return whole
        usage, purpose, rest = whole.split("\n\n", 2)
        lines = [f"  {name:<28}{use}" for name, use in COMMON_OPTIONS[self.command].items()]
        return "\n\n".join([usage, purpose, "\n".join(["common options:", *lines]), rest])

    def tell_counts_from_shares(self) -> None:
        """To Lightning, a limit of 1 is one batch and 1.0 is all. Its hints can try float first."""
        for action in self._actions:
            if getattr(action, "_typehint", None) == int | float | None:
                action._typehint = int | float | None  # type: ignore[attr-defined]

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        raise UsageError(_gist(message))

    @contextlib.contextmanager
    def naming_mistakes(self, arguments: list[str], source: str = "") -> Iterator[None]:
        """Blame a failure on an option that does not exist, if there is one."""
        try:
            yield
        except UsageError:
            given = peek(arguments)
            known = {name.lstrip("-") for action in self._actions for name in action.option_strings}
            named = given.get("data.class_path", given.get("data", source))
            source = str(named).rpartition(".")[2]
            if source in SOURCES:
                known |= {f"data.{name}" for name in inspect.signature(SOURCES[source]).parameters}
            elif re.fullmatch(r"\w+", str(named)):
                advice = nearest(source, SOURCES) or f": choose from {', '.join(SOURCES)}"
                raise UsageError(f"there is no data source {source!r}{advice}") from None
            free = ("data.class_path", *(f"trainer.{name}" for name in _NAME_CLASSES))
            free += ("data.",) if named and source not in SOURCES else ()  # the user's own class
            for name in given:
                if name not in known and not name.startswith(free):
                    owner = source if source and name.startswith("data.") else self.command
                    advice = nearest(f"--{name}", [f"--{each}" for each in known])
                    raise UsageError(f"{owner} has no option --{name}{advice}") from None
            raise


def _gist(message: str) -> str:
    """One line of jsonargparse's message, which lists each type that a value failed to be."""
    key = ".".join(_KEY.findall(message))
    causes = [line.strip(" -") for line in _KEY.sub("", message).splitlines()]
    gist = " ".join(cause for cause in causes if cause and not _NOISE.match(cause))
    return f"--{key}: {gist}" if key else gist


def peek(arguments: list[str]) -> dict[str, Any]:
    """The options given, unchecked, by their dotted names, with those of configuration files.

    Which options exist depends on the data source, and so on the checkpoint or the file's suffix.
    """
    words = [
        part for word in arguments for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    given: dict[str, Any] = {}
    for name, value in itertools.pairwise([*words, ""]):
        if name in _TAKE_FILES and (options := _configuration(value)):
            given.update(_flat(options, _TAKE_FILES[name]))
        elif name.startswith("--"):
            given[name[2:]] = None if value == "null" else value
    return {name.replace("init_args.", ""): value for name, value in given.items() if name}


def _configuration(value: str) -> dict[str, Any]:
    """Of a YAML file, or of JSON in its place. What is wrong with either, the parser reports."""
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
        file = Path(value).expanduser()
        if value.startswith("{") or file.is_file():  # and not a pipe, which can be read only once
            options = yaml.safe_load(value if value.startswith("{") else file.read_bytes())
            return options if isinstance(options, dict) else {}
    return {}


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield name, value
        return
    for key, inner in value.items():
        yield from _flat(inner, f"{name}.{key}".lstrip("."))


def source_for(path: object) -> str:
    suffix = Path(str(path)).suffix.lower()
    return next((name for name, kind in SOURCES.items() if suffix in kind.suffixes), "Text")
