"""Products that read the right operand where it lies: for a few columns, or a few uses of it."""

from rnn_layer.kernels.cpu.lanes import sum_lanes
from rnn_layer.kernels.cpu.simd import (
    Reals,
    Table,
    clear,
    helper,
    lanes_of,
    load,
    store,
    zeros_like,
)


@helper
def multiply_thin(
    targets: Table,
    lefts: Table,
    rows: int,
    right: Reals,
    right_step: int,
    right_column: int,
    depth: int,
    first: int,
    last: int,
) -> None:
    """targets[i][j] = Σ_k lefts[i][k] * right[k, j]. One of the two strides must be 1."""
    lanes, zero = lanes_of(right), zeros_like(right)
    if right_step == 1:
        for j in range(first, last, 4):  # near the end, the last column stands in for the others
            j1, j2, j3 = min(j + 1, last - 1), min(j + 2, last - 1), min(j + 3, last - 1)
            for i in range(rows):
                a, b, c, d = zero, zero, zero, zero
                for k in range(0, depth, lanes):
                    x, column = load(lefts[i] + k, depth - k), right + k
                    a += x * load(column + j * right_column, depth - k)
                    b += x * load(column + j1 * right_column, depth - k)
                    c += x * load(column + j2 * right_column, depth - k)
                    d += x * load(column + j3 * right_column, depth - k)
                target = targets[i]
                target[j], target[j1] = sum_lanes(a), sum_lanes(b)
                target[j2], target[j3] = sum_lanes(c), sum_lanes(d)
        return
    for i in range(rows):
        clear(targets[i] + first, last - first)
    k = 0
    while k < depth:
        line, count = right + k * right_step, 4 if k + 4 <= depth else 1
        for i in range(rows):
            x, target = lefts[i] + k, targets[i]
            for j in range(first, last, lanes):
                terms = x[0] * load(line + j, last - j)
                if count == 4:
                    terms += x[1] * load(line + (right_step + j), last - j)
                    terms += x[2] * load(line + (2 * right_step + j), last - j)
                    terms += x[3] * load(line + (3 * right_step + j), last - j)
                store(target + j, lanes, load(target + j, lanes) + terms)
        k += count
