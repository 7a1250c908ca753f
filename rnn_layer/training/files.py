"""Paths, and writing files so that a failure never costs the earlier one."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def absolute(path: str | os.PathLike) -> str:
    """A name that holds in any working folder. Lightning also takes URLs, which already do."""
    return str(path) if "://" in str(path) else os.path.abspath(os.path.expanduser(path))


@contextlib.contextmanager
def replacing(path: str | Path, follow_link: bool = True) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole and on the disk."""
    path = Path(path)
    if path.exists() and not path.is_file():  # a pipe or a device has no content to keep
        yield path
        return
    path = path.resolve() if follow_link else path
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_safe_output(output: str, *inputs: str | Path | None) -> None:
    path = Path(output)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    if path.is_dir():
        raise IsADirectoryError(f"--output {output} is a folder, not a file")
    others = [Path(other).expanduser() for other in inputs if other]
    if path.exists() and any(other.exists() and path.samefile(other) for other in others):
        raise ValueError(f"--output {output} would overwrite an input")
