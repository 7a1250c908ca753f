"""The layer, the head and the whole network, as functions of tensors. All are time-major.

T steps, B rows, I inputs, H units, V classes.
"""

import torch
from torch import Tensor

from rnn_layer import checks, onnx_export
from rnn_layer.autograd import elman, head, noise, ranges, routing
from rnn_layer.autograd import recurrence as layer_node
from rnn_layer.autograd.bptt import Layer, Observer
from rnn_layer.autograd.softmax import Head
from rnn_layer.checks import Lengths, Precision
from rnn_layer.kernels.interface import sum_dtype

__all__ = ["elman_cross_entropy", "linear_cross_entropy", "recurrence"]


def recurrence(
    drive: Tensor,
    weight_hh: Tensor,
    h0: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    leak: Tensor | float = 1.0,
    lengths: Lengths = None,
    resets: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run h_t = (1 - leak) h_{t-1} + leak g(drive_t + W_hh h_{t-1}).

    >>> states, h_n = recurrence(torch.ones(3, 1, 1), torch.tensor([[0.5]]), nonlinearity="relu")
    >>> states.flatten().tolist()
    [1.0, 1.5, 1.75]

    Takes drive (T, B, H), weight_hh (H, H) and h0 (B, H). Returns every state (T, B, H) and each
    row's final state (B, H).
    """
    units, _ = checks.require_matrix("weight_hh", weight_hh)
    precision = Precision.of(weight_hh)
    precision.check("drive", drive)
    if drive.dim() != 3 or drive.shape[2] != units:
        raise RuntimeError(f"drive must have shape (T, B, {units}), but got {tuple(drive.shape)}")
    drive = checks.cast(drive, precision.working)
    layer = _layer(precision, drive, None, None, weight_hh, h0, nonlinearity, leak, lengths, resets)
    states, final = run_layer(layer._replace(reverse=bool(reverse)))
    return checks.cast(states, precision.result), precision.summed(final)


def linear_cross_entropy(
    features: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(features, weight, bias), targets)`, without holding all logits.

    >>> loss = linear_cross_entropy(torch.ones(2, 1), torch.zeros(2, 1), torch.tensor([0, 1]))
    >>> round(loss.item(), 4)
    0.6931

    Takes features (..., H), weight (V, H), and targets that are ids (...) or probabilities
    (..., V). Returns a scalar, or (...) with reduction "none".
    """
    _, units = checks.require_matrix("weight", weight)
    precision = Precision.of(weight)
    features = precision.operand("features", features)
    if not features.dim() or features.shape[-1] != units:
        raise RuntimeError(
            f"features must have shape (..., {units}), but got {tuple(features.shape)}"
        )
    shape = features.shape[:-1]
    options = ignore_index, reduction, label_smoothing, class_weight
    checked = _head(precision, weight, bias, targets, shape, None, *options)
    rows = features if len(shape) == 1 else features.reshape(-1, units)
    loss = head.linear_cross_entropy(rows, *checked, precision.backend)
    return precision.summed(loss.view(shape) if reduction == "none" else loss)


def elman_cross_entropy(
    x: Tensor,
    targets: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_h: Tensor | None,
    weight_out: Tensor,
    bias_out: Tensor | None,
    h0: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    leak: Tensor | float = 1.0,
    noise_std: float = 0.0,
    lengths: Lengths = None,
    resets: Tensor | None = None,
    segment: int | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    _observer: Observer | None = None,
) -> tuple[Tensor, Tensor]:
    """The recurrence, the head and the loss as one autograd node.

    >>> ids = torch.randint(4, (9, 2))
    >>> weights = torch.randn(8, 4), torch.randn(8, 8), None, torch.zeros(4, 8), None
    >>> loss, h_n = elman_cross_entropy(ids[:-1], ids[1:], *weights)
    >>> round(loss.exp().item(), 4)
    4.0

    x holds floats (T, B, I) or ids (T, B). Targets are ids (T, B) or probabilities (T, B, V) for
    every step, or (B,) or (B, V) for each row's last real step. Returns the loss and the final
    state (B, H).
    """
    precision, layer = elman_layer(
        x, weight_ih, weight_hh, bias_h, h0, nonlinearity, leak, lengths, resets
    )
    checks.require_noise_std(noise_std)
    if segment is not None:
        checks.require_positive_int("segment", segment)
    classes, _ = checks.require_matrix("weight_out", weight_out)
    precision.check("weight_out", weight_out, (classes, weight_hh.shape[0]))
    checks.require_tensor("targets", targets, precision.device)
    per_step = targets.dim() - targets.is_floating_point() > 1
    shape = x.shape[:2] if per_step else x.shape[1:2]
    real = layer.timeline.real(x.shape[0]) if per_step else layer.timeline.nonempty()
    options = ignore_index, reduction, label_smoothing, class_weight
    checked = _head(precision, weight_out, bias_out, targets, shape, real, *options)

    arguments = (
        *layer,
        *checked,
        per_step,
        noise.new_seed() if noise_std else None,
        float(noise_std),
        segment,
    )
    if _observer is None:
        loss, final = elman.elman_cross_entropy(*arguments)
    else:
        loss, final = elman.elman_cross_entropy(*arguments, observer=_observer)
    return precision.summed(loss.view(shape) if reduction == "none" else loss), precision.summed(
        final
    )


def run_layer(layer: Layer, observer: Observer | None = None) -> tuple[Tensor, Tensor]:
    """Every state and the final one, for a layer whose fields have been checked and cast."""
    if routing.in_onnx_export():
        return onnx_export.rnn_node(layer)
    return layer_node.recurrence(*layer, observer=observer)


def elman_layer(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    h0: Tensor | None,
    nonlinearity: str,
    leak: Tensor | float,
    lengths: Lengths,
    resets: Tensor | None,
) -> tuple[Precision, Layer]:
    """Check and cast a layer whose input is floats or ids."""
    (units, _), (_, inputs) = (
        checks.require_matrix("weight_hh", weight_hh),
        checks.require_matrix("weight_ih", weight_ih),
    )
    precision = Precision.of(weight_hh)
    checks.require_tensor("x", x, precision.device)
    are_ids = not x.is_floating_point()
    if x.dim() != 3 - are_ids or (not are_ids and x.shape[2] != inputs):
        raise RuntimeError(
            f"x must hold floats (T, B, {inputs}) or ids (T, B), but has {x.dtype} and shape "
            f"{tuple(x.shape)}"
        )
    x = checks.integers("x", x) if are_ids else precision.operand("x", x)
    weight_ih = precision.operand("weight_ih", weight_ih, (units, inputs))
    bias = precision.operand("bias_h", bias, (units,))
    layer = _layer(
        precision, x, weight_ih, bias, weight_hh, h0, nonlinearity, leak, lengths, resets
    )
    if are_ids:
        real = layer.timeline.real(x.shape[0])
        ids = x if real is None else x.where(real, 0)
        layer = layer._replace(
            x=ids if routing.in_onnx_export() else ranges.in_range(ids, inputs - 1, "input id")
        )
    return precision, layer


def _layer(
    precision: Precision,
    x: Tensor,
    weight_ih: Tensor | None,
    bias: Tensor | None,
    weight_hh: Tensor,
    h0: Tensor | None,
    nonlinearity: str,
    leak: Tensor | float,
    lengths: Lengths,
    resets: Tensor | None,
) -> Layer:
    checks.require_nonlinearity(nonlinearity)
    steps, rows, units = x.shape[0], x.shape[1], weight_hh.shape[0]
    return Layer(
        x,
        weight_ih,
        bias,
        precision.operand("weight_hh", weight_hh, (units, units)),
        precision.state("the initial state", h0, (rows, units)),
        checks.leak_per_unit(leak, units, precision),
        None,
        *checks.timeline(lengths, resets, steps, rows, precision.device),
        nonlinearity,
        precision.backend,
    )


def _head(
    precision: Precision,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    shape: torch.Size,
    real: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    class_weight: Tensor | None,
) -> Head:
    """Check, cast and flatten a head with one target for each place in `shape`."""
    if routing.in_onnx_export():
        raise NotImplementedError(
            "the loss has no ONNX form: export the logits, by giving no targets"
        )
    classes, dtype = weight.shape[0], sum_dtype(precision.working)
    checks.require_loss_options(reduction, label_smoothing, class_weight, classes)
    if class_weight is not None:
        checks.require_tensor("class_weight", class_weight, precision.device)
        class_weight = checks.cast(class_weight, dtype)
    checks.require_tensor("targets", targets, precision.device)
    mask = None if real is None else real.reshape(-1)
    if targets.shape != ((*shape, classes) if targets.is_floating_point() else shape):
        raise RuntimeError(
            f"targets must be integer ids {tuple(shape)} or float probabilities "
            f"{(*shape, classes)}, "
            f"but have {targets.dtype} and shape {tuple(targets.shape)}"
        )
    if targets.is_floating_point():
        targets = checks.cast(targets, dtype).reshape(-1, classes)
    else:
        ids = checks.integers("targets", targets).reshape(-1)
        targets, mask = ranges.counted_targets(ids, mask, classes, ignore_index)
    weight, bias = precision.operand("weight", weight), precision.operand("bias", bias, (classes,))
    return Head(weight, bias, targets, mask, class_weight, float(label_smoothing), reduction)
