"""The softmax head and its derivatives, a chunk of rows at a time. Numbers: docs/derivation.md.

N rows, H features, V classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnn_layer.autograd import routing
from rnn_layer.kernels.interface import Kernels, Targets, sum_dtype
from rnn_layer.kernels.timeline import masked

NO_GRADIENTS = False, False, False


class Head(NamedTuple):
    """Everything about a loss but its features."""

    weight: Tensor
    bias: Tensor | None
    targets: Tensor  # ids (N,), in range in every row, or probabilities (N, V)
    mask: Tensor | None  # (N,): the rows that count
    class_weight: Tensor | None
    label_smoothing: float
    reduction: str

    def rows(self, rows: slice) -> "Head":
        mask = None if self.mask is None else self.mask[rows]
        return self._replace(targets=self.targets[rows], mask=mask)


class HeadGradients(NamedTuple):
    features: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def _weight_of_targets(head: Head) -> Tensor | None:
    if head.class_weight is None or head.targets.is_floating_point():
        return None
    return head.class_weight[head.targets]


def _distribution(head: Head) -> Targets:
    """y = class_weight ⊙ ((1 - ε) target + ε / V), as in `F.cross_entropy`."""
    smoothing, classes, class_weight = head.label_smoothing, head.weight.shape[0], head.class_weight
    if head.targets.is_floating_point():
        y = (1 - smoothing) * head.targets + smoothing / classes if smoothing else head.targets
        return Targets(
            None, None, y if class_weight is None else masked(y, head.mask) * class_weight
        )
    if not smoothing:
        return Targets(head.targets, _weight_of_targets(head), None)
    if class_weight is None:
        class_weight = head.weight.new_ones(classes, dtype=sum_dtype(head.weight.dtype))
    mass = _weight_of_targets(head._replace(class_weight=class_weight))
    assert mass is not None
    return Targets(head.targets, (1 - smoothing) * mass, smoothing / classes * class_weight)


def reduction_factor(head: Head) -> Tensor:
    """The factor on the sum of the losses: 1 / N for a mean, and 0 for a mean of nothing."""
    dtype, weights = sum_dtype(head.weight.dtype), _weight_of_targets(head)
    if head.reduction != "mean":
        return head.weight.new_ones((), dtype=dtype)
    if weights is not None:
        count = (weights if head.mask is None else weights.where(head.mask, 0)).sum()
    elif head.mask is not None:
        count = head.mask.sum(dtype=dtype)
    else:
        rows = head.targets.shape[0]
        return head.weight.new_full((), 1 / rows if rows else 0, dtype=dtype)
    return count.where(count != 0, torch.inf).reciprocal()


def reduce(head: Head, losses: Tensor, factor: Tensor) -> Tensor:
    return losses if head.reduction == "none" else losses.sum() * factor


def joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


def run(
    kernels: Kernels,
    head: Head,
    features: Tensor,
    needs: Sequence[bool] = NO_GRADIENTS,
    scale: Tensor | None = None,
    eager: bool = True,
) -> tuple[Tensor, HeadGradients]:
    """Each row's loss, and the gradients of Σ_n scale_n loss_n that `needs` asks for.

    `eager` is False when autograd or a compiler follows the work, which then runs in one piece.
    """
    weight, rows = head.weight, features.shape[0]
    chunks = [(head, features, scale)]
    if eager and rows * weight.shape[0] * weight.element_size() > kernels.CHUNK_BYTES:
        most = max(1, kernels.CHUNK_BYTES // (weight.shape[0] * weight.element_size()))
        count = -(-rows // most)
        size = -(-rows // count)
        spans = [slice(start, start + size) for start in range(0, rows, size)]
        chunks = [(head.rows(s), features[s], None if scale is None else scale[s]) for s in spans]

    losses, grad_features = [], []
    logits = grad_weight = grad_bias = None
    for part, h, row_scale in chunks:
        logits = kernels.linear(h, weight, head.bias, part.mask, spare=logits)
        # (1)  dL/dz = ŷ - y
        loss, dz = kernels.cross_entropy(
            logits, _distribution(part), part.mask, row_scale, any(needs)
        )
        losses.append(loss)
        if dz is None:
            continue
        if needs[0]:  # (6)  dL/dh = Wᵀ dz
            grad_features.append(kernels.linear(dz, weight.T, None, part.mask))
        if needs[1]:  # (5)  dL/dW = Σ dz hᵀ
            grad_weight = kernels.outer(dz, h, part.mask, grad_weight)
        if needs[2]:  # (4)  dL/db = Σ dz
            total = dz.sum(0, dtype=loss.dtype)
            grad_bias = total if grad_bias is None else grad_bias + total
    grads = HeadGradients(joined(grad_features) if needs[0] else None, grad_weight, grad_bias)
    return joined(losses), grads


def backward(
    kernels: Kernels,
    head: Head,
    features: Tensor,
    grad_loss: Tensor,
    factor: Tensor,
    needs: Sequence[bool],
    unscaled: HeadGradients | None = None,
    eager: bool = True,
) -> HeadGradients:
    """The head's gradients. `unscaled` are those of the summed losses, if forward formed them."""
    if head.reduction == "none":
        return run(kernels, head, features, needs, grad_loss, eager)[1]
    if unscaled is None:
        unscaled = run(kernels, head, features, needs, None, eager)[1]
    # 1 / N and a loss scale arrive last and together, or half precision would underflow.
    scale = grad_loss * factor
    # A pass that frees its graph is the last reader of what forward formed.
    reusable = eager and routing.frees_graph()
    times = Tensor.mul_ if reusable else Tensor.mul
    return HeadGradients(
        *(None if g is None else times(g.to(scale.dtype), scale) for g in unscaled)
    )
