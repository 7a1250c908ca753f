"""Back ends, and the choice between them."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import cast

import torch

from rnn_layer.kernels.interface import Kernels

_MODULES = {"reference": "reference", "numba": "cpu", "triton": "cuda"}


class _Choice(threading.local):
    name = "auto"


_choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's forward passes, and later their backward passes, on one back end.

    >>> with use_backend("reference"):
    ...     output, h_n = RNN(3, 8)(torch.randn(5, 2, 3))

    `name` is "auto", "reference", "numba" or "triton". All but "auto" raise where they cannot
    serve.
    """
    if name != "auto" and name not in _MODULES:
        raise ValueError(f"unknown back end {name!r}: choose from auto, {', '.join(_MODULES)}")
    outer, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = outer


def chosen_backend() -> str:
    return _choice.name


def working_dtype(backend: str, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to compute a result of `dtype`. Numba widens half precision."""
    widens = dtype.itemsize == 2 and backend in ("auto", "numba") and device.type == "cpu"
    return torch.float32 if widens else dtype


@functools.cache
def load(backend: str, device: torch.device) -> Kernels:
    """Import the kernels that serve `device`."""
    if backend == "auto":
        backend = "numba" if device.type == "cpu" else "reference"
    if backend == "numba" and device.type != "cpu":
        raise RuntimeError(f"the numba back end needs CPU tensors, but got {device}")
    module = importlib.import_module(f"{__name__}.{_MODULES[backend]}")
    if backend == "triton":
        module.require_support(device)
    return cast(Kernels, module)
