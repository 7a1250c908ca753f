"""A step on plain tensors, through all of time: in Python, as an export's node, or in segments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnn_layer.autograd import routing
from rnn_layer.kernels import script
from rnn_layer.kernels.timeline import Timeline, choose, walk

Tensors = list[Tensor]
Step = Callable[[Tensors, Tensors], tuple[Sequence[Tensor], Sequence[Tensor]]]

MOST_BRIEF_STEPS, MOST_BRIEF_PRODUCTS = 5, 1 << 22


def is_brief(steps: int, products: int) -> bool:
    """The plain loop would be done before a step is recorded, or an operator called.

    The sizes may be symbolic, and `and` would tie them down.
    """
    return (steps <= MOST_BRIEF_STEPS) & (steps * products <= MOST_BRIEF_PRODUCTS)


def plain_loop(
    step: Step, carries: Tensors, xs: Tensors, steps: int, timeline: Timeline
) -> tuple[Tensors, Tensors]:
    """The final carries and the stacked outputs."""
    rows = None if timeline.lengths is None else timeline.lengths.shape
    xs = [timeline.filled(x) if x.shape[1:2] == rows else x for x in xs]
    if routing.is_exporting():
        return _scan_node(step, carries, xs, steps, timeline)
    slices = [x.unbind() for x in xs]
    return walk(lambda t, now: step(now, [x[t] for x in slices]), carries, steps, timeline)


def _scan_node(
    step: Step, carries: Tensors, xs: Tensors, steps: int, timeline: Timeline
) -> tuple[Tensors, Tensors]:
    """Torch's own scan, which leaves T free, and which becomes a Scan in ONNX."""
    from torch._higher_order_ops import scan

    real, count = timeline.real(steps), len(xs)
    clock = torch.zeros(steps, device=(*carries, *xs)[0].device)  # it needs something to scan

    def body(now: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        following, outputs = step(now, inputs[:count])
        if real is not None:
            following = [choose(inputs[-1], *pair) for pair in zip(following, now, strict=True)]
            outputs = [choose(inputs[-1], y, torch.zeros_like(y)) for y in outputs]
        # It refuses a tensor that is returned twice, and a carry whose strides change.
        dense = [c.clone(memory_format=torch.contiguous_format) for c in (*following, *outputs)]
        return dense[: len(now)], dense[len(now) :] or [inputs[-1].clone()]

    inputs = [*xs, real] if real is not None else xs or [clock]
    initial = [carry.clone(memory_format=torch.contiguous_format) for carry in carries]
    finals, outputs = scan(
        body, initial, [x.flip(0) for x in inputs] if timeline.reverse else inputs
    )
    return finals, [y.flip(0) for y in outputs] if timeline.reverse else outputs


def in_segments(
    run: Callable[[Tensors, Tensors, int, Timeline], tuple[Sequence[Tensor], Sequence[Tensor]]],
    carries: Tensors,
    xs: Tensors,
    steps: int,
    timeline: Timeline,
    segment: int,
    others: Sequence[Any] = (),
) -> tuple[Tensors, Tensors]:
    """Run a loop a span at a time, keep only the carries between spans, and recompute in backward.

    `others` are further tensors that `run` reads.
    """
    read = [t for t in (*carries, *xs, *others) if isinstance(t, Tensor) and not t.is_inference()]
    versions = [tensor._version for tensor in read]

    def again(*arguments: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        if versions != [tensor._version for tensor in read]:
            raise RuntimeError("a tensor that backward needs was modified by an inplace operation")
        return run(*arguments)

    pieces, starts = [x.split(segment) for x in xs], range(0, steps, segment)
    outputs: list[Sequence[Tensor]] = [()] * len(starts)
    for start in reversed(starts) if timeline.reverse else starts:
        k, stop = start // segment, min(start + segment, steps)
        arguments = (
            list(carries),
            [x[k] for x in pieces],
            stop - start,
            timeline.window(start, stop),
        )
        if torch.is_grad_enabled():
            script.forbid()  # a checkpoint hides from it what backward will need
            from torch.utils.checkpoint import checkpoint

            carries, outputs[k] = checkpoint(again, *arguments, use_reentrant=False)
        else:
            carries, outputs[k] = run(*arguments)  # type: ignore[assignment]
    return list(carries), [torch.cat(column) for column in zip(*outputs, strict=True)]
