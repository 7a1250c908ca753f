"""Tiny calls, under ordinary autograd. They end before a kernel would have paid off."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer.autograd import bptt
from rnn_layer.autograd.bptt import Layer, Observer
from rnn_layer.autograd.softmax import Head
from rnn_layer.kernels import is_automatic, reference

SMALL_WORK = 1 << 22  # multiply-adds
FEW_LOGITS = 1 << 15


def suits_layer(layer: Layer) -> bool:
    steps, weight = layer.x.shape[0], layer.weight_hh
    if (
        steps > 4
        or not is_automatic(layer.backend)
        or layer.lengths is not None
        or layer.resets is not None
    ):
        return False
    places = steps * layer.x.shape[1]
    # Packing large weights pays once each is used a few times; small ones, once the call is long.
    return weight.is_cpu and (
        places < 4 or places * (weight.numel() + layer.x.shape[-1] * len(weight)) <= SMALL_WORK
    )


def run_layer(layer: Layer, observer: Observer | None) -> tuple[Tensor, Tensor]:
    drives = bptt.drive(reference, layer).unbind()
    order = -1 if layer.reverse else 1
    state = torch.zeros_like(drives[0]) if layer.initial is None else layer.initial
    results = []
    for drive in drives[::order]:
        state, activation = reference.step(
            drive, layer.weight_hh, state, layer.leak, layer.nonlinearity
        )
        results.append((state, activation))
    each_state, each_activation = zip(*results[::order], strict=True)
    states = torch.stack(each_state)
    if observer is not None:
        observer.saw_forward(layer, states, torch.stack(each_activation))
        totals = torch.zeros_like(states)

        def note(t: int, total: Tensor | None) -> None:
            totals[t] = 0 if total is None else total.detach()
            observer.saw_backward(totals)

        for t, h in enumerate(each_state if states.requires_grad else ()):
            h.register_hook(functools.partial(note, t))
    return states, state.clone()


def suits_head(features: Tensor, head: Head, backend: str) -> bool:
    # Stock code reads ignored rows, and divides by a total weight of zero.
    if (
        not is_automatic(backend)
        or head.mask is not None
        or head.class_weight is not None
        or not features.is_cpu
    ):
        return False
    rows, (classes, units) = len(features), head.weight.shape
    return 0 < rows < 4 or (
        0 < rows * classes <= FEW_LOGITS and rows * classes * units <= SMALL_WORK
    )


def run_head(features: Tensor, head: Head) -> Tensor:
    logits = F.linear(features, head.weight, head.bias)
    return F.cross_entropy(
        logits, head.targets, reduction=head.reduction, label_smoothing=head.label_smoothing
    )
