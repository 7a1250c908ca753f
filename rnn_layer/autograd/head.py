"""A linear layer and softmax cross-entropy, as one autograd node that never holds all logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnn_layer import kernels
from rnn_layer.autograd import routing, softmax, tiny
from rnn_layer.autograd.routing import Route
from rnn_layer.autograd.softmax import Head, HeadGradients
from rnn_layer.kernels import reference
from rnn_layer.kernels.interface import sum_dtype

HEAD_SCHEMA = (
    "Tensor weight, Tensor? bias_out, Tensor targets, Tensor? mask, Tensor? class_weight,"
    " float label_smoothing, str reduction"
)


def _forward(features: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *fields, backend, needs = arguments
    head = Head(*fields)
    losses, unscaled = softmax.run(kernels.load(backend, features.device), head, features, needs)
    factor = softmax.reduction_factor(head)
    return softmax.reduce(head, losses, factor), factor, *unscaled


def fake_loss(head: Head) -> tuple[Tensor, Tensor]:
    shape = head.targets.shape[:1] if head.reduction == "none" else ()
    dtype = sum_dtype(head.weight.dtype)
    return head.weight.new_empty(shape, dtype=dtype), head.weight.new_empty((), dtype=dtype)


def _fake_gradients(features: Tensor, weight: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    dtype = sum_dtype(weight.dtype)
    layouts = (features.shape, features.dtype), (weight.shape, dtype), (weight.shape[:1], dtype)
    return [
        weight.new_empty(shape, dtype=kind) if needed else None
        for needed, (shape, kind) in zip(needs, layouts, strict=True)
    ]


def _weighted_gradients(features: Tensor, *arguments: Any) -> HeadGradients:
    *fields, backend, needs, scale = arguments
    return softmax.run(
        kernels.load(backend, features.device), Head(*fields), features, needs, scale
    )[1]


_SCHEMA = f"Tensor features, {HEAD_SCHEMA}, str backend, bool[] needs"
_operator = routing.operator(
    "linear_cross_entropy",
    f"({_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    lambda h, *rest: (*fake_loss(Head(*rest[:-2])), *_fake_gradients(h, rest[0], rest[-1])),
)
_backward_operator = routing.operator(
    "linear_cross_entropy_backward",
    f"({_SCHEMA}, Tensor? scale) -> (Tensor, Tensor, Tensor)",
    _weighted_gradients,
    lambda h, *rest: tuple(_fake_gradients(h, rest[0], rest[-2])),
)


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor | None]) -> None:
    routing.save(ctx, (*inputs, *output[1:]))


def _keep_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor | None]) -> None:
    _keep(ctx, inputs, output)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(extra for extra in output[1:] if extra is not None))


def _differentiate(ctx: Any, grad_loss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    features, *fields, backend, formed, factor, grad_features, grad_weight, grad_bias = (
        routing.saved(ctx)
    )
    head, needs = Head(*fields), list(ctx.needs_input_grad[:3])
    if grad_loss is None:
        return (None,) * len(ctx.needs_input_grad)
    unscaled = HeadGradients(grad_features, grad_weight, grad_bias) if formed == needs else None
    found = routing.backward_route((features, grad_loss))
    grads: Sequence[Tensor | None]
    with routing.without_autocast():
        if found is Route.TRANSFORMED:
            grads = softmax.backward(
                reference, head, features, grad_loss, factor, needs, eager=False
            )
        elif found is Route.DIRECT:
            chosen = kernels.load(backend, features.device)
            grads = softmax.backward(chosen, head, features, grad_loss, factor, needs, unscaled)
        elif head.reduction == "none":
            grads = _backward_operator(features, *head, backend, needs, grad_loss)
        else:
            unscaled = unscaled or _backward_operator(features, *head, backend, needs, None)
            grads = softmax.backward(
                reference, head, features, grad_loss, factor, needs, unscaled, eager=False
            )
    return *grads, *[None] * (len(ctx.needs_input_grad) - 3)


_operator.register_autograd(_differentiate, setup_context=_keep_operator)


class LinearCrossEntropy(torch.autograd.Function):
    """Takes the features, the fields of `Head`, the back end, and which gradients to form early."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        output = _forward(*arguments)
        _keep(ctx, arguments, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _differentiate(ctx, *grads)


def composite_loss(features: Tensor, head: Head) -> Tensor:
    """The loss in plain torch. With no time loop to speed up, this serves every transform."""
    losses, _ = softmax.run(reference, head, features, eager=False)
    return softmax.reduce(head, losses, softmax.reduction_factor(head))


def has_learned_targets(head: Head) -> bool:
    return any(routing.wanted((head.targets, head.class_weight)))


def linear_cross_entropy(features: Tensor, *arguments: Any) -> Tensor:
    """The loss, from the features (N, H), the fields of `Head` and the back end."""
    head, found = Head(*arguments[:-1]), routing.route((features, *arguments))
    with routing.without_autocast():
        if found in (Route.TRANSFORMED, Route.COMPOSITE) or has_learned_targets(head):
            return composite_loss(features, head)
        if found is Route.DIRECT and tiny.suits_head(features, head, arguments[-1]):
            return tiny.run_head(features, head)
        # Forming the gradients beside the logits saves computing the logits twice.
        early = head.reduction != "none" and not torch.compiler.is_exporting()
        needs = [early and needed for needed in routing.wanted((features, head.weight, head.bias))]
        if found is Route.OPERATOR:
            return _operator(features, *arguments, needs)[0]
        return LinearCrossEntropy.apply(features, *arguments, needs)
