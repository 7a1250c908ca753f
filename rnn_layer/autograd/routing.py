"""How a call reaches the kernels. No single form is both quick and understood by all of PyTorch."""

import contextlib
import enum
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode

without_autocast = torch._C._DisableAutocast

TRACE_NEEDS_EAGER = "trace needs eager tensors: it cannot see into torch.func or an export"
_PLAIN = Tensor, torch.nn.Parameter


class Route(enum.Enum):
    DIRECT = enum.auto()  # ordinary eager tensors: a bare Function, or no Function at all
    OPERATOR = enum.auto()  # compile, export, meta tensors, dispatch modes: an opaque operator
    TRANSFORMED = enum.auto()  # torch.func and forward mode: a Function with a rule for each
    COMPOSITE = enum.auto()  # a Function would be silently wrong: plain torch, under autograd


def in_forward_mode() -> bool:
    # A compiled `jvp` leaves the level alone.
    return forward_ad._current_level >= 0 or _functorch.TransformType.Jvp in _transforms()


def _transforms() -> list[Any]:
    return [layer.key() for layer in _functorch.get_interpreter_stack() or ()]


def carries_tangents() -> bool:
    """Forward mode is on, and this is not the inside of a Function, where it is switched off."""
    return in_forward_mode() and torch._C._is_fwd_grad_enabled()


def is_exporting() -> bool:
    # In torch 2.11, Dynamo takes `torch.compiler.is_exporting()` to be True whenever it compiles.
    return torch.compiler._is_exporting_flag


def in_onnx_export() -> bool:
    tracing = is_exporting() or torch.jit.is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()


def route(values: Iterable[Any]) -> Route:
    """Choose from the state of PyTorch and from the tensors among `values`."""
    if torch._C._are_functorch_transforms_active():
        kinds = _transforms()
        # A Function's `jvp` is invisible to an outer forward mode.
        nested = kinds.count(_functorch.TransformType.Jvp) > 1
        if nested or _functorch.TransformType.Functionalize in kinds:
            return Route.COMPOSITE
        return Route.TRANSFORMED
    found = Route.DIRECT
    for value in values:
        if not isinstance(value, Tensor):
            continue
        if value.is_complex():  # the derivatives by hand leave out the conjugates
            return Route.COMPOSITE
        if type(value) not in _PLAIN or value.is_meta:
            found = Route.OPERATOR
        elif not torch._C._has_storage(value):
            # `is_grads_batched` has its own vmap, which would lose a Function's graph.
            return (
                Route.COMPOSITE if _functorch.is_legacy_batchedtensor(value) else Route.TRANSFORMED
            )
    if forward_ad._current_level >= 0:
        return Route.TRANSFORMED
    if is_in_torch_dispatch_mode():
        return Route.COMPOSITE if _counts_operations() else Route.OPERATOR
    return Route.OPERATOR if torch._C._get_tracing_state() else found


def _counts_operations() -> bool:
    # By name: its module would load Triton, and it takes no formula once it has been made.
    return any(
        type(mode).__name__ == "_FlopCounterMode" for mode in _get_current_dispatch_mode_stack()
    )


def is_watched(values: Iterable[Any]) -> bool:
    """A kernel must not run on these values unseen, or they have no memory for it to run on."""
    unreal = (type(v) not in _PLAIN or v.is_meta for v in values if isinstance(v, Tensor))
    return is_in_torch_dispatch_mode() or any(unreal)


def is_eager(values: Iterable[Any]) -> bool:
    return not torch.compiler.is_compiling() and route(values) is Route.DIRECT


def backward_route(values: Iterable[Any]) -> Route:
    """TRANSFORMED means that this backward pass may itself be differentiated or batched."""
    found = Route.TRANSFORMED if torch.is_grad_enabled() else route(values)
    return Route.TRANSFORMED if found is Route.COMPOSITE else found


def frees_graph() -> bool:
    """This runs in a backward pass that was not asked to retain its graph."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def any_wanted(values: Iterable[Any]) -> bool:
    """A backward pass will owe one of the values a gradient."""
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def may_vary(tensor: Tensor) -> bool:
    """A derivative of some mode and level may be taken with respect to it."""
    if _functorch.is_functorch_wrapped_tensor(tensor) or _functorch.is_legacy_batchedtensor(tensor):
        return True
    is_dual = in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None
    return is_dual or any_wanted((tensor,))


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


class _Unviewed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads


def unviewed(view: Tensor) -> Tensor:
    """The same memory as a tensor of its own, because a view forbids some in-place operators."""
    if not is_eager((view,)):
        return view
    return _Unviewed.apply(view) if view.requires_grad else view.detach()


def stacked(tensors: list[Tensor]) -> Tensor:
    """`torch.stack`, but without a copy of a lone tensor that no backward pass reads."""
    if len(tensors) == 1 and is_eager(tensors):
        return unviewed(tensors[0].unsqueeze(0))
    return torch.stack(tensors)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without loading Dynamo where nothing else has."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments, **keywords)
        return (disabled() if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    return run
