"""The kernels in plain torch, for every device and dtype. `interface` documents the arguments.

Nothing here works in place, so autograd and `torch.func` can differentiate it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer.kernels.interface import Loop, Results
from rnn_layer.kernels.timeline import Timeline, masked, walk
from rnn_layer.programs import noise
from rnn_layer.programs.primitives import PRIMITIVES, sum_dtype
from rnn_layer.programs.program import Node, Program, ancestors, descendants, parse

CHUNK_BYTES = 16 << 20

empty = Tensor.new_empty


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    spare: Tensor | None = None,
) -> Tensor:
    return masked(F.linear(masked(x, mask), weight, bias), mask)


def as_rows(values: Tensor) -> Tensor:
    return values.reshape(values.shape[:-1].numel(), values.shape[-1])


def outer(
    left: Tensor, right: Tensor, mask: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    dtype = sum_dtype(left.dtype)
    left, right = as_rows(masked(left, mask)).to(dtype), as_rows(masked(right, mask)).to(dtype)
    return left.T @ right if total is None else torch.addmm(total, left.T, right)


def look_up(ids: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    columns = F.embedding(ids, weight.T)
    return columns if bias is None else columns + bias


def sum_by_id(left: Tensor, ids: Tensor, count: int) -> Tensor:
    rows = as_rows(left).to(sum_dtype(left.dtype))
    # The gradient of an embedding, which unlike `index_add` repeats bit for bit on a GPU.
    return torch.ops.aten.embedding_dense_backward(rows, ids.reshape(-1), count, -1, False).T


def _evaluate(node: Node, loop: Loop, *arguments: Tensor) -> Tensor:
    """One node, for one step (B, units) or for all (T, B, units). Any axis may be broadcast."""
    op, width, _, detail = node
    dtype = sum_dtype(loop.frame.dtype)
    if op == "sequence":
        return Timeline(loop.lengths).filled(loop.sequences[detail]).to(dtype)
    if op == "constant":
        return torch.atleast_1d(loop.constants[detail].to(dtype))
    if op == "literal":
        return loop.frame.new_full((1,), float(detail), dtype=dtype)
    if op == "uniform":
        assert loop.keys is not None
        return noise.uniform(loop.keys, detail, width, dtype)
    if op == "one_hot":
        assert loop.keys is not None
        return (torch.arange(width, device=loop.keys.device) == loop.keys[..., :1]).to(dtype)
    x = arguments[0]
    if op == "spread":
        return x.expand(*x.shape[:-1], width)
    if op in PRIMITIVES:
        return PRIMITIVES[op].run(*arguments)
    if op == "product":
        matrix = loop.matrices[detail[0]]
        return (x.to(matrix.dtype) @ (matrix.T if detail[1] else matrix)).to(dtype)
    if op == "slice":
        return x[..., detail : detail + width]
    if op == "cat":
        leading = torch.broadcast_tensors(*(part[..., :1] for part in arguments))[0].shape[:-1]
        return torch.cat([part.expand(*leading, part.shape[-1]) for part in arguments], -1)
    if op in ("sum", "max"):
        return x.sum(-1, keepdim=True) if op == "sum" else x.amax(-1, keepdim=True)
    units = torch.tensor(detail, device=x.device)
    if op == "gather":
        return x.index_select(-1, units)
    return x.new_zeros(*x.shape[:-1], width).index_add(-1, units, x)


@functools.lru_cache(1024)
def _schedule(program: Program) -> tuple[list[Node], list[int], list[int]]:
    """The nodes; those that can be computed for all steps at once; and those that must wait."""
    nodes = [
        node._replace(op="spread", arguments=node.arguments[:1]) if node.op == "function" else node
        for node in program.nodes
    ]
    live = ancestors(nodes, (*program.carries, *program.outputs, *program.totals))
    waiting = descendants(nodes, (i for i in live if nodes[i].op == "carry"))
    return nodes, [i for i in live if i not in waiting], [i for i in live if i in waiting]


def time_loop(loop: Loop) -> Results:
    program, (steps, rows, _), dtype = parse(loop.program), loop.frame.shape, loop.frame.dtype
    nodes, at_once, in_turn = _schedule(program)
    values: dict[int, Tensor] = {}
    for i in at_once:
        values[i] = _evaluate(nodes[i], loop, *(values[a] for a in nodes[i].arguments))
    results = *program.outputs, *program.totals
    read = {*program.carries, *results, *(a for i in in_turn for a in nodes[i].arguments)}
    by_step = {i: values[i].unbind() for i in at_once if i in read and values[i].dim() == 3}

    def advance(t: int, carries: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        values.update((i, each[t]) for i, each in by_step.items())
        for i in in_turn:
            node = nodes[i]
            if node.op == "carry":
                values[i] = carries[node.detail]
            else:
                values[i] = _evaluate(node, loop, *[values[a] for a in node.arguments])
        return [whole(i) for i in program.carries], [whole(i) for i in results]

    def whole(i: int) -> Tensor:
        shape = rows, nodes[i].width
        return values[i] if values[i].shape == shape else values[i].expand(shape)

    initial: Any = [carry.to(sum_dtype(dtype)) for carry in loop.initial] or [
        loop.frame.new_zeros((rows, width), dtype=sum_dtype(dtype))
        for width in program.widths(program.carries)
    ]
    finals, stacks = walk(advance, initial, steps, Timeline(loop.lengths, None, loop.reverse))
    count = len(program.outputs)
    return Results(
        [final.clone(memory_format=torch.contiguous_format) for final in finals],
        [stack.to(dtype) for stack in stacks[:count]],
        [stack.sum((0, 1) if loop.pools_rows else 0) for stack in stacks[count:]],
    )
