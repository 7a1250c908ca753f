"""The softmax head and its derivatives, a chunk of rows at a time. Numbers: docs/derivation.md.

N rows, H features, V classes.
"""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from rnn_layer import records
from rnn_layer.kernels import reference
from rnn_layer.kernels.interface import Kernels, Loop
from rnn_layer.kernels.timeline import masked
from rnn_layer.programs.builder import Builder, Matrix, Named, flush
from rnn_layer.programs.primitives import sum_dtype
from rnn_layer.records import Axes


class Targets(NamedTuple):
    """The weighted target distribution of each row: y = mass * one_hot(ids) + spread."""

    ids: Any  # (N, 1), in range even in masked rows; None leaves the first term out
    mass: Any  # (N, 1), or None for 1
    spread: Any  # (V,) or (N, V); None is 0


def cross_entropy(z: Tensor, y: Targets) -> tuple[Tensor, Tensor]:
    """Each row's loss (N, 1), and its gradient with respect to the logits z (N, V)."""
    log_p = z.log_softmax(-1)
    loss: Any = 0  # L = -Σ_j y_j log ŷ_j
    total: Any = 0  # Σ_j y_j
    if y.ids is not None:
        total = 1 if y.mass is None else y.mass
        loss = -total * log_p.gather(-1, y.ids)
    mass = total
    if y.spread is not None:  # a class that y rules out may have a logit of -inf
        total = total + y.spread.sum(-1, keepdim=True)
        loss = loss - (y.spread * torch.where(_rules_out(y.spread, log_p), 0, log_p)).sum(
            -1, keepdim=True
        )

    # (1)  dL/dz = (Σ_j y_j) ŷ - y, the product of (2) and (3)
    dz = total * z.softmax(-1)
    if y.ids is not None:
        dz = dz.scatter_add(-1, y.ids, torch.zeros_like(loss) - mass)
    return loss, dz if y.spread is None else dz - y.spread


def _rules_out(y: Tensor, log_p: Tensor) -> Tensor:
    return torch.logical_and(torch.eq(y, 0), torch.isinf(log_p))


def through_head(dz: Tensor, weight: Tensor) -> Tensor:
    """(6)  dL/dh = Wᵀ dz"""
    return dz @ weight


class Head(NamedTuple):
    """Everything about a loss but its features."""

    weight: Annotated[Tensor, Axes("")]
    bias: Annotated[Tensor | None, Axes("")]
    targets: Annotated[
        Tensor, Axes("N")
    ]  # ids (N,), in range in every row, or probabilities (N, V)
    mask: Annotated[Tensor | None, Axes("N")]  # the rows that count
    class_weight: Annotated[Tensor | None, Axes("")]
    label_smoothing: float
    reduction: str


class HeadGradients(NamedTuple):
    features: Any = None
    weight: Any = None
    bias: Any = None


NO_GRADIENTS = HeadGradients(False, False, False)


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
    ids = head.targets.unsqueeze(1)
    if not smoothing:
        return Targets(ids, None if class_weight is None else class_weight[ids], None)
    if class_weight is None:
        class_weight = head.weight.new_ones(classes, dtype=sum_dtype(head.weight.dtype))
    return Targets(ids, (1 - smoothing) * class_weight[ids], smoothing / classes * class_weight)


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


@functools.lru_cache(1024)
def _recorded(
    classes: int, units: int, has_bias: bool, y: Targets, scales: bool, needs: HeadGradients
) -> Named:
    """The head's rows as one step of a program. `y` holds each field's kind of input, or None."""
    builder, weight = Builder(), Matrix("weight", (classes, units))
    z: Any = builder.input("sequence", "features", units) @ weight.T
    z = z + builder.input("constant", "bias", classes) if has_bias else z
    mass = y.mass and builder.input(y.mass, "mass", 1)
    spread = y.spread and builder.input(y.spread, "spread", classes)
    loss, dz = cross_entropy(z, Targets(y.ids, mass, spread))
    dz = flush(dz * builder.input("sequence", "scale", 1) if scales else dz)
    outputs: dict[str, Any] = {"loss": loss, "dz": dz, "features": through_head(dz, weight)}  # type: ignore[arg-type]
    wanted = {"loss": True, "dz": needs.weight, "features": needs.features}
    sums = {"bias": dz} if needs.bias else {}
    return builder.finish([], {k: v for k, v in outputs.items() if wanted[k]}, sums, merges=False)


