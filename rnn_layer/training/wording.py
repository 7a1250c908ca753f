"""Users' values in messages."""

import reprlib
from collections.abc import Sequence
from typing import Any

_short = reprlib.Repr()
_short.maxstring = 80


def listed(values: Sequence[Any], most: int = 10) -> str:
    shown = ", ".join(map(_short.repr, values[:most]))
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"
