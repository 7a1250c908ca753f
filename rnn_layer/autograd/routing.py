"""How a call reaches the kernels. No single form is both quick and understood by all of PyTorch."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

without_autocast = torch._C._DisableAutocast

_PLAIN = Tensor, torch.nn.Parameter


class Route(enum.Enum):
    DIRECT = enum.auto()  # ordinary eager tensors: a bare Function, or no Function at all
    OPERATOR = enum.auto()  # compile, export, meta tensors, dispatch modes: an opaque operator
    TRANSFORMED = enum.auto()  # torch.func and forward mode: a Function with a rule for each
    COMPOSITE = (
        enum.auto()
    )  # where a Function would be silently wrong: the reference, under autograd


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_onnx_export() -> bool:
    tracing = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()


def route(values: Iterable[Any]) -> Route:
    """Choose from the state of PyTorch and from the tensors among `values`."""
    if torch._C._are_functorch_transforms_active():
        kinds = [layer.key() for layer in _functorch.get_interpreter_stack()]
        # A Function's `jvp` is invisible to an outer forward mode.
        nested = kinds.count(_functorch.TransformType.Jvp) > 1
        if nested or _functorch.TransformType.Functionalize in kinds:
            return Route.COMPOSITE
        return Route.TRANSFORMED
    found = Route.DIRECT
    for value in values:
        if not isinstance(value, Tensor):
            continue
        if type(value) not in _PLAIN or value.is_meta:
            found = Route.OPERATOR
        elif not torch._C._has_storage(value):
            # `is_grads_batched` has its own vmap, which would lose a Function's graph.
            return (
                Route.COMPOSITE if _functorch.is_legacy_batchedtensor(value) else Route.TRANSFORMED
            )
    if in_forward_mode():
        return Route.TRANSFORMED
    if is_in_torch_dispatch_mode() or torch._C._get_tracing_state():
        return Route.OPERATOR
    return found


def backward_route(values: Iterable[Any]) -> Route:
    """TRANSFORMED means that this backward pass may itself be differentiated or batched."""
    found = Route.TRANSFORMED if torch.is_grad_enabled() else route(values)
    return Route.TRANSFORMED if found is Route.COMPOSITE else found


def frees_graph() -> bool:
    """This runs in a backward pass that was not asked to retain its graph."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def wanted(values: Sequence[Any]) -> list[bool]:
    """Which of the values a backward pass will owe a gradient."""
    recording = torch.is_grad_enabled()
    return [recording and isinstance(value, Tensor) and value.requires_grad for value in values]


def save(ctx: Any, values: Sequence[Any], for_forward: bool = False) -> None:
    """Keep a mix of tensors and options on a context, the tensors under autograd's care."""
    tensors = [value if isinstance(value, Tensor) else None for value in values]
    ctx.options = [None if isinstance(value, Tensor) else value for value in values]
    ctx.save_for_backward(*tensors)
    if for_forward:
        ctx.save_for_forward(*tensors)


def saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
    return [option if tensor is None else tensor for tensor, option in pairs]


def operator(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `run`, which returns a tuple of tensors or None, as an opaque operator."""

    def call(*arguments: Any) -> tuple[Tensor | None, ...]:
        # Functions switch forward mode off around this call. Without one, tangents would vanish.
        if in_forward_mode() and torch._C._is_fwd_grad_enabled():
            raise RuntimeError(
                f"rnn_layer::{name} has no forward-mode derivative once exported or compiled: "
                "differentiate the original module"
            )
        with without_autocast():
            return tuple(None if out is None else out.contiguous() for out in run(*arguments))

    defined = torch.library.custom_op(f"rnn_layer::{name}", call, mutates_args=(), schema=schema)
    defined.register_fake(fake)
    return defined


def register_row_vmap(
    defined: Any, row_axes: Sequence[int | None], out_axes: Sequence[int]
) -> None:
    """Batch an operator whose rows are independent. A row axis of None marks a shared argument."""

    def rule(info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        size, described = info.batch_size, list(zip(arguments, dims, row_axes, strict=True))
        if any(dim is not None and axis is None for _, dim, axis in described):
            runs = [
                defined(
                    *(value if dim is None else value.select(dim, i) for value, dim, _ in described)
                )
                for i in range(size)
            ]
            stacks = [
                None if column[0] is None else torch.stack(column)
                for column in zip(*runs, strict=True)
            ]
            return tuple(stacks), tuple(None if stack is None else 0 for stack in stacks)

        def fold(value: Any, dim: int | None, axis: int | None) -> Any:
            if value is None or axis is None:
                return value
            if dim is None:
                value, dim = value.expand(size, *value.shape), 0
            return value.movedim(dim, axis).flatten(axis, axis + 1)

        outputs = list(zip(defined(*(fold(*each) for each in described)), out_axes, strict=True))
        return (
            tuple(
                None if out is None else out.unflatten(axis, (size, -1)) for out, axis in outputs
            ),
            tuple(None if out is None else axis for out, axis in outputs),
        )

    defined.register_vmap(rule)