def _rows_in_kernels(
    kernels: Kernels, head: Head, h: Tensor, scale: Tensor | None, needs: HeadGradients, spare: Any
) -> dict[str, Tensor]:
    ids, mass, spread = _distribution(head)
    is_shared = spread is not None and spread.dim() == 1
    kinds = Targets(
        None if ids is None else "keys",
        None if mass is None else "sequence",
        None if spread is None else "constant" if is_shared else "sequence",
    )
    program = _recorded(*head.weight.shape, head.bias is not None, kinds, scale is not None, needs)
    by_row = {"features": h, "mass": mass, "spread": spread, "scale": scale}
    given = {name: value[None] for name, value in by_row.items() if value is not None}
    given |= {"weight": head.weight, "bias": head.bias} | ({"spread": spread} if is_shared else {})
    keys = None if ids is None else ids[None].int()
    lengths = None if head.mask is None else head.mask.long()  # of 1 step, or of none
    frame = h.new_empty((1, h.shape[0], 0))
    loop = Loop.of(program, given, "", frame, (), keys, lengths, False, True, False, spare)
    _, outputs, sums = kernels.time_loop(loop)
    found = {name: outputs[k][0] for name, k in program.outputs.items()}
    return found | {name: sums[k] for name, k in program.totals.items()}


def _rows_in_torch(
    head: Head, h: Tensor, scale: Tensor | None, needs: HeadGradients
) -> dict[str, Tensor]:
    y, mask, dtype = _distribution(head), head.mask, sum_dtype(h.dtype)
    if y.spread is not None and y.spread.dim() == 2:
        y = y._replace(spread=masked(y.spread, mask))
    loss, dz = cross_entropy(reference.linear(h, head.weight, head.bias, mask).to(dtype), y)
    found = {"loss": masked(loss, mask)}
    if any(needs):
        dz = masked(dz if scale is None else dz * masked(scale, mask), mask)
        found["dz"] = dz.to(h.dtype)
    if needs.features:
        found["features"] = through_head(found["dz"], head.weight)
    return found | ({"bias": dz.sum(0)} if needs.bias else {})


def run(
    kernels: Kernels,
    head: Head,
    features: Tensor,
    needs: HeadGradients = NO_GRADIENTS,
    scale: Tensor | None = None,
    is_followed: bool = False,
) -> tuple[Tensor, HeadGradients]:
    """Each row's loss, and the gradients of Σ_n scale_n loss_n that `needs` asks for.

    If autograd follows the work, it runs in one piece.
    """
    rows, classes = features.shape[0], head.weight.shape[0]
    chunks, spare = [(head, features, None if scale is None else scale.unsqueeze(1))], None
    row_bytes = classes * features.element_size()
    if not is_followed and rows * row_bytes > kernels.CHUNK_BYTES:
        count = -(-rows // max(1, kernels.CHUNK_BYTES // row_bytes))
        size = -(-rows // count)
        spans = [slice(start, start + size) for start in range(0, rows, size)]
        chunks = [
            (records.sliced(head, "N", s), features[s], None if scale is None else scale[s, None])
            for s in spans
        ]
        spare = kernels.empty(features, (1, size, classes))

    losses, grad_features = [], []
    grad_weight = grad_bias = None
    for part, h, row_scale in chunks:
        if is_followed or kernels is reference:
            found = _rows_in_torch(part, h, row_scale, needs)
        else:
            memory = None if spare is None else spare[:, : h.shape[0]]
            found = _rows_in_kernels(kernels, part, h, row_scale, needs, memory)
        losses.append(found["loss"][:, 0])
        if needs.features:
            grad_features.append(found["features"])
        if needs.weight:  # (5)  dL/dW = Σ dz hᵀ
            grad_weight = kernels.outer(found["dz"], h, part.mask, grad_weight)
        if needs.bias:  # (4)  dL/db = Σ dz
            grad_bias = found["bias"] if grad_bias is None else grad_bias + found["bias"]
    grads = HeadGradients(joined(grad_features) if needs.features else None, grad_weight, grad_bias)
    return joined(losses), grads


def backward(
    kernels: Kernels,
    head: Head,
    features: Tensor,
    grad_loss: Tensor,
    factor: Tensor,
    needs: HeadGradients,
    unscaled: HeadGradients | None,
    is_followed: bool,
    may_overwrite: bool,
) -> HeadGradients:
    """The head's gradients. `unscaled` are those of the summed losses, if forward formed them."""
    if head.reduction == "none":
        return run(kernels, head, features, needs, grad_loss, is_followed)[1]
    if unscaled is None:
        unscaled = run(kernels, head, features, needs, None, is_followed)[1]
    # 1 / N and a loss scale arrive last and together, or half precision would underflow.
    scale, times = grad_loss * factor, Tensor.mul_ if may_overwrite else Tensor.mul
    return HeadGradients(
        *(None if g is None else times(g.to(scale.dtype), scale) for g in unscaled)
    )


def formed(gradients: Sequence[Tensor], needs: HeadGradients) -> HeadGradients:
    """Spread the gradients that are there over the fields that are true in `needs`."""
    rest = iter(gradients)
    return HeadGradients(*(next(rest) if needed else None for needed in needs))
