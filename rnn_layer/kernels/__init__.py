"""Back ends, and the choice between them."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import cast

import torch

from rnn_layer.kernels.interface import Kernels

_MODULES = {"reference": "reference", "numba": "cpu", "triton": "cuda"}
_ROUNDING = " with bfloat16 products"

# Held while kernels are imported or compiled. A fork waits for it: the child would inherit this
# lock, Numba's and the importer's, but not the thread that is to release them.
compile_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compile_lock.acquire,
        after_in_parent=compile_lock.release,
        after_in_child=compile_lock.release,
    )


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"  # on the instance, where Dynamo notices a change


choice = _Choice()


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
    outer, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = outer


def plan(device: torch.device, dtype: torch.dtype) -> tuple[str, torch.dtype]:
    """The back end, as `load` takes it, and the dtype in which it computes a result of `dtype`.

    That dtype is the same for every back end, so a checkpoint may recompute on another.
    """
    backend = choice.name
    if dtype.itemsize > 2 or device.type != "cpu":
        return backend, dtype
    return backend + _ROUNDING if dtype == torch.bfloat16 else backend, torch.float32


def is_automatic(backend: str) -> bool:
    return backend.startswith("auto")


def is_reference(backend: str, device: torch.device) -> bool:
    return backend.startswith("reference") or (is_automatic(backend) and device.type != "cpu")


@functools.cache
def load(backend: str, device: torch.device) -> Kernels:
    """Import the kernels that serve `device`."""
    name = backend.removesuffix(_ROUNDING)
    if name == "numba" and device.type != "cpu":
        raise RuntimeError(f"the numba back end needs CPU tensors, but got {device}")
    with compile_lock:
        if is_reference(name, device):
            name = "reference"
        elif name != "triton" and importlib.import_module("numba").config.DISABLE_JIT:
            if name == "numba":
                raise RuntimeError("the numba back end cannot run with NUMBA_DISABLE_JIT set")
            name = "reference"
        module = importlib.import_module(f"{__name__}.{_MODULES.get(name, 'cpu')}")
    if name == "triton":
        module.require_support(device)
    if backend.endswith(_ROUNDING) and hasattr(module, "ROUNDING"):
        return cast(Kernels, SimpleNamespace(**vars(module) | module.ROUNDING))
    return cast(Kernels, module)
