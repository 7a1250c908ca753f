"""From a rule's `forward` and `backward` come its Functions, its operators and its vmap."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rnn_layer import kernels, records
from rnn_layer.autograd import batching, replay, routing
from rnn_layer.autograd.routing import Route
from rnn_layer.kernels.interface import Kernels

Grads = Sequence[Tensor | None]

RULES: dict[str, type["Rule"]] = {}


class Setting(NamedTuple):
    """How one pass runs."""

    kernels: Kernels
    needs: Any = None  # the call, with a bool for each tensor: it is owed a gradient
    observer: Any = None
    is_followed: bool = False  # by autograd, so the pass uses differentiable kernels
    may_overwrite: bool = False  # what forward kept, since nothing will read it again


class Rule:
    """A computation on one record of arguments, `Call`, and its derivative.

    Its outputs are a list: the results, and after them whatever else backward can use.
    """

    Call: ClassVar[Any]
    name: ClassVar[str]
    _eager: ClassVar[Any]
    _transformed: ClassVar[Any]
    _operator: ClassVar[Any]
    _backward_operator: ClassVar[Any]

    @staticmethod
    def forward(on: Setting, call: Any) -> list[Tensor]:
        raise NotImplementedError

    @staticmethod
    def backward(on: Setting, call: Any, outputs: Sequence[Tensor], grads: Grads) -> Any:
        """`on.needs`, with a gradient in place of each True. One that is left is zero."""
        raise NotImplementedError

    @staticmethod
    def tangents(call: Any, outputs: Sequence[Tensor], dots: Any) -> list[Tensor]:
        """Forward mode, for a rule that does not leave it to `composed`."""
        raise NotImplementedError

    @staticmethod
    def composed(call: Any, route: Route, observer: Any) -> list[Tensor] | None:
        """The results from other differentiable parts, where those serve this route better."""
        raise NotImplementedError

    @staticmethod
    def blanks(call: Any) -> list[Tensor]:
        """Empty tensors like the outputs."""
        raise NotImplementedError

    @staticmethod
    def count_results(call: Any) -> int:
        raise NotImplementedError

    @staticmethod
    def row_axes(call: Any) -> list[int]:
        """The axis of the rows in each output, for vmap."""
        raise NotImplementedError

    @staticmethod
    def to_save(on: Setting | None, call: Any, outputs: list[Any]) -> tuple[Any, list[Any]]:
        """The call and the outputs, without the tensors that backward will not read."""
        return call, outputs

    @classmethod
    def apply(cls, call: Any, observer: Any = None) -> Sequence[Tensor]:
        """The results, in whichever form the state of PyTorch calls for."""
        if torch.compiler.is_dynamo_compiling():
            from rnn_layer.dynamo import apply_in_graph

            return apply_in_graph(cls.name, *records.arguments(call))
        values = records.leaves(call)
        route, count = routing.route(values), cls.count_results(call)
        if observer is not None and route is not Route.DIRECT:
            raise RuntimeError(routing.TRACE_NEEDS_EAGER)
        with routing.without_autocast():
            if (results := cls.composed(call, route, observer)) is not None:
                return results[:count]
            if route is Route.OPERATOR:
                return cls._operator(*_arguments(call))[:count]
            if route is not Route.DIRECT:
                return cls._transformed.apply(_Shape(call), *values)[:count]
            if routing.any_wanted(values):
                return cls._eager.apply((call, observer), *values)
            return cls.forward(Setting(_load(call), None, observer), call)[:count]

    def __init_subclass__(cls, name: str) -> None:
        cls.name, RULES[name] = name, cls
        methods = {"__module__": cls.__module__, "rule": cls}
        cls._eager = type(cls.__name__, (_Eager,), methods)
        cls._transformed = type(cls.__name__, (_Transformed,), methods)
        cls._operator, cls._backward_operator = _operators(cls)


def _load(call: Any) -> Kernels:
    first = call[0]
    while not isinstance(first, Tensor):
        first = first[0] if isinstance(first, tuple) else call.frame
    return kernels.load(call.backend, first.device)


def _arguments(call: Any) -> list[Any]:
    first = next(value for value in records.leaves(call) if isinstance(value, Tensor))
    return records.arguments(call, torch.empty(0, device=first.device))


class _Shape:
    """A call's build and options, without its tensors. It is no tuple, which vmap would open."""

    def __init__(self, call: Any) -> None:
        options = (None if isinstance(v, Tensor) else v for v in records.leaves(call))
        self.blank = records.refilled(call, options)

    def filled(self, values: Sequence[Any]) -> Any:
        return records.refilled(self.blank, iter(values))


