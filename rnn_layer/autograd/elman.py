"""The whole network, equations (1) to (12), as one autograd node.

With a segment length it keeps one state for each segment, and backward computes the rest again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnn_layer import kernels
from rnn_layer.autograd import bptt, head, recurrence, routing, softmax
from rnn_layer.autograd.bptt import Layer, Observer
from rnn_layer.autograd.noise import seeded_noise
from rnn_layer.autograd.recurrence import LAYER_FIELDS, LAYER_GRADIENTS
from rnn_layer.autograd.routing import Route
from rnn_layer.autograd.scan import differentiable
from rnn_layer.autograd.softmax import Head, HeadGradients, joined
from rnn_layer.kernels.interface import sum_dtype

_HEAD = slice(LAYER_FIELDS, LAYER_FIELDS + len(Head._fields))
_FIELDS = _HEAD.stop + 4


class Network(NamedTuple):
    layer: Layer  # forward in time, and without its noise
    head: Head
    per_step: bool  # or else the head reads the final state
    seed: Tensor | None
    noise_std: float
    segment: int | None

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "Network":
        return cls(
            Layer(*arguments[:LAYER_FIELDS]),
            Head(*arguments[_HEAD]),
            *arguments[_HEAD.stop : _FIELDS],
        )

    def spans(self) -> list[tuple[int, int]]:
        steps = self.layer.x.shape[0]
        length = self.segment or steps
        return [(start, min(start + length, steps)) for start in range(0, steps, length)]

    def whole_layer(self) -> Layer:
        return self.layer._replace(noise=self.noise(0, self.layer.x.shape[0]))

    def noise(self, start: int, stop: int) -> Tensor | None:
        if self.seed is None:
            return None
        steps, rows = self.layer.x.shape[:2]
        return seeded_noise(
            self.seed, self.layer.weight_hh, steps, rows, start, stop, self.noise_std
        )

    def window(self, start: int, stop: int, initial: Tensor | None) -> tuple[Layer, Head, slice]:
        """The layer and the head for some steps, and the rows of the loss that they make."""
        layer = self.layer
        if stop - start == layer.x.shape[0]:
            return self.whole_layer() if self.seed is not None else layer, self.head, slice(None)
        lengths, resets, _ = layer.timeline.window(start, stop)
        x, noise = layer.x[start:stop], self.noise(start, stop)
        rows = slice(start * x.shape[1], stop * x.shape[1])
        layer = layer._replace(x=x, initial=initial, noise=noise, lengths=lengths, resets=resets)
        return layer, self.head.rows(rows), rows


class Kept(NamedTuple):
    """What forward leaves for backward. Segments leave only the first two."""

    factor: Tensor
    ends: Tensor  # (segments, B, H): the state after each segment
    states: Tensor | None = None
    activations: Tensor | None = None
    grad_features: Tensor | None = None  # these three are unscaled
    grad_weight: Tensor | None = None
    grad_bias: Tensor | None = None


def _head_needs(needs: Sequence[bool]) -> list[bool]:
    return [any(needs[:LAYER_GRADIENTS]), *needs[_HEAD][:2]]


def forward(
    network: Network, needs: Sequence[bool], observer: Observer | None = None
) -> tuple[Tensor, Tensor, Kept]:
    chosen = kernels.load(network.layer.backend, network.layer.x.device)
    spans = network.spans()
    keeps = len(spans) == 1 and any(needs)
    early = (
        _head_needs(needs) if keeps and network.head.reduction != "none" else softmax.NO_GRADIENTS
    )
    # Allocated up front: small survivors between the segments' buffers would fragment the heap.
    weight, observed = network.layer.weight_hh, []
    ends = weight.new_empty(
        (len(spans), network.layer.x.shape[1], len(weight)), dtype=sum_dtype(weight.dtype)
    )
    losses = ends.new_empty(len(network.head.targets))
    for index, span in enumerate(spans):
        layer, part, rows = network.window(
            *span, ends[index - 1] if index else network.layer.initial
        )
        states, final, activations = bptt.forward(chosen, layer)
        ends[index] = final
        if network.per_step:
            losses[rows], unscaled = softmax.run(chosen, part, states.flatten(0, 1), early)
        if observer is not None:
            observed.append((states, states if activations is None else activations))
    if not network.per_step:
        losses, unscaled = softmax.run(chosen, network.head, final.to(states.dtype), early)
    if observer is not None:
        observer.saw_forward(network.layer, *map(joined, zip(*observed, strict=True)))
    factor = softmax.reduction_factor(network.head)
    kept = Kept(factor, ends, *((states, activations, *unscaled) if keeps else ()))
    return softmax.reduce(network.head, losses, factor), final, kept


def _add(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    return term if total is None else total if term is None else total + term


def backward(
    network: Network,
    kept: Kept,
    grad_loss: Tensor | None,
    grad_final: Tensor | None,
    needs: Sequence[bool],
    observer: Observer | None = None,
    with_graph: bool = False,
) -> list[Tensor | None]:
    """Gradients for the six tensors of the layer, then for the head's weight and bias."""
    chosen = kernels.load(network.layer.backend, network.layer.x.device)
    if with_graph:  # what was kept has no history, so compute it again with one
        network, chosen = network._replace(segment=None), differentiable(network.layer.backend)
        layer = network.whole_layer()
        states, final = recurrence.recurrence(*layer)
        kept = Kept(
            kept.factor, final.unsqueeze(0), states, bptt.recompute_activations(layer, states)
        )
    head_needs, dtype = _head_needs(needs), network.layer.weight_hh.dtype
    formed = HeadGradients(*kept[-3:]) if any(grad is not None for grad in kept[-3:]) else None
    sums: list[Tensor | None] = [None] * (LAYER_GRADIENTS + 2)

    def through_head(part: Head, features: Tensor, rows: slice) -> Tensor | None:
        """(1) to (6)"""
        if grad_loss is None:
            return None
        upstream = grad_loss[rows] if part.reduction == "none" else grad_loss
        grads = softmax.backward(
            chosen, part, features, upstream, kept.factor, head_needs, formed, not with_graph
        )
        sums[-2:] = map(_add, sums[-2:], grads[1:])
        return grads.features

    if not network.per_step:
        grad_features = through_head(network.head, kept.ends[-1].to(dtype), slice(None))
        grad_final = _add(
            grad_final, None if grad_features is None else grad_features.to(kept.ends.dtype)
        )
    grad_x, observed = [], []
    for index, span in reversed(list(enumerate(network.spans()))):
        layer, part, rows = network.window(
            *span, kept.ends[index - 1] if index else network.layer.initial
        )
        if kept.states is None:
            states, _, activations = bptt.forward(chosen, layer)
        else:
            states, activations = kept.states, kept.activations
        grad_states = through_head(part, states.flatten(0, 1), rows) if network.per_step else None
        if not head_needs[0]:
            continue
        # (7) to (12)
        grad_states = None if grad_states is None else grad_states.to(dtype).view_as(states)
        layer_needs = [*needs[:4], needs[4] or index > 0, needs[5]]
        grads, totals = bptt.backward(
            chosen,
            layer,
            states,
            activations,
            grad_states,
            grad_final,
            layer_needs,
            observer is not None,
        )
        sums[:LAYER_GRADIENTS] = map(_add, sums, grads._replace(x=None, initial=None))
        grad_final = grads.initial
        grad_x.append(grads.x)
        observed.append(totals if observer is not None else None)
    if observer is not None and observed:
        observer.saw_backward(joined(observed[::-1]))  # type: ignore[arg-type]
    sums[0] = joined(grad_x[::-1]) if needs[0] else None  # type: ignore[arg-type]
    sums[4] = grad_final if needs[4] else None
    return sums


