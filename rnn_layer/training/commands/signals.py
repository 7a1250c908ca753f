"""Ending on SIGTERM or Ctrl-C with the status that a shell expects: 143 or 130."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn


class Stopped(SystemExit):
    def __init__(self, number: int, sequel: str = "") -> None:
        super().__init__(128 + number)
        self.message = f"rnn-layer: stopped by {signal.Signals(number).name}{sequel}"


def stop(number: int, _: Any = None) -> NoReturn:
    raise Stopped(number)


def handle(handler: Callable[[int, Any], None]) -> dict[signal.Signals, Any]:
    """Returns the handlers that were in place."""
    return {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}


@contextlib.contextmanager
def exiting() -> Iterator[None]:
    earlier = handle(stop)
    try:
        yield
    except Stopped as stopped:
        print(stopped.message, file=sys.stderr)
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
