"""Run kernels on several threads, and give them memory.

A kernel is a C function `(job, thread, threads)`. Its job is a NamedTuple of pointers and integers.
"""

import array
import ctypes
import functools
import mmap
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from rnn_layer.kernels import compile_lock, script
from rnn_layer.kernels.cpu.native import compile_kernel
from rnn_layer.kernels.cpu.simd import (
    I32,
    I64,
    Integers,
    PointerType,
    emits,
    inlined,
    nothing,
)
from rnn_layer.programs.primitives import sum_dtype

_HUGE_PAGE = 2 << 20
_KEPT_WORKSPACE = 32 << 20
_SPINS_BEFORE_YIELD = 2000

_yield_core = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)


class _Local(threading.local):
    memory: Tensor | None = None


_local = _Local()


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
        if not isinstance(element, str):  # a NamedTuple of integers
            return PointerType(types.NamedUniTuple(types.int64, len(element._fields), element))
        return PointerType(getattr(types, elements.get(element, element)))

    fields = [field_type(annotation) for annotation in job.__annotations__.values()]
    jobs = types.CPointer(types.NamedTuple(fields, job))
    with compile_lock:
        return compile_kernel(
            kernel, types.void(jobs, types.int64, types.int64), elements["operand"]
        )


@functools.cache
def _field_dtypes(job: Any, dtype: torch.dtype) -> list[torch.dtype | None]:
    real = sum_dtype(dtype)
    dtypes = {"real": real, "scratch": torch.uint8, "int64": torch.int64, "uint8": torch.bool}
    return [
        None if kind is int else dtypes.get(kind.__metadata__[0])
        for kind in job.__annotations__.values()
    ]


def _require_dtype(tensor: Tensor, dtype: torch.dtype | None) -> None:
    # The last check: an exported program calls the operators with whatever dtype it is given.
    if tensor.dtype is not dtype:
        raise RuntimeError(f"expected a tensor of dtype {dtype}, but got {tensor.dtype}")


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


class _OpenMP:
    def __init__(self, library: Any) -> None:
        self.parallel = library.GOMP_parallel
        self.parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
        queries = library.omp_get_thread_num, library.omp_get_num_threads
        self.queries = [ctypes.cast(query, ctypes.c_void_p).value or 0 for query in queries]
        with compile_lock:
            self._compiled = compile_kernel(
                _team_member, types.void(PointerType(types.int64)), "openmp"
            )
        self.member = self._compiled.address


@functools.cache
def _openmp() -> _OpenMP | None:
    """Torch's own OpenMP runtime, whose threads are already awake, where it can be reached."""
    library = ctypes.CDLL(torch._C.__file__)
    return _OpenMP(library) if hasattr(library, "GOMP_parallel") else None


_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_TEAM_WORDS = 3  # what `_team_member` reads before the job


def launch(kernel: Callable[..., None], job: Any, dtype: torch.dtype, alive: Any = None) -> None:
    """Run a kernel to its end on up to `job.parts` threads, without the GIL.

    For a pointer, a job holds a tensor, a tensor and an offset in bytes, a list of such words,
    None, or the address of something that `alive` holds.
    """
    kinds = _field_dtypes(job.__class__, dtype)
    start = _starter(kernel, job.__class__, dtype, job.parts, job.parts > 1 and _openmp())
    values: list[Any] = [*start.team, *job]
    pointers: list[tuple[int, Any]] = []
    for place, value in enumerate(values):  # which grows by each list that it holds
        if type(value) is int:
            continue
        if value is None:
            values[place] = 0
        elif type(value) is list:
            values[place] = 8 * len(values)
            values += value
            pointers.append((place, None))
        else:
            tensor, offset = value if type(value) is tuple else (value, 0)
            if tensor is value and place - _TEAM_WORDS < len(kinds):
                _require_dtype(tensor, kinds[place - _TEAM_WORDS])
            values[place] = tensor.data_ptr() + offset
            pointers.append((place, tensor))
    words = array.array("q", values)
    for place, tensor in pointers:
        if tensor is None:
            words[place] += words.buffer_info()[0]
    if script.active.script is not None:
        script.active.script.launch(start.run, words, pointers, alive)
    start.run(words, (pointers, alive))


class _Starter(NamedTuple):
    team: tuple[int, ...]
    run: Callable[[Any, Any], None]  # takes the words, and what must live as long as the launch


@functools.cache
def _starter(
    kernel: Callable[..., None], job: Any, dtype: torch.dtype, parts: int, openmp: Any
) -> _Starter:
    compiled = _compile_kernel(kernel, job, dtype)
    entry, skipped = _KERNEL(compiled.address), 8 * _TEAM_WORDS

    def alone(words: Any, alive: Any) -> None:
        entry(words.buffer_info()[0] + skipped, 0, 1)

    def in_team(words: Any, alive: Any) -> None:
        # Always the whole team: OpenMP would end the threads that a smaller one leaves out.
        openmp.parallel(openmp.member, words.buffer_info()[0], torch.get_num_threads(), 0)

    def on_plain_threads(words: Any, alive: Any) -> None:
        # Ctrl-C can stop this thread anywhere. So another starts the team and keeps its memory.
        run = functools.partial(entry, words.buffer_info()[0] + skipped)
        leader = threading.Thread(target=_lead, args=(run, parts, (words, alive)))
        memory, _local.memory = _local.memory, None
        leader.start()
        leader.join()
        _local.memory = memory

    team = *(openmp.queries if openmp else (0, 0)), compiled.address
    return _Starter(team, alone if parts == 1 else in_team if openmp else on_plain_threads)


def _lead(run: Callable[[int, int], None], parts: int, alive: Any) -> None:
    others = [threading.Thread(target=run, args=(i, parts)) for i in range(1, parts)]
    for thread in others:
        thread.start()
    run(0, parts)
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


def _on_huge_pages(tensor: Tensor) -> Tensor:
    """Faulting in small pages can outlast a kernel."""
    if tensor.nbytes >= _HUGE_PAGE and sys.platform == "linux":
        start = tensor.data_ptr()
        skipped = -start % mmap.PAGESIZE
        _madvise()(start + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    return _on_huge_pages(like.new_empty(shape))


def empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _on_huge_pages(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))


def workspace(size: int) -> Tensor:
    """At least `size` bytes, which are this thread's until it asks again."""
    memory = _lend(size)
    if script.active.script is not None:
        script.active.script.borrow(memory, _lend, size)
    return memory


def _lend(size: int) -> Tensor:
    memory = _local.memory
    if memory is None or memory.nbytes < size:
        memory = empty_strided((max(size, 1),), (1,), torch.uint8)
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
