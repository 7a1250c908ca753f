"""The layer, the head and the whole network, as functions of tensors. All are time-major.

T steps, B rows, I inputs, H units, V classes.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer import checks, dynamics
from rnn_layer.autograd import head, ranges, replay, routing
from rnn_layer.autograd.head import LinearCrossEntropy
from rnn_layer.autograd.network import ElmanCrossEntropy
from rnn_layer.checks import Leak, Lengths, Nonlinearity, Precision
from rnn_layer.dynamics import Dynamics
from rnn_layer.equations.bptt import Layer
from rnn_layer.equations.network import Network
from rnn_layer.equations.softmax import Head
from rnn_layer.kernels.timeline import Timeline, masked
from rnn_layer.nonlinearity import is_fixed
from rnn_layer.plain_loops import in_segments
from rnn_layer.programs.primitives import sum_dtype

__all__ = ["elman_cross_entropy", "linear_cross_entropy", "recurrence"]


def recurrence(
    drive: Tensor,
    weight_hh: Tensor,
    h0: Tensor | None = None,
    *,
    nonlinearity: Nonlinearity = "tanh",
    leak: Leak = 1.0,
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
    return _call(
        _recurrence, nonlinearity, leak, 0.0, reverse, (drive, weight_hh, h0, lengths, resets)
    )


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
    options = _Loss(ignore_index, reduction, label_smoothing)
    return replay.call(
        _linear_cross_entropy, options, (features, weight, bias, targets, class_weight)
    )[0]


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
    nonlinearity: Nonlinearity = "tanh",
    leak: Leak = 1.0,
    noise_std: float = 0.0,
    lengths: Lengths = None,
    resets: Tensor | None = None,
    segment: int | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    _trace: Any = None,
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
    options = _Loss(ignore_index, reduction, label_smoothing), segment
    tensors = x, weight_ih, weight_hh, bias_h, h0, lengths, resets, weight_out, bias_out
    return _call(
        _elman_cross_entropy,
        nonlinearity,
        leak,
        noise_std,
        options,
        (*tensors, targets, class_weight),
        _trace,
    )


def elman_logits(
    tensors: tuple[Any, ...],
    nonlinearity: Nonlinearity,
    leak: Leak,
    noise_std: float,
    every_step: bool,
    segment: int | None,
    trace: Any,
) -> tuple[Tensor, Tensor]:
    """The logits, of every step or of each row's last, and the final state."""
    return _call(
        _elman_logits, nonlinearity, leak, noise_std, (every_step, segment), tensors, trace
    )


