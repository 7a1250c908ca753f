"""The whole network, equations (1) to (12).

With a segment length it keeps one state for each segment, and backward computes the rest again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rnn_layer import records
from rnn_layer.equations import bptt, softmax
from rnn_layer.equations.bptt import Layer, Observer
from rnn_layer.equations.softmax import NO_GRADIENTS, Head, HeadGradients, joined
from rnn_layer.kernels.interface import Kernels
from rnn_layer.programs.primitives import sum_dtype


class Network(NamedTuple):
    layer: Layer  # forward in time
    head: Head
    per_step: bool  # or else the head reads the final state
    segment: int | None

    @property
    def backend(self) -> str:
        return self.layer.backend

    def spans(self) -> list[tuple[int, int]]:
        steps = self.layer.x.shape[0]
        length = self.segment or steps
        return [(start, min(start + length, steps)) for start in range(0, steps, length)]

    def window(self, start: int, stop: int, initial: Tensor | None) -> tuple[Layer, Head, slice]:
        """The layer and the head for some steps, and the rows of the loss that they make."""
        steps, rows = self.layer.x.shape[:2]
        if stop - start == steps:
            return self.layer, self.head, slice(None)
        span = slice(start * rows, stop * rows)
        return self.layer.window(start, stop, initial), records.sliced(self.head, "N", span), span


class Kept(NamedTuple):
    """What forward leaves for backward. Segments leave only the first two."""

    factor: Tensor
    ends: Tensor  # (segments, B, H): the state after each segment
    layer: Sequence[Tensor] = ()  # what `bptt.forward` gave
    unscaled: HeadGradients | None = None


def head_needs(needs: Any) -> HeadGradients:
    through_layer = any(needed is True for needed in records.leaves(needs.layer))
    return HeadGradients(through_layer, needs.head.weight, needs.head.bias)


def forward(
    kernels: Kernels, network: Network, needs: HeadGradients, observer: Observer | None
) -> tuple[Tensor, Tensor, Kept]:
    """The loss, the final state, and what a backward pass with these needs can use."""
    spans, weight = network.spans(), network.layer.weight_hh
    keeps = len(spans) == 1 and any(needs)
    early = needs if keeps and network.head.reduction != "none" else NO_GRADIENTS
    # Allocated up front: small survivors between the segments' buffers would fragment the heap.
    ends = weight.new_empty(
        (len(spans), network.layer.x.shape[1], weight.shape[0]), dtype=sum_dtype(weight.dtype)
    )
    losses = ends.new_empty(network.head.targets.shape[0])
    for index, (start, stop) in enumerate(spans):
        layer, part, rows = network.window(
            start, stop, ends[index - 1] if index else network.layer.initial
        )
        outputs = bptt.forward(kernels, layer if keeps or observer else layer.keeping(False, False))
        states, final = outputs[:2]
        ends[index] = final
        if network.per_step:
            losses[rows], unscaled = softmax.run(kernels, part, states.flatten(0, 1), early)
        if observer is not None:
            observer.saw_forward(start, outputs)
    if not network.per_step:
        losses, unscaled = softmax.run(kernels, network.head, final.to(weight.dtype), early)
    factor = softmax.reduction_factor(network.head)
    kept = Kept(factor, ends)
    if keeps:  # without the final state, which the caller may edit
        kept = Kept(factor, ends, [states, ends[0], *outputs[2:]], unscaled if any(early) else None)
    return softmax.reduce(network.head, losses, factor), final, kept


def _add(total: Any, term: Any) -> Any:
    if not isinstance(term, Tensor):
        return total
    return total + term if isinstance(total, Tensor) else term


def backward(
    kernels: Kernels,
    network: Network,
    kept: Kept,
    grad_loss: Tensor | None,
    grad_final: Tensor | None,
    needs: Any,
    observer: Observer | None,
    is_followed: bool,
    may_overwrite: bool,
) -> Network:
    if is_followed:  # what was kept has no history, so compute it again with one
        network = network._replace(segment=None)
        again = bptt.forward(kernels, network.layer.keeping(True, needs.layer.leak))
        kept = Kept(kept.factor, again[1].unsqueeze(0), again)
    wanted, dtype = head_needs(needs), network.layer.weight_hh.dtype
    of_head, of_layer = needs.head, needs.layer

    def through_head(part: Head, features: Tensor, rows: slice) -> Tensor | None:
        """(1) to (6)"""
        nonlocal of_head
        if grad_loss is None:
            return None
        upstream = grad_loss[rows] if part.reduction == "none" else grad_loss
        how = kept.factor, wanted, kept.unscaled, is_followed, may_overwrite
        grads = softmax.backward(kernels, part, features, upstream, *how)
        weight, bias = _add(of_head.weight, grads.weight), _add(of_head.bias, grads.bias)
        of_head = of_head._replace(weight=weight, bias=bias)
        return grads.features

    if not network.per_step:
        grad_features = through_head(network.head, kept.ends[-1].to(dtype), slice(None))
        grad_final = _add(
            grad_final, None if grad_features is None else grad_features.to(kept.ends.dtype)
        )
    grad_x = []
    for index, (start, stop) in reversed(list(enumerate(network.spans()))):
        initial = kept.ends[index - 1] if index else network.layer.initial
        layer, part, rows = network.window(start, stop, initial)
        outputs = kept.layer or bptt.forward(
            kernels, layer.keeping(wanted.features, needs.layer.leak)
        )
        own = through_head(part, outputs[0].flatten(0, 1), rows) if network.per_step else None
        if not wanted.features:
            continue
        # (7) to (12)
        own = None if own is None else own.to(dtype).view_as(outputs[0])
        layer_needs = needs.layer._replace(initial=True) if index else needs.layer
        grads, totals = bptt.backward(
            kernels, layer, outputs, own, grad_final, layer_needs, bool(observer)
        )
        if observer is not None and totals is not None:
            observer.saw_backward(start, totals)
        if stop - start == network.layer.x.shape[0]:
            return needs._replace(layer=grads, head=of_head)
        grad_final = grads.initial
        grad_x.append(grads.x)
        shared = records.leaves(grads._replace(x=needs.layer.x, initial=None))
        of_layer = records.refilled(of_layer, map(_add, records.leaves(of_layer), shared))
    if wanted.features:
        of_layer = of_layer._replace(x=needs.layer.x and joined(grad_x[::-1]), initial=grad_final)
    return needs._replace(layer=of_layer, head=of_head)
