"""The linear scan as a Function. Its derivatives are linear scans, so every order runs in kernels.

y_t = u_t + (1 - leak) ⊙ y_prev + after_t ⊙ ((before_prev ⊙ y_prev) W)
"""

import functools
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from rnn_layer import kernels
from rnn_layer.autograd import routing
from rnn_layer.autograd.routing import Route
from rnn_layer.kernels import reference
from rnn_layer.kernels.interface import Kernels, sum_dtype
from rnn_layer.kernels.timeline import Timeline, masked


def _times(values: Tensor, factor: Tensor | None) -> Tensor:
    return values if factor is None else values * factor


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, weight, initial, leak, after, before, lengths, resets, reverse, backend = arguments
    run = kernels.load(backend, inputs.device).scan
    return run(inputs, weight, initial, leak, after, before, Timeline(lengths, resets, reverse))


def _fake(inputs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    final = inputs.new_empty(inputs.shape[1:], dtype=sum_dtype(inputs.dtype))
    return inputs.new_empty(inputs.shape), final


_operator = routing.operator(
    "linear_scan",
    "(Tensor inputs, Tensor weight, Tensor? initial, Tensor? leak, Tensor? after, Tensor? before,"
    " Tensor? lengths, Tensor? resets, bool reverse, str backend) -> (Tensor, Tensor)",
    _run,
    _fake,
)
routing.register_row_vmap(_operator, (1, None, 0, None, 1, 1, 0, 1, None, None), (1, 0))


class LinearScan(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        direct = routing.route(arguments) is Route.DIRECT
        return _run(*arguments) if direct else _operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        routing.save(ctx, (output[0], inputs[1], *inputs[3:]), for_forward=True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        y, weight, leak, after, before, lengths, resets, reverse, backend = routing.saved(ctx)
        forwards, backwards = (
            Timeline(lengths, resets, reverse),
            Timeline(lengths, resets, not reverse),
        )
        _, needs_weight, needs_initial, needs_leak, needs_after, needs_before, *_ = (
            ctx.needs_input_grad
        )
        with routing.without_autocast():
            # The adjoint is the same scan reversed, with W transposed and the two factors swapped.
            bar, bar_first = scan(
                grads[0], weight.T, grads[1], leak, before, after, backwards, backend=backend
            )
            received, returned = forwards.previous(_times(y, before)), _times(bar, after)
            return (
                bar,
                reference.outer(received, returned) if needs_weight else None,
                bar_first if needs_initial else None,
                -(bar * forwards.previous(y)).sum((0, 1), dtype=leak.dtype) if needs_leak else None,
                bar * (received @ weight) if needs_after else None,
                y * (backwards.previous(returned) @ weight.T) if needs_before else None,
                *[None] * 4,
            )

    @staticmethod
    def jvp(ctx: Any, *dots: Any) -> tuple[Tensor, Tensor]:
        y, weight, leak, after, before, lengths, resets, reverse, backend = routing.saved(ctx)
        inputs, dot_weight, dot_initial, dot_leak, dot_after, dot_before = dots[:6]
        timeline = Timeline(lengths, resets, reverse)
        with routing.without_autocast():
            received = timeline.previous(_times(y, before))
            inputs = masked(inputs, timeline.real(y.shape[0])) + _times(
                received @ dot_weight, after
            )
            if dot_leak is not None:
                inputs = (inputs - dot_leak * timeline.previous(y)).to(y.dtype)
            if dot_after is not None:
                inputs = inputs + dot_after * (received @ weight)
            if dot_before is not None:
                inputs = inputs + _times(timeline.previous(dot_before * y) @ weight, after)
            return scan(inputs, weight, dot_initial, leak, after, before, timeline, backend=backend)


_operator.register_autograd(LinearScan.backward, setup_context=LinearScan.setup_context)


def scan(*arguments: Any, backend: str) -> tuple[Tensor, Tensor]:
    """`Kernels.scan`, differentiable to every order."""
    *tensors, timeline = arguments
    if routing.route(tensors) is not Route.COMPOSITE:
        return LinearScan.apply(*tensors, *timeline, backend)
    if routing.in_forward_mode():
        return functools.partial(reference.scan, flush=False)(*arguments)
    return _operator(*tensors, *timeline, backend)


@functools.cache
def differentiable(backend: str) -> Kernels:
    """Kernels that autograd can follow: plain torch, apart from the back end's time loop."""
    loop = functools.partial(scan, backend=backend)
    replaced = {"scan": loop, "bptt": functools.partial(reference.bptt, scan=loop)}
    return cast(Kernels, SimpleNamespace(**vars(reference) | replaced))
