"""Run a user's step once, and note each operator that touches the step's own values.

What depends on none of them is computed by torch as usual, keeps its history, and is *fixed*. The
tape holds no tensor and no number, so equal tapes share one translation.
"""

import functools
import re
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _functorch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rnn_layer.programs.operators import is_simple_power
from rnn_layer.programs.stand_ins import StandIns


class Unsupported(BaseException):
    """The kernels cannot run this step. It is no Exception, which the step might catch."""


class Own(NamedTuple):
    """One of the step's own values, as an operator saw it. Views share a place."""

    place: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    has_history: bool


class Fixed(NamedTuple):
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_history: bool


class Number(NamedTuple):
    number: int


class Entry(NamedTuple):
    name: str  # in ATen, as in "add_.Tensor"; or "refused", "function" or "adopt"
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...] = ()
    result: Own | None = None
    writes: bool = False
    with_history: bool = True


class Backward(NamedTuple):
    """What an `autograd.Function` that the step used does in its backward."""

    inputs: tuple[Own | None, ...]
    grad: Own
    entries: tuple[Entry, ...]
    grads: tuple[Any, ...]
    only_once: bool


DRAWS = "randn", "randn_like", "rand", "rand_like", "normal", "bernoulli", "uniform", "exponential"
_READS_NO_VALUE = re.compile("(zeros|ones|full|empty)_like|new_(zeros|ones|full|empty).*")
_OTHER_VIEWS = re.compile("_unsafe_view|unsafe_split.*|(squeeze|unsqueeze|t|transpose|detach)_")
_NUMBER_TYPES = "number", "Tensor", "float"


class _Facts(NamedTuple):
    name: str
    is_view: bool
    writes: bool
    is_random: bool
    reads: bool
    numbers: frozenset[int | str]  # the arguments in which a number is a value, and no structure


@functools.cache
def _facts(operator: Any) -> _Facts:
    name, schema = operator.overloadpacket.__name__, operator._schema
    numbers = {
        key
        for place, argument in enumerate(schema.arguments)
        if str(argument.type).removeprefix("Optional[").removesuffix("]") in _NUMBER_TYPES
        and "norm" not in name.replace("layer_norm", "").replace("normal", "")
        and argument.name != "correction"
        for key in (place, argument.name)
    }
    return _Facts(
        operator.__name__ if operator.namespace == "aten" else str(operator),
        (operator.is_view and name != "lift_fresh") or bool(_OTHER_VIEWS.fullmatch(name)),
        schema.is_mutable,
        torch.Tag.nondeterministic_seeded in operator.tags,
        not _READS_NO_VALUE.fullmatch(name),
        frozenset(numbers),
    )


def _tensors(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])


