"""Threads, forks, other processors and the disk cache."""

import os
import platform
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import rnn_layer
from rnn_layer import RNN, scan, use_backend
from rnn_layer.kernels.cpu import native, runtime

FIRST_CALL = """
import sys, torch, rnn_layer
assert not {"numba", "triton", "pytorch_lightning", "torch._dynamo"} & set(sys.modules)
torch.set_num_threads(1)
inputs = torch.ones(5, 1, 1), torch.tensor([[0.5]])
states, _ = rnn_layer.functional.recurrence(*inputs, nonlinearity="relu")
assert states.flatten().tolist() == [1, 1.5, 1.75, 1.875, 1.9375] and torch.get_num_threads() == 1
assert "torch._dynamo" not in sys.modules
"""


def python(*arguments, cwd=None, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def training_step(rnn, x):
    output, _ = rnn(x)
    return output.detach(), *torch.autograd.grad(output.square().sum(), list(rnn.parameters()))


@pytest.mark.parametrize("openmp", [True, False])
def test_several_callers_at_once(openmp, threads, monkeypatch):
    threads(2)
    jobs = [
        (RNN(8, units), torch.randn(20, rows, 8))
        for rows, units in [(1, 300), (32, 64), (8, 500)] * 2
    ]
    expected = [training_step(*job) for job in jobs]
    if not openmp:
        monkeypatch.setattr(runtime, "_openmp", lambda: None)
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[2]) as pool:
        assert_close(
            list(pool.map(lambda job: training_step(*job), jobs)), expected, rtol=0, atol=0
        )


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_loader_worker_after_threads(threads):
    threads(2)
    rnn, x = RNN(8, 128).requires_grad_(False), torch.randn(50, 64, 8)
    expected, _ = rnn(x)
    loader = torch.utils.data.DataLoader(
        [x],
        num_workers=1,
        collate_fn=lambda batch: rnn(*batch)[0],
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(next(iter(loader)), expected)


def test_callers_storage_stays_resizable():
    rnn, x = RNN(8, 64), torch.randn(50, 8, 8)
    training_step(rnn, x)
    assert all(tensor.untyped_storage().resizable() for tensor in (x, *rnn.parameters()))


def test_backward_uses_its_forwards_back_end(monkeypatch):
    rnn = RNN(3, 5)
    with use_backend("reference"):
        output, _ = rnn(torch.randn(4, 2, 3))
    monkeypatch.setattr("rnn_layer.kernels.cpu.time_loop", None)
    output.sum().backward()
    assert rnn.weight_hh_l0.grad.any()


@pytest.mark.skipif(
    sys.platform != "linux", reason="the user's cache folder is set by XDG_CACHE_HOME"
)
def test_cache_of_an_install_that_cannot_be_written(tmp_path):
    package = shutil.copytree(
        Path(rnn_layer.__file__).parent, tmp_path / "rnn_layer", ignore=lambda *_: ["__pycache__"]
    )
    blocker = package / "kernels/cpu/__pycache__"
    blocker.touch()  # a file in the folder's place stops root too

    def run(cache):
        return python(
            "-c", FIRST_CALL, cwd=tmp_path, XDG_CACHE_HOME=str(cache), NUMBA_DEBUG_CACHE="1"
        )

    assert "data saved" in run(tmp_path / "cache")
    assert "data loaded" in run(tmp_path / "cache")
    with (package / "kernels/cpu/simd.py").open("a") as file:
        file.write("# an edit that Numba does not watch\n")
    assert "data loaded" not in run(tmp_path / "cache")
    assert "data saved" not in run(blocker)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="selects x86 instruction sets")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma"), ("x86-64", "+sse2")])
def test_other_vector_widths(name, features):
    tests = (
        Path(__file__).with_name("test_cpu.py"),
        Path(__file__).parents[1] / "scan/test_operators.py",
    )
    output = python(
        "-m",
        "pytest",
        "-q",
        "-k",
        "not random_steps and not test_nan",
        *tests,
        NUMBA_CPU_NAME=name,
        NUMBA_CPU_FEATURES=features,
    )
    assert " passed" in output


def test_a_damaged_cache_is_compiled_again(tmp_path):
    def run():
        return python("-c", FIRST_CALL, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")

    run()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".nbi", ".nbc", ".o"}
    for path in files:
        os.truncate(path, 0 if path.suffix == ".nbi" else path.stat().st_size // 2)
    assert "data saved" in run()
    assert "data loaded" in run()


def test_without_the_compiler_it_runs_on_the_reference():
    python(
        "-c",
        FIRST_CALL + "assert 'rnn_layer.kernels.cpu' not in sys.modules",
        NUMBA_DISABLE_JIT="1",
    )


INTERRUPTED = """
import threading, torch, rnn_layer
from rnn_layer.kernels.cpu import runtime

runtime._openmp = lambda: None
torch.set_num_threads(2)
rnn, x = rnn_layer.RNN(1, 512).requires_grad_(False), torch.randn(4000, 8, 1)
expected, _ = rnn(x)
for name in "start", "join":
    original = getattr(threading.Thread, name)

    def interrupted(thread):
        if threading.current_thread() is not threading.main_thread():
            return original(thread)
        if name == "start":
            original(thread)
        raise KeyboardInterrupt

    setattr(threading.Thread, name, interrupted)
    try:
        rnn(x)
    except KeyboardInterrupt:
        print("interrupted")
    setattr(threading.Thread, name, original)
    assert torch.equal(rnn(x)[0], expected)
"""


def test_an_interrupt_on_plain_threads():
    assert python("-c", INTERRUPTED).split() == ["interrupted"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_while_another_thread_compiles(monkeypatch):
    begun, emit = threading.Event(), native._object_code

    def slowly(module):
        begun.set()
        time.sleep(0.5)
        return emit(module)

    monkeypatch.setattr(native, "_object_code", slowly)
    monkeypatch.setattr(native, "_folder", lambda: None)
    x = torch.rand(3, 2, 2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(scan, lambda h, x: (h.atan() * x.sinh(), None), x[0], x)
        assert begun.wait(60)
        loader = torch.utils.data.DataLoader(
            [x],
            num_workers=1,
            collate_fn=lambda batch: scan(lambda h, x: (h, x.asin() * x.cosh()), x[0], *batch)[1],
            multiprocessing_context="fork",
            timeout=30,
        )
        assert_close(next(iter(loader)), x.asin() * x.cosh())