def _save(ctx: Any, call: Any, outputs: Sequence[Any], for_forward: bool = False) -> None:
    """Keep the tensors under autograd's care, and the rest on the context."""
    values = records.leaves(call)
    tensors = [v if isinstance(v, Tensor) else None for v in values]
    ctx.options = [None if isinstance(v, Tensor) else v for v in values]
    ctx.blank = records.refilled(call, iter(ctx.options))
    ctx.save_for_backward(*tensors, *outputs)
    if for_forward:
        ctx.save_for_forward(*tensors, *outputs)
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> tuple[Any, Sequence[Tensor]]:
    tensors = ctx.saved_tensors
    values = [o if t is None else t for t, o in zip(tensors, ctx.options, strict=False)]
    return records.refilled(ctx.blank, iter(values)), tensors[len(values) :]


@routing.hidden_from_dynamo
def _differentiate(
    rule: type[Rule], ctx: Any, flags: Sequence[bool], grads: Grads, observer: Any = None
) -> list[Tensor | None]:
    """A gradient for each of the call's leaves."""
    call, outputs = _saved(ctx)
    needs, grads = records.refilled(call, iter(flags)), grads[: rule.count_results(call)]
    route = routing.backward_route((*outputs, *grads))
    if route is Route.OPERATOR and all(output is not None for output in outputs):
        found = iter(rule._backward_operator(*_arguments(call), outputs, grads, flags))
        return [next(found) if flag else None for flag in flags]
    if route is Route.DIRECT:
        on = Setting(_load(call), needs, observer, False, routing.frees_graph())
    else:
        on = Setting(RULES["time_loop"].differentiable_kernels(), needs, observer, True)  # type: ignore[attr-defined]
    with routing.without_autocast():
        pairs = zip(records.leaves(rule.backward(on, call, outputs, grads)), flags, strict=True)
    return [grad if flag and isinstance(grad, Tensor) else None for grad, flag in pairs]


class _Eager(torch.autograd.Function):
    """The quickest form. It takes a call with its observer, and then the call's leaves."""

    rule: ClassVar[type[Rule]]

    @classmethod
    def forward(cls, ctx: Any, given: Any, *_: Any) -> Any:
        rule = ctx.rule = cls.rule
        call, ctx.observer = given
        on = Setting(
            _load(call), records.refilled(call, iter(ctx.needs_input_grad[1:])), ctx.observer
        )
        outputs = rule.forward(on, call)
        _save(ctx, *rule.to_save(on, call, outputs))
        return tuple(outputs[: rule.count_results(call)])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *_differentiate(ctx.rule, ctx, ctx.needs_input_grad[1:], grads, ctx.observer)


class _Transformed(torch.autograd.Function):
    """The form that `torch.func` and forward mode need, which costs several times more to call."""

    rule: ClassVar[type[Rule]]

    @classmethod
    def forward(cls, shape: _Shape, *values: Any) -> Any:
        call = shape.filled(values)
        if routing.is_watched(values):
            return tuple(cls.rule._operator(*_arguments(call)))
        return tuple(cls.rule.forward(Setting(_load(call)), call))

    @classmethod
    def setup_context(cls, ctx: Any, inputs: Any, output: Any) -> None:
        call, ctx.rule = inputs[0].filled(inputs[1:]), cls.rule
        _save(ctx, call, output, for_forward=True)
        ctx.mark_non_differentiable(*output[cls.rule.count_results(call) :])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *_differentiate(ctx.rule, ctx, ctx.needs_input_grad[1:], grads)

    @classmethod
    def jvp(cls, ctx: Any, _: Any, *dots: Any) -> Any:
        call, outputs = _saved(ctx)
        with routing.without_autocast():
            return tuple(cls.rule.tangents(call, outputs, records.refilled(call, iter(dots))))

    @classmethod
    def vmap(cls, info: Any, dims: Any, shape: _Shape, *values: Any) -> Any:
        def run(call: Any) -> Sequence[Tensor]:
            return cls.apply(_Shape(call), *records.leaves(call))

        call = shape.filled(values)
        outputs, axes = batching.vmap(run, call, dims[1:], info.batch_size, cls.rule.row_axes(call))
        return tuple(outputs), tuple(axes)