class _Loss(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float


class _Options(NamedTuple):
    nonlinearity: Nonlinearity
    leak: Any  # a number; None if a tensor is given
    noise_std: float
    others: Any
    trace: Any

    def checked(
        self, precision: Precision, weight_hh: Tensor, x: Tensor, leak: Any, *timeline: Any
    ) -> Dynamics:
        step = self.nonlinearity, self.leak if leak is None else leak, self.noise_std
        return dynamics.checked(precision, weight_hh, x.shape[0], x.shape[1], *step, *timeline)


def _call(
    function: Any,
    nonlinearity: Nonlinearity,
    leak: Leak,
    noise_std: float,
    others: Any,
    tensors: tuple[Any, ...],
    trace: Any = None,
) -> tuple[Tensor, Tensor]:
    """Part the options from the tensors, so that a call that repeats can be replayed."""
    is_tensor = isinstance(leak, Tensor)
    options = _Options(nonlinearity, None if is_tensor else leak, noise_std, others, trace)
    tensors = *tensors, leak if is_tensor else None
    if trace is None and is_fixed(nonlinearity):
        return replay.call(function, options, tensors)
    return function(options, *tensors)


def _recurrence(
    options: _Options,
    drive: Tensor,
    weight_hh: Tensor,
    h0: Tensor | None,
    lengths: Lengths,
    resets: Tensor | None,
    leak: Tensor | None,
) -> tuple[Tensor, Tensor]:
    units, _ = checks.require_matrix("weight_hh", weight_hh)
    precision = Precision.of(weight_hh)
    precision.check("drive", drive)
    if drive.dim() != 3 or drive.shape[2] != units:
        raise RuntimeError(f"drive must have shape (T, B, {units}), but got {tuple(drive.shape)}")
    shared = options.checked(precision, weight_hh, drive, leak, lengths, resets)
    drive = checks.cast(drive, precision.working)
    states, final = shared.run(
        _layer(shared, drive, None, None, weight_hh, h0, bool(options.others))
    )
    return checks.cast(states, precision.result), precision.summed(final)


def _linear_cross_entropy(
    options: _Loss,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    class_weight: Tensor | None,
) -> tuple[Tensor]:
    _, units = checks.require_matrix("weight", weight)
    precision = Precision.of(weight)
    features = precision.operand("features", features)
    if not features.dim() or features.shape[-1] != units:
        raise RuntimeError(
            f"features must have shape (..., {units}), but got {tuple(features.shape)}"
        )
    shape = features.shape[:-1]
    checked = _head(precision, weight, bias, targets, shape, None, options, class_weight)
    rows = features if len(shape) == 1 else features.reshape(-1, units)
    (loss,) = LinearCrossEntropy.apply(head.scores(rows, checked, precision.backend))
    return (precision.summed(loss.view(shape) if options.reduction == "none" else loss),)


def _elman_cross_entropy(options: _Options, x: Tensor, *tensors: Any) -> tuple[Tensor, Tensor]:
    *of_layer, weight_out, bias_out, targets, class_weight, leak = tensors
    (shared, layer), (of_loss, segment) = _elman_layer(options, leak, x, *of_layer), options.others
    precision = shared.precision
    if segment is not None:
        checks.require_positive_int("segment", segment)
    classes, _ = checks.require_matrix("weight_out", weight_out)
    precision.check("weight_out", weight_out, (classes, layer.weight_hh.shape[0]))
    checks.require_tensor("targets", targets, precision.device)
    per_step = targets.dim() - targets.is_floating_point() > 1
    shape = x.shape[:2] if per_step else x.shape[1:2]
    real = layer.timeline.real(x.shape[0]) if per_step else layer.timeline.nonempty()
    checked = _head(precision, weight_out, bias_out, targets, shape, real, of_loss, class_weight)

    if shared.program is None:
        states, final = shared.run(layer)
        features = states.flatten(0, 1) if per_step else final.to(states.dtype)
        (loss,) = LinearCrossEntropy.apply(head.scores(features, checked, precision.backend))
    else:
        observer = None if options.trace is None else options.trace.observer(0)
        layer = dynamics.keeping(layer, observer, weight_out, bias_out)
        loss, final = ElmanCrossEntropy.apply(Network(layer, checked, per_step, segment), observer)
    loss = loss.view(shape) if of_loss.reduction == "none" else loss
    return precision.summed(loss), precision.summed(final)


def _elman_logits(options: _Options, *tensors: Any) -> tuple[Tensor, Tensor]:
    *of_layer, weight, bias, leak = tensors
    (shared, layer), (every_step, segment) = _elman_layer(options, leak, *of_layer), options.others
    precision, steps = shared.precision, layer.x.shape[0]

    def logits_of(states: Tensor) -> Tensor:
        return F.linear(checks.cast(states, precision.result), weight, bias)

    def run(carries: list[Any], xs: list[Any], steps: int, timeline: Timeline) -> Any:
        keys = None if layer.keys is None else xs[1]
        part = layer._replace(x=xs[0], keys=keys, initial=carries[0], timeline=timeline)
        states, final = shared.run(part, options.trace)
        return [final], [masked(logits_of(states), timeline.real(steps))] if every_step else []

    initial: list[Any] = [layer.initial]
    xs = [x for x in (layer.x, layer.keys) if x is not None]
    if segment and options.trace is None and routing.is_eager(tensors) and segment < steps:
        (final,), logits = in_segments(run, initial, xs, steps, layer.timeline, segment, tensors)
    else:
        (final,), logits = run(initial, xs, steps, layer.timeline)
    return logits[0] if every_step else logits_of(final), precision.summed(final)


def _elman_layer(
    options: _Options,
    leak: Tensor | None,
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    h0: Tensor | None,
    lengths: Lengths,
    resets: Tensor | None,
) -> tuple[Dynamics, Layer]:
    """Check and cast a layer whose input is floats or ids."""
    units, _ = checks.require_matrix("weight_hh", weight_hh)
    _, inputs = checks.require_matrix("weight_ih", weight_ih)
    precision = Precision.of(weight_hh)
    checks.require_tensor("x", x, precision.device)
    are_ids = not (x.is_floating_point() or x.is_complex())
    if x.dim() != 3 - are_ids or (not are_ids and x.shape[2] != inputs):
        raise RuntimeError(
            f"x must hold floats (T, B, {inputs}) or ids (T, B), but has {x.dtype} and shape "
            f"{tuple(x.shape)}"
        )
    x = checks.integers("x", x) if are_ids else precision.operand("x", x)
    weight_ih = precision.operand("weight_ih", weight_ih, (units, inputs))
    bias = precision.operand("bias_h", bias, (units,))
    shared = options.checked(precision, weight_hh, x, leak, lengths, resets)
    if are_ids:
        real = shared.timeline.real(x.shape[0])
        x = ranges.in_range(x if real is None else x.where(real, 0), inputs - 1, "input id")
    return shared, _layer(shared, x, weight_ih, bias, weight_hh, h0)


def _layer(
    shared: Dynamics,
    x: Tensor,
    weight_ih: Tensor | None,
    bias: Tensor | None,
    weight_hh: Tensor,
    h0: Tensor | None,
    reverse: bool = False,
) -> Layer:
    units, precision = weight_hh.shape[0], shared.precision
    weight_hh = precision.operand("weight_hh", weight_hh, (units, units))
    initial = precision.state("the initial state", h0, (x.shape[1], units))
    return shared.layer(x, weight_ih, () if bias is None else (bias,), weight_hh, initial, reverse)


def _head(
    precision: Precision,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    shape: torch.Size,
    real: Tensor | None,
    options: _Loss,
    class_weight: Tensor | None,
) -> Head:
    """Check, cast and flatten a head with one target for each place in `shape`."""
    if routing.in_onnx_export():
        raise NotImplementedError(
            "the loss has no ONNX form: export the logits, by giving no targets"
        )
    ignore_index, reduction, label_smoothing = options
    classes, dtype = weight.shape[0], sum_dtype(precision.working)
    if dtype.is_complex:
        raise TypeError(f"the loss needs real weights, but got {dtype}")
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