def _differentiable_inputs(values: Sequence[Any]) -> list[Any]:
    return [*values[:LAYER_GRADIENTS], *values[_HEAD][:2]]


def _segments_forward(*arguments: Any) -> tuple[Tensor, ...]:
    loss, final, kept = forward(Network.of(arguments), ())
    return loss, final, kept.factor, kept.ends


def _fake_segments_forward(*arguments: Any) -> tuple[Tensor, ...]:
    network = Network.of(arguments)
    (steps, rows), weight = network.layer.x.shape[:2], network.layer.weight_hh
    final = weight.new_empty((rows, weight.shape[0]), dtype=sum_dtype(weight.dtype))
    loss, factor = head.fake_loss(network.head)
    return (
        loss,
        final,
        factor,
        final.new_empty(((steps - 1) // (network.segment or steps) + 1, *final.shape)),
    )


def _segments_backward(*arguments: Any) -> list[Tensor | None]:
    factor, ends, *rest = arguments[_FIELDS:]
    grads = backward(Network.of(arguments), Kept(factor, ends), *rest)
    return recurrence.like_inputs(grads, _differentiable_inputs(arguments))


_SCHEMA = (
    f"{recurrence.LAYER_SCHEMA}, {head.HEAD_SCHEMA}, bool per_step, Tensor? seed, float "
    "noise_std, int segment"
)
_segments = routing.operator(
    "elman_segments",
    f"({_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _segments_forward,
    _fake_segments_forward,
)
_segments_backward_operator = routing.operator(
    "elman_segments_backward",
    f"({_SCHEMA}, Tensor factor, Tensor ends, Tensor? grad_loss, Tensor? grad_final, bool[] needs)"
    f" -> ({', '.join(['Tensor'] * (LAYER_GRADIENTS + 2))})",
    _segments_backward,
    lambda *arguments: recurrence.fake_gradients(
        *map(_differentiable_inputs, (arguments[-1], arguments))
    ),
)


def _keep_segments(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    routing.save(ctx, (*inputs, *output[2:]))
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[2:])


def _differentiate(
    ctx: Any,
    grad_loss: Tensor | None,
    grad_final: Tensor | None,
    *_: Any,
    observer: Observer | None = None,
) -> tuple[Tensor | None, ...]:
    values, needs = routing.saved(ctx), list(ctx.needs_input_grad)
    kept = Kept(*values[_FIELDS:])
    found = routing.backward_route((kept.ends, grad_loss, grad_final))
    if found is Route.OPERATOR and kept.states is None and values[_FIELDS - 1]:
        grads = _segments_backward_operator(*values[: _FIELDS + 2], grad_loss, grad_final, needs)
    else:
        with routing.without_autocast():
            with_graph = found is not Route.DIRECT
            grads = backward(
                Network.of(values), kept, grad_loss, grad_final, needs, observer, with_graph
            )
    result: list[Tensor | None] = [None] * len(needs)
    result[:LAYER_GRADIENTS], result[LAYER_FIELDS : LAYER_FIELDS + 2] = grads[:-2], grads[-2:]
    return tuple(result)


_segments.register_autograd(_differentiate, setup_context=_keep_segments)


class ElmanCrossEntropy(torch.autograd.Function):
    """Takes the flattened fields of `Network`, which of them need gradients, and an observer."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, needs, ctx.observer = arguments
        loss, final, kept = forward(Network.of(inputs), needs, ctx.observer)
        routing.save(ctx, (*inputs, *kept))
        ctx.set_materialize_grads(False)
        return loss, final

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _differentiate(ctx, *grads, observer=ctx.observer)


def elman_cross_entropy(*arguments: Any, observer: Observer | None = None) -> tuple[Tensor, Tensor]:
    """The loss and the final state, from the flattened fields of `Network`."""
    network, found = Network.of(arguments), routing.route(arguments)
    if not head.has_learned_targets(network.head):
        if found is Route.DIRECT:
            with routing.without_autocast():
                return ElmanCrossEntropy.apply(*arguments, routing.wanted(arguments), observer)
        # An export composes instead: the count of segments would tie down a free T.
        if (
            found is Route.OPERATOR
            and network.segment
            and observer is None
            and not torch.compiler.is_exporting()
        ):
            return _segments(*arguments)[:2]
    states, final = recurrence.recurrence(*network.whole_layer(), observer=observer)
    features = states.flatten(0, 1) if network.per_step else final.to(states.dtype)
    return head.linear_cross_entropy(features, *network.head, network.layer.backend), final
