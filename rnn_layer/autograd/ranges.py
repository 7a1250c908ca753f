"""Checks that read values. They sit in an operator, so that compile, vmap and meta tensors pass."""

from typing import Any

import torch
from torch import Tensor

from rnn_layer.autograd import routing
from rnn_layer.autograd.routing import Route
from rnn_layer.kernels.script import repeated


@repeated
def _check(values: Tensor, highest: int, name: str) -> None:
    if not values.numel():
        return
    low, high = values.aminmax()
    is_real = values.is_floating_point()
    allowed = f"above 0 and at most {highest}" if is_real else f"from 0 to {highest}"
    if not values.is_cpu:  # reading the values would stall the device
        holds = (low > 0 if is_real else low >= 0) & (high <= highest)
        torch._assert_async(holds, f"every {name} must be {allowed}")
        return
    least, most = low.item(), high.item()
    if not ((least > 0 if is_real else least >= 0) and most <= highest):
        error = ValueError if name in ("length", "leak") else IndexError
        raise error(
            f"{name} {most if most > highest else least} is out of range: it must be {allowed}"
        )


def _checked_copy(values: Tensor, highest: int, name: str) -> Tensor:
    _check(values, highest, name)
    return values.clone()


_operator = torch.library.custom_op("rnn_layer::in_range", _checked_copy, mutates_args=())
_operator.register_fake(lambda values, *_: torch.empty_like(values))


@_operator.register_vmap
def _whole_batch(info: Any, dims: Any, *arguments: Any) -> tuple[Tensor, int]:
    return _operator(*arguments), dims[0]


def in_range(values: Tensor, highest: int, name: str) -> Tensor:
    """Return `values`, after checking that they lie from 0 (reals: above 0) to `highest`."""
    if routing.in_onnx_export():  # which has no way to raise
        return values
    if routing.route((values,)) is Route.DIRECT:
        _check(values.detach() if values.requires_grad else values, highest, name)
        return values
    checked = _operator(values.detach(), highest, name)
    # The result must depend on the check, or a compiler would drop it.
    return values + (checked - values.detach()) if values.is_floating_point() else checked


@repeated
def _all_count(ids: Tensor, classes: int, ignore_index: int) -> bool:
    low, high = (bound.item() for bound in ids.aminmax())
    return low >= 0 and high < classes and not low <= ignore_index <= high


def counted_targets(
    ids: Tensor, real: Tensor | None, classes: int, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    """The ids, checked and with 0 for ignored ones, and the mask of those that count."""
    is_readable = ids.is_cpu and routing.route((ids,)) is Route.DIRECT and ids.numel()
    if real is None and is_readable and _all_count(ids, classes, ignore_index):
        return ids, None
    mask = ids != ignore_index if real is None else (ids != ignore_index) & real
    return in_range(ids.where(mask, 0), classes - 1, "target"), mask
