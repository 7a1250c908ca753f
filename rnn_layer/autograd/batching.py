"""vmap, for a computation whose rows are independent: the batch becomes more rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from rnn_layer import records

Run = Callable[[Any], Sequence[Tensor]]


def vmap(
    run: Run, call: Any, dims: Sequence[int | None], size: int, row_axes: Sequence[int]
) -> tuple[list[Tensor], list[int]]:
    """The outputs, and the batch's axis in each. `dims` goes with the call's leaves."""
    described = list(zip(records.leaves(call), dims, records.leaf_axes(call), strict=True))
    if any(dim is not None and "B" not in axes.letters.upper() for _, dim, axes in described):  # type: ignore[union-attr]
        runs = [
            run(
                records.refilled(
                    call, (v if d is None else v.select(d, i) for v, d, _ in described)
                )
            )
            for i in range(size)
        ]
        return [torch.stack(column) for column in zip(*runs, strict=True)], [0] * len(row_axes)

    def in_front(value: Tensor, dim: int | None) -> Tensor:
        return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)

    rows = next(
        in_front(v, d).shape[2] for v, d, axes in described if axes and axes.letters == "TB"
    )

    def fold(value: Any, dim: int | None, axes: records.Axes | None) -> Any:
        if value is None or axes is None or not axes.letters:
            return value
        if axes.letters == "b":
            if dim is None and value.shape[:-1].numel() == 1:
                return value
            value = in_front(value, dim)
            width = value.shape[-1] if value.dim() > 1 else 1
            return value.reshape(size, -1, width).expand(size, rows, width).flatten(0, 1)
        axis = axes.letters.index("B")
        return in_front(value, dim).movedim(0, axis).flatten(axis, axis + 1)

    outputs = run(records.refilled(call, (fold(*each) for each in described)))
    pairs = zip(outputs, row_axes, strict=True)
    return [output.unflatten(axis, (size, rows)) for output, axis in pairs], list(row_axes)


def legacy_vmap(run: Run, call: Any, row_axes: Sequence[int]) -> list[Tensor] | None:
    """The same for `is_grads_batched`, whose vmap is another; None if that is nested."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    values = records.leaves(call)
    dims = [
        0 if isinstance(v, Tensor) and _functorch.is_legacy_batchedtensor(v) else None
        for v in values
    ]
    if level != 1 or 0 not in dims:
        return None
    values = [
        v if d is None else torch._remove_batch_dim(v, 1, 0, 0)
        for v, d in zip(values, dims, strict=True)
    ]
    size = values[dims.index(0)].shape[0]
    outputs, axes = vmap(run, records.refilled(call, iter(values)), dims, size, row_axes)
    pairs = zip(outputs, axes, strict=True)
    return [torch._add_batch_dim(out.movedim(axis, 0).contiguous(), 0, 1) for out, axis in pairs]
