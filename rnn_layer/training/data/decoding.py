"""Turning a file's bytes into text."""

import logging
from pathlib import Path

import chardet
from pytorch_lightning.utilities import rank_zero_only

from rnn_layer.training.vocabulary import normalised

_log = logging.getLogger(__name__)


def is_utf8(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()  # or it is UTF-16 with no byte-order mark
    except UnicodeDecodeError:
        return False


def decoded(data: bytes, encoding: str | None, path: Path) -> str:
    """The text of the file at `path`: normalised, and with no byte-order mark."""
    if encoding is None:
        # Plain ASCII can look like UTF-7 or HZ, in which nobody saves a file.
        found = chardet.detect(data, max_bytes=len(data), exclude_encodings=["utf-7", "hz"])
        if (encoding := found["encoding"]) is None:
            raise ValueError(f"{path} does not look like text: if it is, give --data.encoding")
        if not (encoding.lower().startswith("utf") or data.isascii()):
            rank_zero_only(_log.warning)(
                "Reading %s as %s, which is a guess: give --data.encoding to be sure",
                path,
                encoding,
            )
    try:
        return normalised(data.decode(encoding).removeprefix("\ufeff"))
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} cannot be read as {encoding}: {error}") from None
