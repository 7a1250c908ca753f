"""Compile kernels and LLVM modules, and keep their code on disk."""

import contextlib
import functools
import gc
import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

from rnn_layer.kernels import compile_lock
from rnn_layer.kernels.cpu.simd import TARGET

_DIGEST_BYTES = 32


@functools.cache
def _fingerprint() -> str:
    # Numba watches only the kernel's own file, and misses edits to what the kernel calls.
    package = Path(__file__).parents[2]
    paths = sorted([*package.glob("kernels/cpu/*.py"), *package.glob("programs/*.py")])
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(sources + repr((TARGET, llvmlite.__version__)).encode()).hexdigest()[:16]


@functools.cache
def _folder() -> Path | None:
    """Where Numba keeps this package's code, if any folder takes it."""
    try:
        return Path(FunctionCache(_fingerprint.__wrapped__).cache_path)
    except (RuntimeError, OSError):
        return None


def compile_kernel(function: Any, signature: Any, variant: str) -> Any:
    # Variants that share a name share a cache index, which concurrent writers can mix up.
    clone = FunctionType(function.__code__, function.__globals__)
    clone.__qualname__ = f"{function.__name__}_{variant}_{_fingerprint()}"
    build = functools.partial(numba.cfunc, signature, error_model="numpy")
    collecting = gc.isenabled()
    gc.disable()  # Numba's many objects set off full collections, a sixth of the compile time
    try:
        if folder := _folder():
            for _ in range(2):
                with contextlib.suppress(Exception):  # a damaged file can raise anything
                    return build(cache=True)(clone)
                for path in folder.glob(f"*{clone.__qualname__}*"):
                    with contextlib.suppress(OSError):
                        path.unlink()
        return build()(clone)
    finally:
        if collecting:
            gc.enable()


def _machine() -> llvm.TargetMachine:
    triple, cpu, features = TARGET
    target = llvm.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "default"  # as Numba chooses
    return target.create_target_machine(cpu, features, 2, relocation, "jitdefault", jit=True)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())


def _object_code(module: ir.Module) -> bytes:
    machine = _machine()
    module.triple, module.data_layout = TARGET[0], str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def _cached(path: Path | None, make: Callable[[], bytes]) -> bytes:
    """A file holds its own checksum, because damaged code would crash the process."""
    if path is None:
        return make()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = make()
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(hashlib.sha256(code).digest() + code)
        partial.replace(path)
    return code


def compile_module(key: str, count: int, build: Callable[[list[str]], ir.Module]) -> list[int]:
    """The addresses of the `count` functions that `build(names)` defines. `key` fixes them."""
    name = "sweeps_" + hashlib.sha256((_fingerprint() + key).encode()).hexdigest()[:32]
    names = [f"{name}_{k}" for k in range(count)]
    with compile_lock, global_compiler_lock:
        engine, folder = _engine(), _folder()
        if names and not engine.get_function_address(names[0]):
            code = _cached(folder and folder / f"{name}.o", lambda: _object_code(build(names)))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
        return [engine.get_function_address(each) for each in names]