def _users_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import Dynamo

    def __init__(self, with_lines: bool = False, transformed: bool = False) -> None:
        """`transformed` is for `torch.func` and forward mode, whose wrappers no operator sees."""
        self.entries: list[Entry] = []
        self.lines: dict[Entry, str] | None = {} if with_lines else None
        self.fixed: list[Tensor] = []
        self.numbers: list[float] = []
        self.own: list[Tensor] = []  # alive, so that no id or address is used again
        self.stand_ins = StandIns() if transformed else None
        self._places: dict[int, int] = {}  # by the address of the storage
        self._renamed: dict[int, int] = {}  # by id: a Function's result, which may be a view
        self._fixed_numbers: dict[int, int] = {}  # by id
        self._fresh: dict[int, Tensor] = {}  # fixed tensors that the step made and may yet write to
        self._functions: dict[Any, tuple[Tensor, int]] = {}
        self._count = 0
        self._first_node = torch._C._autograd._get_sequence_nr()

    def __enter__(self) -> "Recorder":
        # The inherited method also sets flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(self)
        torch._C._push_on_torch_function_stack(_Watcher(self))
        return self

    def __exit__(self, *_: Any) -> None:
        torch._C._pop_torch_function_stack()
        torch._C._pop_torch_dispatch_stack(None)

    def release(self) -> list[weakref.ref[Tensor]]:
        """Let go of the step's own tensors. Any that lives on was kept by the step."""
        watched = list(map(weakref.ref, self.own))
        self.own, self._functions = [], {}
        return watched

    def note(self, entry: Entry) -> None:
        self.entries.append(entry)
        if self.lines is not None:
            self.lines[entry] = _users_line()

    def refuse(self, what: str, at_once: bool = False) -> None:
        """Go on, if that harms nothing, so that a counter further on is still noticed."""
        self.note(Entry("refused", (what,)))
        if at_once:
            raise Unsupported(what)

    def _new_place(self) -> int:
        self._count += 1
        return self._count - 1

    def add_own(self, tensor: Tensor) -> Own:
        place = self._places[_storage(tensor)] = self._new_place()
        self.own.append(tensor)
        return _own(tensor, place)

    def place(self, tensor: Tensor) -> int | None:
        node = tensor.grad_fn
        if isinstance(node, BackwardCFunction) and node._sequence_nr() >= self._first_node:
            return self._place_of_result(tensor, node)
        place = self._renamed.get(id(tensor))
        return self._places.get(_storage(tensor)) if place is None else place

    def _place_of_result(self, tensor: Tensor, node: Any) -> int | None:
        """A Function leaves no trace but its node, so it is noticed when its result is used."""
        name, stored = type(node).__name__.removesuffix("Backward"), _storage(tensor)
        if name == "BackwardHookFunction":
            self.refuse("a backward hook", True)
        if stored not in self._places or tensor.output_nr:
            self.refuse(f"{name}, unless it gives one result, from the step's own values,", True)
        if node not in self._functions:
            value = _own(tensor, self._renamed.get(id(tensor), self._places[stored]))
            self._functions[node] = tensor, self._new_place()
            result = value._replace(place=self._count - 1)
            self.note(Entry("function", (value, len(self._functions) - 1), (), result))
        return self._functions[node][1]

    def describe(self, value: Any, is_value: bool = False) -> Any:
        if isinstance(value, Tensor):
            place = self.place(value)
            return self._add_fixed(value) if place is None else _own(value, place)
        if isinstance(value, list | tuple):
            return tuple(map(self.describe, value))
        if is_value and isinstance(value, int | float):
            self.numbers.append(value)
            return Number(len(self.numbers) - 1)
        return value

    def _add_fixed(self, tensor: Tensor) -> Fixed:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            self.refuse("a sparse tensor or a subclass of Tensor")
        if id(tensor) not in self._fixed_numbers:
            self._fixed_numbers[id(tensor)] = len(self.fixed)
            self.fixed.append(tensor)
            self._fresh.pop(_storage(tensor), None)
        number = self._fixed_numbers[id(tensor)]
        return Fixed(number, tensor.shape, tensor.dtype, tensor.requires_grad)

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dispatch(operator, _facts(operator), args, kwargs or {})

    def _dispatch(self, operator: Any, facts: _Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = _tensors((*args, *kwargs.values())) if facts.reads else []
        places = [self.place(tensor) for tensor in tensors]
        if not facts.is_random and places.count(None) == len(places):
            return self._run_fixed(operator, facts, args, kwargs, tensors)
        if facts.is_view:  # `translate` reads it from the result's strides
            result = operator(*args, **kwargs)
            for view in _tensors([result]):
                if view.dtype != args[0].dtype or view.is_neg():
                    self.refuse(facts.name)
                self._renamed[id(view)] = places[0]  # type: ignore[assignment]
                self.own.append(view)
            return result

        name = facts.name.partition(".")[0]
        if facts.is_random and (name.rstrip("_") not in DRAWS or kwargs.get("generator")):
            self.refuse(f"{name} with a generator" if kwargs.get("generator") else name, True)
        if "batch_norm" in name or "out" in kwargs or (facts.writes and name.startswith("_")):
            self.refuse(name, True)  # it may write to any of its arguments
        if facts.writes and places[0] is None:
            self._adopt(args[0], name)
        numbers = facts.numbers
        if name in ("pow", "pow_") and not isinstance(args[1], Tensor) and is_simple_power(args[1]):
            numbers = frozenset()
        arguments = tuple([self.describe(v, place in numbers) for place, v in enumerate(args)])
        options = tuple([(key, self.describe(v, key in numbers)) for key, v in kwargs.items()])
        if name == "nan_to_num":
            arguments = self._with_largest(args, arguments)

        if facts.is_random:  # torch's generator must not notice how often a step is recorded
            result = args[0].fill_(0.5) if facts.writes else _undrawn(args, kwargs, tensors)
        else:
            result = operator(*args, **kwargs)
        results = _tensors([result])
        made = self.add_own(results[0]) if results and not facts.writes else None
        self.note(
            Entry(facts.name, arguments, options, made, facts.writes, torch.is_grad_enabled())
        )
        for other in results[1:]:  # it gets no value, so a step that reads it is refused
            self.add_own(other)
        return result

    def _with_largest(self, args: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        largest = torch.finfo(args[0].dtype).max
        pairs = zip((*arguments[1:], None, None, None), (0, largest, -largest), strict=False)
        return arguments[0], *(given or self.describe(usual, True) for given, usual in pairs)

    def _run_fixed(
        self, operator: Any, facts: _Facts, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        if facts.writes and (
            not tensors or _storage(kwargs.get("out", tensors[0])) not in self._fresh
        ):
            self.refuse(f"{facts.name.partition('.')[0]} on a tensor that is not the step's", True)
        result = operator(*args, **kwargs)
        results = _tensors([result])
        if not facts.is_view and not facts.writes:
            self._fresh |= {_storage(tensor): tensor for tensor in results}
        if self.stand_ins and any(map(self.stand_ins.knows, tensors)):
            if facts.writes or not results or not torch.is_grad_enabled():
                self.refuse(f"{facts.name} on a fixed tensor, under this transform,", True)
            self.stand_ins.derive(results, operator, args, kwargs)
        return result

    def _adopt(self, tensor: Tensor, name: str) -> None:
        """A tensor that the step made, such as zeros, becomes its own when it is written to."""
        whole = self._fresh.pop(_storage(tensor), None)
        if whole is None or whole.requires_grad or (self.stand_ins and self.stand_ins.knows(whole)):
            self.refuse(f"{name} on a tensor that is not the step's", True)
        assert whole is not None
        # What is drawn into was never set, and must not differ from one recording to the next.
        is_blank = name.rstrip("_") in DRAWS and tensor is whole
        before = self._add_fixed(torch.zeros_like(whole) if is_blank else whole.clone())
        self.note(Entry("adopt", (before,), (), self.add_own(whole)))

    def record_backwards(self) -> tuple[Backward, ...]:
        """Run the backward of each Function that the step used. Its numbers too may change."""
        found, forward = [], self.entries
        for node, (result, _) in list(self._functions.items()):
            with torch._C.DisableTorchFunction():
                inputs = tuple(self._source(node, *edge) for edge in node.next_functions)
                with torch._C._DisableTorchDispatch():
                    grad = result.new_zeros(result.shape, requires_grad=True).clone()
                own, self.entries = self.add_own(grad), []
            try:
                grads = node.apply(grad, *[None] * (len(node._input_metadata) - 1))
            except Exception as error:
                self.refuse(f"{type(node).__name__}, which raised {error!r},", True)
            with torch._C.DisableTorchFunction():
                grads = grads if isinstance(grads, tuple) else (grads,)
                once = any("Error" in type(g.grad_fn).__name__ for g in _tensors(grads))
                pairs = zip(grads, node.needs_input_grad, strict=False)
                grads = tuple(self.describe(each) for each, needed in pairs if needed)
            inputs = tuple(source for source in inputs if source)
            found.append(Backward(inputs, own, tuple(self.entries), grads, once))
            self.entries = forward
        if len(found) < len(self._functions):
            self.refuse("a Function inside the backward of another")
        return tuple(found)

    def _source(self, function: Any, node: Any, number: int) -> Own | None:
        """The step's value to which one edge of a Function's node leads."""
        if node is None:
            return None
        for tensor in self.own:
            if tensor.grad_fn is node and tensor.output_nr == number:
                return self.describe(tensor)
        name = type(function).__name__.removesuffix("Backward")
        self.refuse(f"{name} with a fixed tensor that needs a gradient", True)
        return None


def _undrawn(args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Tensor:
    """A tensor like the one that a random operator would give."""
    options = {key: kwargs.get(key) for key in ("dtype", "device")}
    if not tensors:
        return torch.full(args[-1], 0.5, **options)
    return torch.full_like(torch.broadcast_tensors(*tensors)[0], 0.5, **options)


def _own(tensor: Tensor, place: int) -> Own:
    # A view made under no_grad claims to need a gradient, but passes none on.
    has_history = tensor.requires_grad and (tensor.grad_fn is not None or not tensor._is_view())
    offset: Any = tensor.storage_offset()
    return Own(place, tensor.shape, tensor.stride(), offset, tensor.dtype, has_history)


def _methods(names: str) -> Iterator[Any]:
    return (getattr(Tensor, name) for name in names.split())


# What no operator shows
_READS = {
    *_methods("tolist numpy __array__ __dlpack__ data_ptr untyped_storage __repr__ __format__"),
    *_methods("__float__ __int__ __bool__ __index__ item __deepcopy__ __reduce_ex__"),
    Tensor.grad_fn.__get__,  # type: ignore[union-attr]
}
_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_NEVER = {
    *_methods("register_hook retain_grad backward requires_grad_"),
    Tensor.data.__set__,  # type: ignore[attr-defined]
    torch.autograd.grad,
    torch.autograd.backward,
}


class _Watcher(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        if function in _NEVER:
            recorder.refuse(_name(function), True)
        if function in _READS or function in _LISTS:
            nested = [a for a in args if function in _READS or not isinstance(a, Tensor)]
            for tensor in _tensors(tree_leaves(nested)):
                if recorder.stand_ins or recorder.place(tensor) is not None:
                    recorder.refuse(_name(function), recorder.stand_ins is not None)
        if recorder.stand_ins:
            args, kwargs = tree_map_only(Tensor, self._plain, (args, kwargs))
        return (_rrelu if function is F.rrelu else function)(*args, **kwargs or {})

    def _plain(self, tensor: Tensor) -> Tensor:
        recorder, stand_ins = self.recorder, self.recorder.stand_ins
        assert stand_ins is not None
        if not _functorch.is_functorch_wrapped_tensor(tensor) and (
            not tensor.is_floating_point()
            or stand_ins.knows(tensor)
            or _storage(tensor) in recorder._fresh
            or recorder.place(tensor) is not None
        ):
            return tensor
        return stand_ins.for_tensor(tensor)


def _name(function: Any) -> str:
    is_property = function.__name__ in ("__get__", "__set__")
    return (function.__self__ if is_property else function).__name__


def _rrelu(x: Tensor, lower: float, upper: float, training: bool, inplace: bool) -> Tensor:
    """Its own operator draws and writes its slopes in one."""
    slopes = torch.empty_like(x).uniform_(lower, upper) if training else (lower + upper) / 2
    result = torch.where(x > 0, x, x * slopes)
    return x.copy_(result) if inplace else result
