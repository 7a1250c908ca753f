"""Back ends, and the choice between them."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import cast

import torch

from rnn_layer.kernels.interface import Kernels

_MODULES = {"reference": "reference", "numba": "cpu", "triton": "cuda"}
_ROUNDING = " with bfloat16 products"


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"  # on the instance, where Dynamo notices a change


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


def plan(device: torch.device, dtype: torch.dtype) -> tuple[str, torch.dtype]:
    """The back end, as `load` takes it, and the dtype in which it computes a result of `dtype`."""
    backend = _choice.name
    if dtype.itemsize > 2 or device.type != "cpu" or backend not in ("auto", "numba"):
        return backend, dtype
    return backend + _ROUNDING if dtype == torch.bfloat16 else backend, torch.float32


def is_automatic(backend: str) -> bool:
    return backend.startswith("auto")


@functools.cache
def load(backend: str, device: torch.device) -> Kernels:
    """Import the kernels that serve `device`."""
    name = backend.removesuffix(_ROUNDING)
    if name == "auto":
        name = "numba" if device.type == "cpu" else "reference"
    if name == "numba" and device.type != "cpu":
        raise RuntimeError(f"the numba back end needs CPU tensors, but got {device}")
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    if name == "triton":
        module.require_support(device)
    if name == "numba" and backend.endswith(_ROUNDING):
        return cast(Kernels, SimpleNamespace(**vars(module) | module.ROUNDING))
    return cast(Kernels, module)
