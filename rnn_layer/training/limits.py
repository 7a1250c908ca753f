"""The one limit on sizes: nothing may ask for more than the machine's memory."""

import functools

import psutil


@functools.cache
def memory() -> int:
    return psutil.virtual_memory().total


def too_large(size: int, subject: str, advice: str = "") -> ValueError:
    return ValueError(
        f"{subject} would take {size // 10**6:,} MB, but the limit is this machine's memory, "
        f"{memory() // 10**6:,} MB" + (advice and f": {advice}")
    )


def require_memory(size: int, subject: str, advice: str = "") -> None:
    if size > memory():
        raise too_large(size, subject, advice)