def _operators(rule: type[Rule]) -> tuple[Any, Any]:
    """An opaque operator for each pass, for compilers and exports."""
    parameters = records.schema(rule.Call)
    read = functools.partial(records.from_arguments, rule.Call)

    def forward(*arguments: Any) -> list[Tensor]:
        # Functions switch forward mode off around this call. Without one, tangents would vanish.
        if routing.carries_tangents():
            raise RuntimeError(
                f"rnn_layer::{rule.name} has no forward-mode derivative once exported or compiled: "
                "differentiate the original module"
            )
        return replayed(outputs_of, *arguments)

    def replayed(function: Any, *arguments: Any) -> list[Tensor]:
        count = len(parameters)
        unfilled = [[*v[:-1], None] if type(v) is list else v for v in arguments[:count]]
        with routing.without_autocast():
            return list(replay.on_arguments(function, [*unfilled, *arguments[count:]]))

    def outputs_of(*arguments: Any) -> list[Tensor]:
        call = read(arguments)
        return [output.contiguous() for output in rule.forward(Setting(_load(call)), call)]

    def owed(call: Any, flags: Sequence[bool]) -> list[Tensor]:
        return list(itertools.compress(records.leaves(call), flags))

    def gradients_of(*arguments: Any) -> list[Tensor]:
        call, (outputs, grads, flags) = read(arguments), arguments[-3:]
        on = Setting(_load(call), records.refilled(call, iter(flags)))
        gradients = owed(rule.backward(on, call, outputs, grads), flags)
        found: list[Tensor] = []
        for grad, like in zip(gradients, owed(call, flags), strict=True):
            grad = grad if isinstance(grad, Tensor) else like.new_zeros(like.shape)
            is_shared = any(grad is other for other in found)
            found.append(grad.to(like.dtype, copy=is_shared).contiguous())
        return found

    def define(name: str, run: Any, more: Sequence[str] = ()) -> Any:
        schema = f"({', '.join([*parameters, *more])}) -> Tensor[]"
        return torch.library.custom_op(f"rnn_layer::{name}", run, mutates_args=(), schema=schema)

    operator = define(rule.name, forward)
    operator.register_fake(lambda *arguments: rule.blanks(read(arguments)))
    more = "Tensor[] outputs", "Tensor?[] grads", "bool[] needs"
    backward_operator = define(f"{rule.name}_backward", lambda *a: replayed(gradients_of, *a), more)
    backward_operator.register_fake(
        lambda *arguments: [v.new_empty(v.shape) for v in owed(read(arguments), arguments[-1])]
    )

    def keep(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        call = read(inputs)
        _save(ctx, *rule.to_save(None, call, output))
        ctx.mark_non_differentiable(*output[rule.count_results(call) :])

    def differentiate(ctx: Any, grads: Grads) -> tuple[Any, ...]:
        flags = [flag is True for flag in records.leaves(read(ctx.needs_input_grad))]
        found = _differentiate(rule, ctx, flags, grads)
        return tuple(records.arguments(records.refilled(ctx.blank, iter(found))))

    def vmap(info: Any, dims: Any, *arguments: Any) -> Any:
        def run(call: Any) -> Sequence[Tensor]:
            return operator(*_arguments(call))

        call = read(arguments)
        return batching.vmap(
            run, call, records.leaves(read(dims)), info.batch_size, rule.row_axes(call)
        )

    operator.register_autograd(differentiate, setup_context=keep)
    if rule.row_axes is not Rule.row_axes:
        operator.register_vmap(vmap)
    return operator, backward_operator
