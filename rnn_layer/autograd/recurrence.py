"""One layer's input projection and time loop, as one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnn_layer import kernels
from rnn_layer.autograd import bptt, routing, tiny
from rnn_layer.autograd.bptt import Layer, Observer, PerInput
from rnn_layer.autograd.routing import Route
from rnn_layer.autograd.scan import differentiable
from rnn_layer.kernels import reference
from rnn_layer.kernels.interface import sum_dtype

LAYER_SCHEMA = (
    "Tensor x, Tensor? weight_ih, Tensor? bias, Tensor weight_hh, Tensor? initial, Tensor? leak,"
    " Tensor? noise, Tensor? lengths, Tensor? resets, bool reverse, str nonlinearity, str backend"
)
LAYER_FIELDS, LAYER_GRADIENTS = len(Layer._fields), len(PerInput._fields)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    layer = Layer(*arguments)
    return bptt.forward(kernels.load(layer.backend, layer.x.device), layer)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    layer = Layer(*arguments)
    weight = layer.weight_hh
    shape = (*layer.x.shape[:2], weight.shape[0])
    final = weight.new_empty(shape[1:], dtype=sum_dtype(weight.dtype))
    return weight.new_empty(shape), final, None if layer.leak is None else weight.new_empty(shape)


def like_inputs(grads: Sequence[Tensor | None], inputs: Sequence[Any]) -> list[Tensor | None]:
    return [
        None if g is None else g.to(value.dtype) for g, value in zip(grads, inputs, strict=False)
    ]


def fake_gradients(needs: Sequence[bool], inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
    pairs = zip(needs, inputs, strict=False)
    return tuple(value.new_empty(value.shape) if needed else None for needed, value in pairs)


def _backward(*arguments: Any) -> list[Tensor | None]:
    layer = Layer(*arguments[:LAYER_FIELDS])
    grads, _ = bptt.backward(
        kernels.load(layer.backend, layer.x.device), layer, *arguments[LAYER_FIELDS:]
    )
    return like_inputs(grads, layer)


_operator = routing.operator(
    "recurrence", f"({LAYER_SCHEMA}) -> (Tensor, Tensor, Tensor)", _forward, _fake_forward
)
_backward_operator = routing.operator(
    "recurrence_backward",
    f"({LAYER_SCHEMA}, Tensor states, Tensor? activations, Tensor? grad_states, Tensor? grad_final,"
    f" bool[] needs) -> ({', '.join(['Tensor'] * LAYER_GRADIENTS)})",
    _backward,
    lambda *arguments: fake_gradients(arguments[-1], arguments),
)
_ROW_AXES = dict.fromkeys(Layer._fields) | {
    "x": 1,
    "initial": 0,
    "noise": 1,
    "lengths": 0,
    "resets": 1,
}
routing.register_row_vmap(_operator, list(_ROW_AXES.values()), (1, 0, 1))


def _keep(ctx: Any, inputs: Sequence[Any], output: Any, for_forward: bool = False) -> None:
    states, _, activations = output
    routing.save(ctx, (*inputs, states, activations), for_forward)
    ctx.set_materialize_grads(False)
    if activations is not None:
        ctx.mark_non_differentiable(activations)


def _differentiate(
    ctx: Any,
    grad_states: Tensor | None,
    grad_final: Tensor | None,
    *_: Any,
    observer: Observer | None = None,
) -> tuple[Tensor | None, ...]:
    *inputs, states, activations = routing.saved(ctx)
    layer, needs = Layer(*inputs), list(ctx.needs_input_grad[:LAYER_GRADIENTS])
    found = routing.backward_route((states, grad_states, grad_final))
    if found is Route.OPERATOR:
        grads = _backward_operator(*layer, states, activations, grad_states, grad_final, needs)
    else:
        with routing.without_autocast():
            if found is Route.DIRECT:
                chosen = kernels.load(layer.backend, states.device)
            else:
                chosen = differentiable(layer.backend)
                activations = bptt.recompute_activations(layer, states)
            grads, totals = bptt.backward(
                chosen,
                layer,
                states,
                activations,
                grad_states,
                grad_final,
                needs,
                observer is not None,
            )
        if observer is not None and totals is not None:
            observer.saw_backward(totals)
    return *grads, *[None] * (len(ctx.needs_input_grad) - LAYER_GRADIENTS)


_operator.register_autograd(
    _differentiate, setup_context=lambda ctx, inputs, output: _keep(ctx, inputs, output)
)


class Recurrence(torch.autograd.Function):
    """Takes the fields of `Layer` and an observer; gives what `bptt.forward` does."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, ctx.observer = arguments
        output = _forward(*inputs)
        _keep(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _differentiate(ctx, *grads, observer=ctx.observer)


class TransformedRecurrence(torch.autograd.Function):
    """`Recurrence` in the form that `torch.func` needs, which costs several times more to call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _keep(ctx, inputs, output, for_forward=True)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _differentiate(ctx, *grads)

    @staticmethod
    def jvp(ctx: Any, *dots: Any) -> Any:
        *inputs, states, _ = routing.saved(ctx)
        layer = Layer(*inputs)
        with routing.without_autocast():
            given = PerInput(*dots[:LAYER_GRADIENTS])
            return *bptt.tangents(differentiable(layer.backend), layer, states, given), None


def recurrence(*arguments: Any, observer: Observer | None = None) -> tuple[Tensor, Tensor]:
    """Every state and the final one, from the fields of `Layer`."""
    layer, found = Layer(*arguments), routing.route(arguments)
    if observer is not None and found is not Route.DIRECT:
        raise RuntimeError("trace needs eager tensors: it cannot see into torch.func or an export")
    with routing.without_autocast():
        if found is Route.OPERATOR:
            output = _operator(*arguments)
        elif found is Route.TRANSFORMED:
            output = TransformedRecurrence.apply(*arguments)
        elif found is Route.COMPOSITE:
            output = bptt.forward(reference, layer)
        elif tiny.suits_layer(layer):
            return tiny.run_layer(layer, observer)
        elif any(routing.wanted(arguments[:LAYER_GRADIENTS])):
            output = Recurrence.apply(*arguments, observer)
        else:
            output = _forward(*arguments)
    states, final, activations = output
    if observer is not None:
        observer.saw_forward(layer, states, activations)
    return states, final
