"""Plan a call once: a small call that keeps coming back is replayed from a script.

Most of a small call's time is Python, which checks arguments, builds records and lays out launches.
For given options, shapes and strides all that gives the same every time. So after a few such calls
its allocations, operators and launches are noted, forward and backward, and from then on only
those run. They are the same kernels on the same numbers, so the results have the same bits.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from rnn_layer import kernels
from rnn_layer.autograd import routing
from rnn_layer.autograd.routing import Route
from rnn_layer.kernels.script import Differs, Script

CALLS_BEFORE_SCRIPT = 8  # writing one costs about as much as twenty calls save
MOST_BYTES = 32 << 20  # of the tensors that a forward pass touches; a larger one has little to gain
MOST_KEYS, MOST_PLANS = 512, 8

Function = Callable[..., Sequence[Tensor]]

_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class _Plans(list["_Plan"]):
    misses = 0


_plans: dict[Any, _Plans] = {}


def call(function: Function, options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Any:
    """`function(options, *tensors)`, which must depend on nothing else. A tensor may be None."""
    # Saved-tensor hooks, as in a checkpoint, must see the same tensors at every call.
    if (
        torch.compiler.is_compiling()
        or kernels.choice.name != "auto"
        or forward_ad._current_level >= 0
        or _top_hooks(True)
    ):
        return function(options, *tensors)
    present = [tensor for tensor in tensors if tensor is not None]
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    try:
        key = (
            function, options, tensors[0].shape, len(present) < len(tensors) and _gaps(tensors),
            torch.is_grad_enabled(), torch.get_num_threads(), autocast,
        )  # fmt: skip
        plans = _plans.get(key)
    except (AttributeError, TypeError, RuntimeError):  # the function will say what is wrong
        return function(options, *tensors)
    if plans is None:
        if len(_plans) >= MOST_KEYS:
            _plans.clear()
        plans = _plans[key] = _Plans()
    for plan in plans:
        if plan.fits(*present):  # in class, dtype, device, shape, strides and dispatch keys
            try:
                return plan.run(*present)
            except Differs:
                break
    else:
        results = function(options, *tensors)
        plans.misses += 1
        if plans.misses >= CALLS_BEFORE_SCRIPT and len(plans) < MOST_PLANS and _is_plain(present):
            plans.misses = 0
            plans.append(_Plan(function, options, _gaps(tensors), present, results, autocast))
        return results
    return function(options, *tensors)


class _Place(int):
    """Stands for a tensor among the options."""


def on_arguments(function: Function, arguments: list[Any]) -> Any:
    """`function(*arguments)` for an operator, whose tensors may be in lists, and come twice."""
    places: dict[int, _Place] = {}
    tensors: list[Tensor] = []

    def place(tensor: Tensor) -> _Place:
        if id(tensor) not in places:
            places[id(tensor)] = _Place(len(tensors))
            tensors.append(tensor)
        return places[id(tensor)]

    blank = _replaced(arguments, Tensor, place)
    return call(_filled, (function, blank), tuple(tensors))


def _filled(options: tuple[Any, ...], *tensors: Tensor) -> Sequence[Tensor]:
    return options[0](*_replaced(options[1], _Place, tensors.__getitem__))


def _replaced(values: Sequence[Any], kind: type, change: Callable[[Any], Any]) -> tuple[Any, ...]:
    return tuple([
        _replaced(v, kind, change) if type(v) in (list, tuple)
        else change(v) if isinstance(v, kind) else v
        for v in values
    ])  # fmt: skip


def _gaps(tensors: Sequence[Any]) -> tuple[bool, ...]:
    return tuple([tensor is None for tensor in tensors])


def _is_plain(tensors: Sequence[Any]) -> bool:
    return (
        all(isinstance(t, Tensor) and t.is_cpu and t.numel() and not t.is_neg() for t in tensors)
        and routing.route(tensors) is Route.DIRECT
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._len_torch_function_stack()
        and not torch.is_anomaly_enabled()
    )


class _Plan:
    def __init__(
        self,
        function: Function,
        options: tuple[Any, ...],
        gaps: tuple[bool, ...],
        tensors: list[Tensor],
        results: Sequence[Tensor],
        autocast: Any,
    ) -> None:
        self.function, self.options, self.gaps, self.autocast = function, options, gaps, autocast
        self.fits = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self.needs = [routing.any_wanted((tensor,)) for tensor in tensors]
        self.count, self.threads = len(results), torch.get_num_threads()
        self.backwards: dict[tuple[Any, ...], Any] = {}
        self.run: Callable[..., Any] = self.at_length
        if sum(t.nbytes for t in (*tensors, *results)) <= MOST_BYTES:
            self.forward, script = self._write(tensors, None)
            self.is_random = script.is_random
            if script.is_complete and script.bytes <= MOST_BYTES:
                self.run = self._with_history if any(self.needs) else self.forward

    def at_length(self, *tensors: Tensor) -> Sequence[Tensor]:
        rest = iter(tensors)
        return self.function(self.options, *(None if gap else next(rest) for gap in self.gaps))

    def _with_history(self, *tensors: Tensor) -> Any:
        return _apply(self, *tensors)

    @contextlib.contextmanager
    def _as_when_called(self) -> Iterator[None]:
        with (
            torch.random.fork_rng([]),
            torch.set_grad_enabled(any(self.needs)),
            torch.autocast("cpu", self.autocast or None, bool(self.autocast), False),
            kernels.use_backend("auto"),
        ):
            yield

    def _write(self, tensors: Sequence[Tensor], grads: Sequence[Any] | None) -> tuple[Any, Script]:
        """The script of forward; or, given the results' gradients, of backward."""
        script, saved = Script(), list[Tensor]()
        inputs = [
            _twin(tensor).requires_grad_(need)
            for tensor, need in zip(tensors, self.needs, strict=True)
        ]
        parameters = [script.add(tensor) for tensor in inputs]

        # The graph holds this hook. If that held the script, no collector could free the three.
        def keep(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        allocate = getattr(kernels.load("auto", inputs[0].device), "empty_strided", None)
        with (
            self._as_when_called(),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t),
            script,
        ):
            results = self.at_length(*inputs)
        kept = [n for n in dict.fromkeys(map(script.root_of, saved)) if n not in parameters]
        self.constants = [k for k, result in enumerate(results) if not result.requires_grad]
        forward = script.function(parameters, results, kept, allocate)
        if grads is None:
            return _outside_autocast(forward) if self.autocast else forward, script
        pairs = [
            (result, _twin(grad))
            for result, grad in zip(results, grads, strict=True)
            if grad is not None
        ]
        parameters += [*kept, *(script.add(grad) for _, grad in pairs)]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        outputs, upstream = zip(*pairs, strict=True)
        with (
            routing.without_autocast(),
            script,
        ):  # the graph is retained, so that nothing kept is overwritten
            found = iter(torch.autograd.grad(outputs, wanted, upstream, True, allow_unused=True))
        gradients = [next(found) if need else None for need in self.needs]
        return script.function(parameters, gradients, (), allocate), script

    def backward(
        self, saved: Sequence[Tensor], grads: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        inputs, given = saved[: len(self.needs)], [grad for grad in grads if grad is not None]
        if not given:
            return [None] * len(inputs)
        key = tuple([None if grad is None else grad.stride() for grad in grads])
        fits, run = self.backwards.get(key, (None, None))
        is_followed = torch.is_grad_enabled()
        if is_followed:  # later calls will be too, and should not have to run forward twice
            self.run = self.at_length
        if (
            fits is None
            and not is_followed
            and _is_plain(given)
            and len(self.backwards) < MOST_PLANS
        ):
            run, script = self._write(inputs, grads)
            fits = TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
            run = _outside_autocast(run) if script.is_complete else None
            self.backwards[key] = fits, run
        if run is not None and not is_followed and fits(*given) and not routing.in_forward_mode():
            return run(*saved, *given)
        with self._as_when_called():  # what was kept has no history, so compute it again with one
            if generator is not None:
                torch.set_rng_state(generator)
            inputs = [
                tensor.view_as(tensor) for tensor in inputs
            ]  # tied weights each get their share
            results = self.at_length(*inputs)
        outputs = [result for result, grad in zip(results, grads, strict=True) if grad is not None]
        wanted = [tensor for tensor, need in zip(inputs, self.needs, strict=True) if need]
        found = iter(
            torch.autograd.grad(outputs, wanted, given, create_graph=is_followed, allow_unused=True)
        )
        return [next(found) if need else None for need in self.needs]


def _twin(tensor: Tensor) -> Tensor:
    """The same values and strides, on a storage of its own."""
    span = 1 + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = tensor.detach().as_strided((span,), (1,)).clone()
    return memory.as_strided(tensor.shape, tensor.stride()).detach()


def _outside_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*tensors: Tensor) -> Any:
        with routing.without_autocast():
            return function(*tensors)

    return run


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *tensors: Tensor) -> Any:
        ctx.plan, ctx.generator = plan, torch.get_rng_state() if plan.is_random else None
        found = plan.forward(*tensors)
        ctx.save_for_backward(*tensors, *found[plan.count :])
        ctx.set_materialize_grads(False)
        if plan.constants:
            ctx.mark_non_differentiable(*(found[k] for k in plan.constants))
        return found[: plan.count]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *_backward(ctx.plan, ctx.saved_tensors, grads, ctx.generator)


_backward = routing.hidden_from_dynamo(_Plan.backward)
# What `Function.apply` adds is for transforms, which the guards have ruled out.
_apply = super(torch.autograd.Function, Replayed).apply
