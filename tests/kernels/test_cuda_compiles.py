"""Compile the Triton kernels ahead of time, with the arguments that real calls would launch."""

import pytest
import torch

from rnn_layer.equations import bptt, softmax
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.programs.primitives import sum_dtype
from tests import loops

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402

from rnn_layer.kernels import cuda  # noqa: E402
from rnn_layer.kernels.cuda import launch, loop, rows  # noqa: E402

CHIPS = {80: launch.Chip(108, 163 << 10), 90: launch.Chip(132, 227 << 10)}


@pytest.fixture(autouse=True)
def _exact_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")


class Compiler:
    """Stands in for a module's kernels, and compiles each instead of launching it."""

    def __init__(self, module, architecture):
        self.make, self.architecture, self.launches = module.kernel, architecture, []

    def __call__(self, program):
        self.kernel = self.make(program)
        return self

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
    compiler, chip = Compiler(loop, architecture), CHIPS[architecture]
    monkeypatch.setattr(loop, "kernel", compiler)
    monkeypatch.setattr(launch, "chip_of", lambda _: chip)
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    x, weight = torch.empty(2, rows, units, dtype=dtype), torch.empty(units, units, dtype=dtype)
    state = torch.empty(rows, units, dtype=sum_dtype(dtype))
    ragged = Timeline(torch.ones(rows, dtype=torch.long), torch.ones(2, rows, dtype=torch.bool))
    bptt.forward(cuda, loops.layer(x, weight, state, state[0], nonlinearity, ragged))
    plain = loops.layer(x, weight, nonlinearity=nonlinearity)
    bptt.backward(cuda, plain, [x, state], x, None, loops.needing(plain, biases=[True]))
    cuda.time_loop(loops.linear_scan(x, weight, state, state[0], x, x, "", True, *ragged[:2]))
    assert len(compiler.launches) >= 3
    for (row_blocks, unit_blocks), compiled in compiler.launches:
        assert compiled.metadata.shared <= chip.shared_bytes
        assert compiled.metadata.launch_cooperative_grid == (unit_blocks > 1)
        assert unit_blocks == 1 or row_blocks * unit_blocks <= chip.multiprocessors
        assert (".tf32" in compiled.asm["ptx"]) == (precision == "tf32")


@pytest.mark.parametrize("architecture", CHIPS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_softmax(architecture, dtype, monkeypatch):
    compiler = Compiler(rows, architecture)
    monkeypatch.setattr(rows, "kernel", compiler)
    weight, ids, reals = (
        torch.zeros(50_257, 2, dtype=dtype),
        torch.zeros(2).long(),
        torch.ones(2, dtype=sum_dtype(dtype)),
    )
    h, needs = weight[:2], softmax.HeadGradients(True, True, True)
    softmax.run(cuda, softmax.Head(weight, None, ids, None, None, 0.0, "sum"), h, needs)
    softmax.run(cuda, softmax.Head(h, h[0], ids, ids.bool(), reals, 0.1, "sum"), h, needs, reals)
    assert [bool(compiled.asm["cubin"]) for _, compiled in compiler.launches] == [True, True]
