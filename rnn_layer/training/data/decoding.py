"""Turning a file's bytes into text."""

import logging
from pathlib import Path

import chardet
from pytorch_lightning.utilities import rank_zero_only

from rnn_layer.training.vocabulary import normalised

_log = logging.getLogger(__name__)

_NUMERIC = b"0123456789.,-"


def is_utf8(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()  # or it is UTF-16 with no byte-order mark
    except UnicodeDecodeError:
        return False


def _words_alone(data: bytes) -> bytes:
    """A table's digits and separators would make "Größe" look like Big5."""
    return data if b"\0" in data else data.translate(b" " * 64 + bytes(range(64, 256)), _NUMERIC)


def decoded(data: bytes, encoding: str | None, path: Path, is_table: bool = False) -> str:
    """The text of the file at `path`: normalised, and with no byte-order mark."""
    if encoding is None:
        # Plain ASCII can look like UTF-7 or HZ, in which nobody saves a file.
        found = chardet.detect(
            _words_alone(data) if is_table else data,
            encoding_era=chardet.EncodingEra.MODERN_WEB if is_table else chardet.EncodingEra.ALL,
            max_bytes=len(data),
            prefer_superset=is_table,
            exclude_encodings=["utf-7", "hz"],
        )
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
