"""The time loop as one persistent launch, for any program with one square product.

A block keeps the weights of N units on the chip, and takes M rows through all of time. K is H
rounded up. If N is less than K, the blocks that share rows meet at a counter before each product.
"""

import functools
from typing import Any

from rnn_layer.kernels.cuda import source
from rnn_layer.programs.program import INPUTS, Program, descendants

TEMPLATE = """
@triton.jit(do_not_specialize=["steps", "rows", "first_row", "first_step", "last_step"])
def time_loop(
    # <parameters>
    Weight,  # (H, H), a row for each unit that it feeds
    Sent,  # (2, B, H) or None: the product's operand, for the other blocks
    Lengths, Arrivals, steps, rows, units, first_row, first_step, last_step,
    REVERSE: tl.constexpr, SENDS: tl.constexpr, RECEIVES: tl.constexpr, TF32: tl.constexpr,
    NEGLIGIBLE: tl.constexpr, K: tl.constexpr, N: tl.constexpr, M: tl.constexpr,
):
    working: tl.constexpr = Weight.dtype.element_ty
    summed: tl.constexpr = tl.float64 if working == tl.float64 else tl.float32
    k = tl.arange(0, K)
    n = tl.program_id(1) * N + tl.arange(0, N)[:, None]
    r = first_row + tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[None, :]
    inside = (n < units) & (r < rows)
    weight = tl.load(Weight + n * units + k[None, :], (n < units) & (k[None, :] < units), 0.0)
    if TF32:
        weight = round_to_tf32(weight)
    length = tl.where(r < rows, steps, 0)
    if Lengths is not None:
        length = tl.load(Lengths + r, r < rows, 0).to(tl.int32)
    # <begin>

    for step in range(first_step, last_step):
        t = steps - 1 - step if REVERSE else step
        row = tl.cast(t, tl.int64) * rows + r
        wanted = (t < length) & (n < units)
        # <before>
        operand = tl.where(wanted, operand, 0).to(working)
        if N != K:
            sent, counter = Sent + ((step % 2) * rows + r) * units, Arrivals + tl.program_id(0) * 32
            if SENDS:
                tl.store(sent + n, operand, inside)
                tl.debug_barrier()  # every thread's store comes before the block's release
                tl.atomic_add(counter, 1, sem="release")
            if RECEIVES:  # the launch is cooperative, so every block is running and this wait ends
                expected = (tl.cast(step, tl.int64) + 1) * tl.num_programs(1)
                while tl.atomic_add(counter, 0, sem="acquire") < expected:
                    pass
                known = (r < rows) & (k[:, None] < units)
                operand = tl.load(sent + k[:, None], known, 0.0, cache_modifier=".cg")
        if RECEIVES:
            if M == 1:
                terms = weight.to(summed) * tl.reshape(operand, [1, K]).to(summed)
                product = tl.sum(terms, 1)[:, None]
            elif TF32:
                product = tl.dot(weight, round_to_tf32(operand), input_precision="tf32")
            else:
                product = tl.dot(weight, operand, input_precision="ieee")
            # <after>
    # <end>
"""

_LOADS = {
    "wide": "n",
    "carry": "carry{k}",
    "constant": "tl.load(Constant{k} + r * by_row{k} + {units} + 0 * n, inside, 0.0).to(summed)",
    "sequence": "tl.load(Sequence{k} + row * width{k} + {units} + 0 * n, wanted, 0.0).to(summed)",
    "product": "product",
}


def units_of(program: Program) -> int | None:
    """H, if this loop can run the program."""
    nodes = program.nodes
    products = [node for node in nodes if node.op == "product"]
    if len(products) != 1:
        return None
    units, results = products[0].width, (*program.carries, *program.outputs, *program.totals)
    known = {*source.EXPRESSIONS, *INPUTS, "literal", "product"}
    fits = all(node.op in known and node.width in (1, units) for node in nodes)
    return (
        units
        if fits and set(program.widths((*results, *products[0].arguments))) == {units}
        else None
    )


@functools.lru_cache(256)
def kernel(program: Program) -> Any:
    nodes = program.nodes
    (product,) = (i for i, node in enumerate(nodes) if node.op == "product")
    varying = descendants(
        nodes, (i for i, n in enumerate(nodes) if n.op in ("carry", "sequence", "product"))
    )
    after = descendants(nodes, [product])
    carries, outputs, totals = (
        list(enumerate(g)) for g in (program.carries, program.outputs, program.totals)
    )

    def lines(chosen: set[int]) -> list[str]:
        return source.assignments(program, sorted(chosen), _LOADS)

    text = source.filled(
        TEMPLATE,
        parameters=[
            *source.input_parameters(program),
            *(f"Carry{k}," for k, _ in carries),
            *(f"Output{k}," for k, _ in outputs),
            *(f"Total{k}," for k, _ in totals),
        ],
        begin=[
            *(f"carry{k} = tl.load(Carry{k} + r * units + n, inside, 0.0)" for k, _ in carries),
            *(f"total{k} = tl.load(Total{k} + r * units + n, inside, 0.0)" for k, _ in totals),
            *lines(set(range(len(nodes))) - varying),
        ],
        before=[*lines(varying - after), f"operand = v{nodes[product].arguments[0]}"],
        after=[
            *lines(after),
            *(
                f"tl.store(Output{k} + row * units + n, tl.where(wanted, v{i}, 0), inside)"
                for k, i in outputs
            ),
            *(f"total{k} += tl.where(wanted, v{i}, 0).to(tl.float64)" for k, i in totals),
            *(f"carry{k} = tl.where(wanted, v{i}, carry{k})" for k, i in carries),
        ],
        end=[
            *(f"tl.store(Carry{k} + r * units + n, carry{k}, inside)" for k, _ in carries),
            *(f"tl.store(Total{k} + r * units + n, total{k}, inside)" for k, _ in totals),
        ],
    )
    return source.kernel(text, "time_loop")
