"""A user's own activation, as a program for the kernels."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from rnn_layer import kernels
from rnn_layer.autograd import routing
from rnn_layer.autograd.routing import Route
from rnn_layer.checks import Precision
from rnn_layer.kernels import script
from rnn_layer.programs.builder import Builder
from rnn_layer.programs.primitives import PRIMITIVES, sum_dtype
from rnn_layer.programs.program import Program, parse

_PER_UNIT = {*PRIMITIVES, "sequence", "constant", "literal", "uniform", "function", "hole"}
_tested: set[Program] = set()
_passed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Recorded(NamedTuple):
    text: str
    constants: tuple[Tensor, ...]
    draws: bool


def name_of(g: Any) -> str:
    return g if isinstance(g, str) else getattr(g, "__name__", None) or repr(g)


def recorded(
    g: Callable[..., Any], like: Tensor, rows: int, precision: Precision
) -> Recorded | None:
    """g on values (rows, H), for a recurrent weight `like`; or None, if it needs the plain loop."""
    if _is_torchs_own(g) and (found := recorded_for_good(g, like.shape[0])):
        return Recorded(found[0], (), found[1])
    return None if routing.is_exporting() else _recorded_now(g, like, rows, precision)


def is_fixed(g: Any) -> bool:
    return type(g) is str or _is_torchs_own(g)


def _is_torchs_own(g: Any) -> bool:
    """Such a function reads nothing that could change."""
    is_function = isinstance(g, BuiltinFunctionType | FunctionType)
    return is_function and getattr(g, "__module__", None) in (
        "torch",
        "torch.nn.functional",
        "torch._C._nn",
    )


def recorded_for_good(g: Any, units: int) -> tuple[str, bool] | None:
    return _with_literals(g, int(units))


@functools.lru_cache(256)
def _with_literals(g: Any, units: int) -> tuple[str, bool] | None:
    with _disable_current_modes(), temporarily_clear_interpreter_stack(), torch.enable_grad():
        with routing.outside_jit_trace():
            found = _record(g, torch.zeros(2, units, dtype=torch.float64, device="cpu"))
        if isinstance(found, str) or any(c.dim() != 1 or c.requires_grad for c in found.constants):
            return None
        numbers = [constant.tolist() for constant in found.constants]
    program, builder = parse(found.text), Builder()

    def replace(_: int, node: Any, __: Any) -> Any:
        return (
            builder.cat([*map(builder.value, numbers[node.detail])])
            if node.op == "constant"
            else None
        )

    a = builder.replay(program, replace)[program.outputs[0]]
    return builder.finish([], {0: a}).program.text, program.draws


@routing.hidden_from_dynamo
def _recorded_now(g: Any, like: Tensor, rows: int, precision: Precision) -> Recorded | None:
    if routing.route((like,)) in (Route.OPERATOR, Route.COMPOSITE) or not rows:
        return None
    script.forbid()
    dtype = precision.given or torch.float32
    found = _record(g, torch.zeros(rows, like.shape[0], dtype=dtype, device=like.device))
    if not isinstance(found, str):
        dtype = sum_dtype(precision.working)
        return found._replace(constants=tuple(constant.to(dtype) for constant in found.constants))
    if not kernels.is_reference(precision.backend, like.device):
        report_plain_loop(found, f"nonlinearity {name_of(g)}", precision.backend)
    return None


def report_plain_loop(reason: str, subject: str, backend: str) -> None:
    message = f"the kernels cannot run {subject}, because of {reason.rstrip(',')}"
    if not kernels.is_automatic(backend):
        raise NotImplementedError(message)
    warnings.warn(f"{message}: it runs in a plain loop, which is slower", stacklevel=1)


def _record(g: Any, s: Tensor) -> Recorded | str:
    from rnn_layer.programs.record import record

    def step(_: list[Tensor], inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [], [g(inputs[0].clone())]  # which it may change in place

    with routing.without_autocast():
        found = record(step, g, [], [s], s.shape[0], s.element_size() < 4)
        if isinstance(found, str):
            _require_elementwise(g, s)
            return found
        program = found.named.program
        if found.outputs[0].shape != s.shape or found.named.matrices:
            raise _not_elementwise(g)
        nodes = program.nodes
        moves = [
            n for n in nodes if n.op not in _PER_UNIT and nodes[n.arguments[0]].op != "constant"
        ]
        if moves and program not in _tested:
            _require_elementwise(g, s)
            _tested.add(program)
    constants = tuple(found.given[name] for name in found.named.constants)
    return Recorded(program.text, constants, program.draws)


def require_elementwise_once(g: Any, like: Tensor, rows: int, precision: Precision) -> None:
    """For a single step, which is over long before a test would be."""
    if routing.is_eager((like,)) and rows and _passed.get(id(g)) is not g:
        _require_elementwise(
            g, like.new_empty((rows, like.shape[0]), dtype=precision.given or torch.float32)
        )
        with contextlib.suppress(TypeError):  # it takes no weak reference
            _passed[id(g)] = g


def _not_elementwise(g: Any) -> ValueError:
    return ValueError(
        f"nonlinearity {name_of(g)} is not elementwise: rnn_layer.scan takes a step of any kind"
    )


def _require_elementwise(g: Any, like: Tensor) -> None:
    """Changing some of g's inputs must leave its outputs elsewhere alone."""
    if torch._C._are_functorch_transforms_active():
        return
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, *like.shape, generator=generator, device="cpu").to(like)
    draws = torch.rand(4, *like.shape, generator=generator, device="cpu").to(like.device)
    results = []
    for kept in (draws[0] < 2, *(draws < 0.5)):
        with torch.no_grad(), torch.random.fork_rng([like.device] if like.is_cuda else []):
            results.append((kept, g(first.where(kept, second))))
    (_, whole), *others = results
    if not isinstance(whole, Tensor) or whole.shape != like.shape:
        raise _not_elementwise(g)
    if not all(torch.isclose(a, whole, equal_nan=True)[kept].all() for kept, a in others):
        raise _not_elementwise(g)
