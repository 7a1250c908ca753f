"""Compile kernels, cache them on disk, and run them on several threads.

A kernel is a C function `(job, thread, threads)`. Its job is a NamedTuple of pointers and integers.
"""

import array
import ctypes
import functools
import gc
import hashlib
import mmap
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from rnn_layer.kernels.cpu.simd import (
    I32,
    I64,
    TARGET,
    Integers,
    PointerType,
    emits,
    inlined,
    nothing,
)
from rnn_layer.kernels.interface import sum_dtype

_HUGE_PAGE = 2 << 20
_KEPT_WORKSPACE = 32 << 20
_SPINS_BEFORE_YIELD = 2000

_yield_core = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)
_compile_lock = threading.Lock()
_local = threading.local()


@functools.cache
def _fingerprint() -> str:
    # Numba watches only the kernel's own file, and misses edits to what the kernel calls.
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(b"".join(sources) + repr(TARGET).encode()).hexdigest()[:16]


def _compile(function: Any, signature: Any, variant: str) -> Any:
    # Variants that share a name share a cache index, which concurrent writers can mix up.
    clone = FunctionType(function.__code__, function.__globals__)
    clone.__qualname__ = f"{function.__name__}_{variant}_{_fingerprint()}"
    collecting = gc.isenabled()
    gc.disable()  # Numba's many objects set off full collections, a sixth of the compile time
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(clone)
    except (RuntimeError, OSError):  # no folder takes the cache
        return numba.cfunc(signature, error_model="numpy")(clone)
    finally:
        if collecting:
            gc.enable()


@functools.cache
def _compile_kernel(kernel: Callable[..., None], job: Any, dtype: torch.dtype) -> Any:
    """With bfloat16, only the products' operands are that: memory holds float32."""
    real = "float64" if dtype == torch.float64 else "float32"
    elements = {
        "real": real,
        "scratch": real,
        "operand": "uint16" if dtype == torch.bfloat16 else real,
    }

    def field_type(annotation: Any) -> types.Type:
        if annotation is int:
            return types.int64
        (element,) = annotation.__metadata__
        return PointerType(getattr(types, elements.get(element, element)))

    fields = [field_type(annotation) for annotation in job.__annotations__.values()]
    jobs = types.CPointer(types.NamedTuple(fields, job))
    return _compile(kernel, types.void(jobs, types.int64, types.int64), elements["operand"])


@functools.cache
def _field_dtypes(job: Any, dtype: torch.dtype) -> list[torch.dtype | None]:
    real = sum_dtype(dtype)
    dtypes = {"real": real, "scratch": torch.uint8, "int64": torch.int64, "uint8": torch.bool}
    return [
        None if kind is int else dtypes.get(kind.__metadata__[0])
        for kind in job.__annotations__.values()
    ]


def _address(tensor: Tensor, dtype: torch.dtype | None) -> int:
    # The last check: an exported program calls the operators with whatever dtype it is given.
    if tensor.dtype is not dtype:
        raise RuntimeError(f"expected a tensor of dtype {dtype}, but got {tensor.dtype}")
    return tensor.data_ptr()


@emits(nothing)
def _call_in_team(builder: ir.IRBuilder, words: ir.Value) -> None:
    def function(index: int, result: ir.Type, *parameters: ir.Type) -> ir.Value:
        address = builder.load(builder.gep(words, [I64(index)]))
        return builder.inttoptr(address, ir.FunctionType(result, parameters).as_pointer())

    place = [builder.sext(builder.call(function(i, I32), []), I64) for i in (0, 1)]
    kernel = function(2, ir.VoidType(), words.type, I64, I64)
    builder.call(kernel, [builder.gep(words, [I64(3)]), *place])


def _team_member(words: Integers) -> None:
    """`words` holds omp_get_thread_num, omp_get_num_threads, the kernel and then its job."""
    _call_in_team(words)


@functools.cache
def _openmp() -> tuple[Any, Any, list[int]] | None:
    """Torch's own OpenMP runtime, whose threads are already awake, where it can be reached."""
    library: Any = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    library.GOMP_parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
    queries = library.omp_get_thread_num, library.omp_get_num_threads
    member = _compile(_team_member, types.void(PointerType(types.int64)), "openmp")
    return (
        library.GOMP_parallel,
        member,
        [ctypes.cast(q, ctypes.c_void_p).value or 0 for q in queries],
    )


_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_entry_point = functools.cache(_KERNEL)


def launch(kernel: Callable[..., None], job: Any, dtype: torch.dtype) -> None:
    """Run a kernel to its end on up to `job.parts` threads, without the GIL."""
    with _compile_lock:
        address = _compile_kernel(kernel, job.__class__, dtype).address
        openmp = _openmp() if job.parts > 1 else None
    fields = zip(job, _field_dtypes(job.__class__, dtype), strict=True)
    values = [v if type(v) is int else 0 if v is None else _address(v, kind) for v, kind in fields]
    if openmp:
        parallel, member, queries = openmp
        words = array.array("q", [*queries, address, *values])
        # Always the whole team: OpenMP would end the threads that a smaller one leaves out.
        parallel(member.address, words.buffer_info()[0], torch.get_num_threads(), 0)
        return
    words = array.array("q", values)
    run, start = _entry_point(address), words.buffer_info()[0]
    others = [threading.Thread(target=run, args=(start, i, job.parts)) for i in range(1, job.parts)]
    for thread in others:
        thread.start()
    run(start, 0, job.parts)
    for thread in others:
        thread.join()


@emits(nothing)
def _arrive(builder: ir.IRBuilder, counter: ir.Value) -> None:
    builder.atomic_rmw("add", counter, I64(1), "acq_rel")


@emits(lambda _: types.int64)
def _arrivals(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.load_atomic(counter, "acquire", 8)


@inlined
def meet(counter: Integers, expected: int) -> None:
    """Count this thread in, and wait until `expected` arrivals have been counted in all."""
    _arrive(counter)
    spins = 0
    while _arrivals(counter) < expected:
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            _yield_core()


@functools.cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


# glibc returns freed memory to the system at once, unless it has seen a larger block come and go.
# Without this untouched one, each call on a few megabytes spends half its time on page faults.
torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor, on huge pages if it is large: faulting in small ones can outlast a kernel."""
    tensor = like.new_empty(shape)
    if tensor.nbytes >= _HUGE_PAGE and sys.platform == "linux":
        start = tensor.data_ptr()
        skipped = -start % mmap.PAGESIZE
        _madvise()(start + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def workspace(size: int) -> Tensor:
    """At least `size` bytes, which are this thread's until it asks again."""
    memory = getattr(_local, "memory", None)
    if memory is None or memory.nbytes < size:
        memory = empty(torch.empty(0, dtype=torch.uint8, device="cpu"), (size,))
        if size <= _KEPT_WORKSPACE:
            _local.memory = memory
    return memory


def dense(tensor: Any) -> Any:
    """The tensor with its values really in memory, in order. None stays None."""
    if tensor is None or (tensor.is_contiguous() and in_memory(tensor)):
        return tensor
    return empty(tensor, tensor.shape).copy_(tensor)


def in_memory(tensor: Tensor) -> bool:
    """False for the lazily negated and all-zero tensors that autograd can hand over."""
    return not (tensor.is_neg() or tensor._is_zerotensor())


def parts_for(work: int, enough: int) -> int:
    """How many threads to use, if each is to get `enough` work."""
    return max(1, min(torch.get_num_threads(), work // enough))
