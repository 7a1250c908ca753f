"""Compile the Triton kernels ahead of time, with the arguments that real calls would launch."""

import pytest
import torch

from rnn_layer.kernels.interface import Targets, sum_dtype
from rnn_layer.kernels.timeline import Timeline

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402

from rnn_layer.kernels.cuda import launch, loop, softmax  # noqa: E402

CHIPS = {80: launch.Chip(108, 163 << 10), 90: launch.Chip(132, 227 << 10)}


@pytest.fixture(autouse=True)
def _exact_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")


class Compiler:
    """Stands in for a kernel, and compiles it instead of launching it."""

    def __init__(self, kernel, architecture):
        self.kernel, self.architecture, self.launches = kernel, architecture, []

    def __getitem__(self, grid):
        def compile_for(*arguments, **options):
            named = dict(zip(self.kernel.arg_names, arguments, strict=False))
            named |= {name: options.pop(name) for name in self.kernel.arg_names[len(arguments) :]}
            constants = {
                p.name: named[p.name]
                for p in self.kernel.params
                if p.is_constexpr or named[p.name] is None
            }
            signature = {
                name: "constexpr" if name in constants else mangle_type(value)
                for name, value in named.items()
            }
            target = GPUTarget("cuda", self.architecture, 32)
            self.launches.append(
                (
                    grid,
                    triton.compile(ASTSource(self.kernel, signature, constants), target, options),
                )
            )

        return compile_for


@pytest.mark.parametrize("architecture", CHIPS)
@pytest.mark.parametrize(
    ("dtype", "rows", "units", "nonlinearity", "precision"),
    [
        (torch.float64, 3, 7, "softplus", "ieee"),
        (torch.float32, 70_000, 20, "tanh", "ieee"),
        (torch.float32, 5, 130, "relu", "ieee"),
        (torch.float32, 200, 512, "tanh", "tf32"),
        (torch.float16, 64, 256, "sigmoid", "ieee"),
        (torch.bfloat16, 300, 1000, "identity", "ieee"),
    ],
)
def test_time_loop(architecture, dtype, rows, units, nonlinearity, precision, monkeypatch):
    compiler, chip = Compiler(loop.time_loop, architecture), CHIPS[architecture]
    monkeypatch.setattr(launch, "time_loop", compiler)
    monkeypatch.setattr(launch, "chip_of", lambda _: chip)
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    x, weight = torch.empty(2, rows, units, dtype=dtype), torch.empty(units, units, dtype=dtype)
    state = torch.empty(rows, units, dtype=sum_dtype(dtype))
    ragged = Timeline(torch.ones(rows, dtype=torch.long), torch.ones(2, rows, dtype=torch.bool))
    launch.recur(x, weight, state, state[0], nonlinearity, ragged)
    launch.bptt(x, weight, None, None, x, nonlinearity, Timeline(), False)
    launch.scan(x, weight, state, state[0], x, x, ragged.flipped())
    assert len(compiler.launches) >= 3
    for (row_blocks, unit_blocks), compiled in compiler.launches:
        assert compiled.metadata.shared <= chip.shared_bytes
        assert compiled.metadata.launch_cooperative_grid == (unit_blocks > 1)
        assert unit_blocks == 1 or row_blocks * unit_blocks <= chip.multiprocessors
        assert (".tf32" in compiled.asm["ptx"]) == (precision == "tf32")


@pytest.mark.parametrize("architecture", CHIPS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_softmax(architecture, dtype, monkeypatch):
    compiler = Compiler(softmax.softmax_rows, architecture)
    monkeypatch.setattr(softmax, "softmax_rows", compiler)
    logits, ids, reals = (
        torch.empty(2, 50_257, dtype=dtype),
        torch.zeros(2).long(),
        torch.ones(2, dtype=sum_dtype(dtype)),
    )
    softmax.cross_entropy(logits, Targets(ids, None, None), None, None, True)
    softmax.cross_entropy(logits[:, :2], Targets(ids, reals, reals), ids.bool(), reals, True)
    assert [bool(compiled.asm["cubin"]) for _, compiled in compiler.launches] == [True, True]
