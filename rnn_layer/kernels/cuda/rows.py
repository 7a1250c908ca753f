"""A program with no carry and no product, such as the softmax: a block for each step of each row.

A row may be too wide for the chip. So each round of sums passes along it once, LANES units at a
time, and computes again what it needs.
"""

import functools
from typing import Any

from rnn_layer.kernels.cuda import source
from rnn_layer.programs import stages
from rnn_layer.programs.program import Program, ancestors

MOST_LANES = 4096

TEMPLATE = """
@triton.jit
def each_row(
    # <parameters>
    Keys, Lengths, rows, units, summed: tl.constexpr, NEGLIGIBLE: tl.constexpr, LANES: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) + tl.zeros([1], tl.int64)
    r = row % rows
    real = r >= 0
    if Lengths is not None:
        real = row // rows < tl.load(Lengths + r)
    # <passes>
"""

_WITHIN = "({units} < units + 0 * r)"
_LOADS = {
    "wide": "j",
    "constant": "tl.load(Constant{k} + r * by_row{k} + {units}, " + _WITHIN + ", 0.0).to(summed)",
    "sequence": "tl.load(Sequence{k} + row * width{k} + {units}, real & "
    + _WITHIN
    + ", 0.0).to(summed)",
    "one_hot": "({units} == tl.load(Keys + row)).to(summed)",
}
_STARTS = {"sum": "0.0", "max": "float('-inf')"}


def units_of(program: Program) -> int | None:
    """The row's width, if this kernel can run the program."""
    widths = {node.width for node in program.nodes} - {1}
    known = {*source.EXPRESSIONS, *_LOADS, *_STARTS, "literal"}
    fits = (
        not program.carries and len(widths) <= 1 and all(node.op in known for node in program.nodes)
    )
    return max(widths, default=1) if fits else None


@functools.lru_cache(256)
def kernel(program: Program) -> Any:
    nodes, levels, passes = program.nodes, stages.levels(program.nodes), []
    sums = [i for i, node in enumerate(nodes) if node.op in _STARTS]
    results = list(enumerate(program.outputs))

    def lines(roots: list[int], prefix: str) -> list[str]:
        chosen = [i for i in ancestors(nodes, roots, sums) if i not in sums]
        found = [f"v{i} = sum{i}" for i in ancestors(nodes, roots, sums) if i in sums]
        return [prefix + line for line in (*found, *source.assignments(program, chosen, _LOADS))]

    def along(roots: list[int], body: list[str]) -> list[str]:
        head = "for start in range(0, units, LANES):", "    j = start + tl.arange(0, LANES)"
        return [*head, *lines(roots, "    "), *(f"    {line}" for line in body)]

    for level in sorted({levels[i] for i in sums}):
        now = [(i, nodes[i].op, nodes[i].arguments[0]) for i in sums if levels[i] == level]
        passes += [f"lanes{i} = tl.full([LANES], {_STARTS[op]}, summed)" for i, op, _ in now]
        passes += along(
            [x for _, _, x in now],
            [
                f"lanes{i} = {'tl.maximum' if op == 'max' else 'tl.add'}"
                f"(lanes{i}, tl.where(j < units, v{x}, {_STARTS[op]}))"
                for i, op, x in now
            ],
        )
        passes += [f"sum{i} = tl.{op}(lanes{i}, 0, keep_dims=True)" for i, op, _ in now]
    wide = [(k, i) for k, i in results if nodes[i].width > 1]
    narrow = [(k, i) for k, i in results if nodes[i].width == 1]
    stores = [
        f"tl.store(Output{k} + row * units + j, tl.where(real, v{i}, 0), j < units)"
        for k, i in wide
    ]
    passes += along([i for _, i in wide], stores) if wide else []
    passes += lines([i for _, i in narrow], "")
    passes += [f"tl.store(Output{k} + row, tl.where(real, v{i}, 0))" for k, i in narrow]

    parameters = [*source.input_parameters(program), *(f"Output{k}," for k, _ in results)]
    return source.kernel(source.filled(TEMPLATE, parameters=parameters, passes=passes), "each_row")
