"""Turn a tape into a program, or say what stands in the way."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnn_layer.programs import cells, noise
from rnn_layer.programs.across_units import ACROSS_UNITS
from rnn_layer.programs.builder import Builder, Matrix, Named, Value
from rnn_layer.programs.cells import MIXES_ROWS, Cells, broadcast, laid_out
from rnn_layer.programs.operators import ELEMENTWISE
from rnn_layer.programs.tape import DRAWS, Backward, Entry, Fixed, Number, Own, Unsupported

# Integers are held as floats. Inputs and numbers are checked against this, and sums are counted.
LARGEST_INTEGER = 1 << 20
_EXACT_SUMS = 3
_KEEP_INTEGERS = "where remainder fmod floor_divide div clamp maximum minimum abs neg clone copy"
_LOGIC = {f"bitwise_{op}": f"logical_{op}" for op in ("not", "and", "or", "xor")}
_PRODUCTS = "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"
NUMBERS = "numbers"


class Tape(NamedTuple):
    rows: int
    widens_half: bool  # half precision is autocast's or the model's, and no deliberate rounding
    differentiable: bool
    forward_mode: bool
    carries: tuple[Own, ...]
    sequences: tuple[Own, ...]
    entries: tuple[Entry, ...]
    backwards: tuple[Backward, ...]
    following: tuple[Any, ...]  # the new carries
    outputs: tuple[Any, ...]
    numbers: int


class Constant(NamedTuple):
    """How a fixed tensor is laid out as (rows, units), for the program to read."""

    number: int
    order: tuple[int, ...] | None  # of its axes; None leaves it as it is
    shape: tuple[int, int]

    def of(self, fixed: Sequence[Tensor]) -> Tensor:
        tensor = fixed[self.number]
        return tensor if self.order is None else tensor.permute(self.order).reshape(self.shape)


class Weight(NamedTuple):
    number: int
    shape: tuple[int, int] | None

    def of(self, fixed: Sequence[Tensor]) -> Tensor:
        return fixed[self.number] if self.shape is None else fixed[self.number].reshape(self.shape)


class Translation(NamedTuple):
    named: Named  # sequences by their places; the rest by `Weight`, `Constant` or NUMBERS
    dtype: torch.dtype  # the widest in the step, in which all of it is computed


class Refusal(NamedTuple):
    reason: str
    entry: Entry | None


class _Place(NamedTuple):
    """The contents of one storage."""

    value: Value
    units: np.ndarray  # for each offset that the first row holds, its unit; elsewhere -1
    row_stride: int | None
    has_history: bool = False
    writable: bool = True


def _offsets(tensor: Own, row_axis: int | None) -> np.ndarray:
    shape = [1 if axis == row_axis else size for axis, size in enumerate(tensor.shape)]
    grid = zip(np.indices(shape, sparse=True), tensor.strides, strict=True)
    return np.asarray(sum((index * stride for index, stride in grid), tensor.offset))


class _Translator:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.builder = tape, Builder()
        self.places: dict[int, _Place] = {}
        self.entry: Entry | None = None
        self.integer_sums, self.dtype = 0, torch.float32

    # Reading and writing the step's own tensors

    def first_axis(self, shape: Sequence[int]) -> int | None:
        return 0 if self.tape.rows > 1 and shape[:1] == (self.tape.rows,) else None

    def fill(self, tensor: Own, make: Callable[[int], Value], row_axis: int | None) -> Cells:
        shape = _offsets(tensor, row_axis).shape
        return laid_out(make(math.prod(shape)), shape, row_axis, natural=True)

    def store(self, tensor: Own, content: Cells, **flags: bool) -> None:
        dtype = tensor.dtype
        narrowest = 2 if self.tape.widens_half else 4
        if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize < narrowest):
            raise Unsupported(f"{{}} in {dtype}")
        self.dtype = dtype if dtype == torch.float64 else self.dtype
        offsets = _offsets(tensor, content.row_axis)
        if offsets.shape != content.units.shape:
            raise Unsupported(MIXES_ROWS)
        units = np.full(offsets.max() + 1, -1)
        units[offsets] = content.units
        stride = None if content.row_axis is None else tensor.strides[content.row_axis]
        self.places[tensor.place] = _Place(content.value, units, stride, **flags)

    def read(self, tensor: Own, with_history: bool = True) -> Cells:
        if tensor.place not in self.places:
            raise Unsupported("{} on the second result of an operator")
        value, units, stride, *_ = self.places[tensor.place]
        row_axis = None
        if stride is not None:
            axes = list(zip(tensor.shape, tensor.strides, strict=True))
            if (self.tape.rows, stride) not in axes:
                raise Unsupported(MIXES_ROWS)
            row_axis = axes.index((self.tape.rows, stride))
        offsets = _offsets(tensor, row_axis)
        if not offsets.size:
            raise Unsupported("{} on an empty tensor")
        if offsets.max() >= len(units) or (units[offsets] < 0).any():
            raise Unsupported(MIXES_ROWS)
        cut = self.tape.differentiable and not (with_history and tensor.has_history)
        found = Cells(value, np.asarray(units[offsets]), row_axis)
        return broadcast(lambda v: v.apply("detach"), [found]) if cut else found

    def write(self, tensor: Own, content: Cells, entry: Entry, has_history: bool) -> None:
        place, old = self.places[tensor.place], self.read(tensor)
        if not place.writable:
            raise Unsupported("{} on a tensor that is not the step's own to change")
        if place.has_history and not (entry.with_history and tensor.has_history):
            raise Unsupported("{} behind autograd's back")
        content = broadcast(lambda _, new: new, [old, content])
        if content.row_axis != old.row_axis:
            raise Unsupported(MIXES_ROWS)
        value, (_, written) = cells.end_to_end([old._replace(value=place.value), content])
        units = place.units.copy()
        units[_offsets(tensor, old.row_axis)] = written
        self.places[tensor.place] = _Place(
            value, units, place.row_stride, place.has_history or has_history
        )

    # Reading what is fixed

    def constant(self, tensor: Fixed, row_axis: int | None, with_history: bool = True) -> Cells:
        """`row_axis` is where the rows would be, which is negative if it has too few axes."""
        shape, rows = list(tensor.shape), 1
        if row_axis is not None and row_axis >= 0 and shape[row_axis] == self.tape.rows:
            rows, shape[row_axis] = shape[row_axis], 1
        else:
            row_axis = None
        order = sorted(cells.axis_order(shape), key=lambda axis: axis != row_axis)
        layout = rows, math.prod(shape)
        as_it_is = (1, 1, *tensor.shape)[-2:] == layout and len(shape) <= 2 and not row_axis
        name = Constant(tensor.number, None if as_it_is else tuple(order), layout)
        value = self.builder.input("constant", name, layout[1])
        return laid_out(value if with_history else value.apply("detach"), shape, row_axis, False)

    def operands(self, arguments: Any, dimensions: int, with_history: bool) -> Any:
        """The arguments of an operator whose result has this many dimensions, with their cells."""
        own = [self.read(a) for a in _flat(arguments) if isinstance(a, Own) and 0 not in a.shape]
        row_axis = cells.shared_row_axis(own, dimensions)

        def convert(argument: Any) -> Any:
            if isinstance(argument, Own):
                return self.read(argument, with_history)
            if isinstance(argument, Fixed):
                axis = None if row_axis is None else row_axis + len(argument.shape) - dimensions
                return self.constant(argument, axis, with_history)
            if isinstance(argument, Number):
                numbers = self.builder.input("constant", NUMBERS, self.tape.numbers)
                return laid_out(numbers.slice(argument.number, 1), (), None, True)
            if isinstance(argument, tuple):
                return [convert(a) for a in argument if 0 not in getattr(a, "shape", ())]
            return argument

        return [convert(argument) for argument in arguments]

    # Operators

    def run(self, entry: Entry) -> None:
        self.entry = entry
        name, _, overload = entry.name.partition(".")
        name = name.rstrip("_")
        if name == "refused":
            raise Unsupported(entry.arguments[0].replace("{", "{{").replace("}", "}}"))
        if self.tape.forward_mode and not entry.with_history:
            raise Unsupported("{} in a Function or under no_grad, in forward mode,")
        result = entry.arguments[0] if entry.writes else entry.result
        if not isinstance(result, Own):
            raise Unsupported("{}")
        if name == "function":
            self.function(entry, result)
        elif name == "adopt":
            self.store(result, self.constant(entry.arguments[0], self.first_axis(result.shape)))
        else:
            content = self.compute(name, overload, entry, result)
            inputs = (
                a for a in _flat((entry.arguments, entry.options)) if isinstance(a, Own | Fixed)
            )
            has_history = entry.with_history and result.dtype.is_floating_point
            has_history = has_history and any(a.has_history for a in inputs)
            if entry.writes:
                self.write(result, content, entry, has_history)
            else:
                self.store(result, content, has_history=has_history)

    def compute(self, name: str, overload: str, entry: Entry, result: Own) -> Cells:
        arguments, options = entry.arguments, dict(entry.options)
        if name in DRAWS:
            return self.draw(name, entry, result)
        if not result.dtype.is_floating_point and result.dtype != torch.bool:
            self.check_integers(name, entry, result)
        if name in _PRODUCTS:
            return self.product(entry, result)
        if name in _LOGIC and result.dtype == torch.bool:
            name = _LOGIC[name]
        if name == "index_put":  # x[mask] = number
            x, (mask, *others), value, *accumulates = arguments
            is_mask = mask and mask.dtype == torch.bool and mask.shape == x.shape
            if others or any(accumulates) or not is_mask or value.shape:
                raise Unsupported("{}")
            name, arguments = "masked_fill", (x, mask, value)
        dimensions = len(result.shape) - (name == "stack")
        if name in ACROSS_UNITS and name not in ("cat", "stack"):
            dimensions = len(arguments[0].shape)
        given = self.operands((*arguments, *options.values()), dimensions, entry.with_history)

        def call(function: Callable[..., Any], values: Sequence[Any]) -> Any:
            keywords = dict(zip(options, values[len(arguments) :], strict=True))
            return function(*values[: len(arguments)], **keywords)

        if name in ACROSS_UNITS:
            return call(ACROSS_UNITS[name], given)
        function = ELEMENTWISE.get(f"{name}.{overload}", ELEMENTWISE.get(name))
        if function is None:
            raise Unsupported("{}")

        def on_values(*values: Value) -> Value:
            rest = iter(values)
            value = call(function, [next(rest) if isinstance(g, Cells) else g for g in given])
            return value.apply("ne", 0) if result.dtype == torch.bool else value

        return broadcast(on_values, [each for each in given if isinstance(each, Cells)])

    def check_integers(self, name: str, entry: Entry, result: Own) -> None:
        self.integer_sums += name in ("add", "sub", "rsub")
        tensors = [a for a in _flat(entry.arguments) if isinstance(a, Own | Fixed)]
        exact = name in (*_KEEP_INTEGERS.split(), "_to_copy", "add", "sub", "rsub")
        if (
            not exact
            or result.dtype.itemsize < 4
            or self.integer_sums > _EXACT_SUMS
            or "alpha" in dict(entry.options)
            or any(tensor.dtype.is_floating_point for tensor in tensors)
        ):
            raise Unsupported(f"{{}} in {result.dtype}")

    def product(self, entry: Entry, result: Own) -> Cells:
        *addend, left, right = entry.arguments[:3] if "add" in entry.name else entry.arguments
        if isinstance(left, Own) == isinstance(right, Own):
            product = self.product_by_sums(left, right, entry)
        else:
            product = self.product_with_matrix(left, right, entry, result)
        if not addend:
            return product
        axis = product.row_axis
        if isinstance(addend[0], Fixed):
            axis = None if axis is None else axis + len(addend[0].shape) - len(result.shape)
            first = self.constant(addend[0], axis, entry.with_history)
        else:
            first = self.read(addend[0], entry.with_history)
        terms = {"beta": first, "alpha": product}
        for key, factor in entry.options:
            scaled = [terms[key], *self.operands([factor], 0, True)]
            # Torch does not read an addend whose factor is zero.
            terms[key] = broadcast(lambda x, f: f.apply("eq", 0).select(0, x * f), scaled)
        return broadcast(Value.__add__, list(terms.values()))

    def product_with_matrix(self, left: Any, right: Any, entry: Entry, result: Own) -> Cells:
        own, fixed = (left, right) if isinstance(left, Own) else (right, left)
        x = self.read(own, entry.with_history)
        summed = x.axes(-1 if own is left or len(own.shape) == 1 else -2)[0]
        if x.units.size > x.units.shape[summed] or math.prod(fixed.shape[:-2]) > 1:
            raise Unsupported("{} of several vectors in a row, or with several matrices,")
        vector = (fixed.shape[0], 1) if own is left else (1, fixed.shape[0])
        shape = vector if len(fixed.shape) == 1 else tuple(fixed.shape[-2:])
        matrix = Matrix(Weight(fixed.number, None if len(fixed.shape) == 2 else shape), shape)
        value = x.flat() @ (matrix if own is left else matrix.T)
        value = value if entry.with_history else value.apply("detach")
        row_axis = None if x.row_axis is None else min(x.row_axis, len(result.shape) - 1)
        return self.fill(result, lambda _: value, row_axis)

    def product_by_sums(self, left: Any, right: Any, entry: Entry) -> Cells:
        """A product of two of the step's own values, such as a dot product in each row."""
        if not isinstance(left, Own) or len(left.shape) != len(right.shape):
            raise Unsupported("{}")
        a, b = (self.read(side, entry.with_history) for side in (left, right))
        if len(left.shape) > 1:  # (..., m, k, 1) times (..., 1, k, n)
            lifted = b.row_axis is not None and b.row_axis >= b.units.ndim - 2
            row_axis = b.row_axis + 1 if lifted and b.row_axis is not None else b.row_axis
            a, b = (
                a.moved(lambda u: u[..., None]),
                Cells(b.value, b.units[..., None, :, :], row_axis),
            )
        terms = broadcast(Value.__mul__, [a, b])
        axes = terms.axes(-min(2, terms.units.ndim))
        return cells.squeezed(cells.summed(terms, axes), axes)

    def draw(self, name: str, entry: Entry, result: Own) -> Cells:
        own = [self.read(a) for a in entry.arguments if isinstance(a, Own)]
        row_axis = cells.shared_row_axis(own, len(result.shape))
        row_axis = self.first_axis(result.shape) if row_axis is None else row_axis
        if row_axis is None and self.tape.rows > 1:
            raise Unsupported("{} without a row for each sequence")
        # The tensor that is overwritten, or that only lends its shape, is no parameter.
        is_blank = entry.writes or name.endswith("_like") or entry.name == "bernoulli.p"
        parameters = [
            a
            for a in entry.arguments[is_blank:]
            if isinstance(a, Own | Fixed | Number) and not name.startswith("rand")
        ]
        drawn = result._replace(place=-1, has_history=False)
        self.store(drawn, self.fill(result, self.builder.uniform, row_axis))

        def shaped(u: Value, first: Any = None, second: Any = None) -> Value:
            if name == "bernoulli":
                return u < (0.5 if first is None else first)
            if name == "exponential":
                return -u.apply("log") / (1 if first is None else first)
            if name in ("rand", "rand_like", "uniform"):
                return (
                    u if first is None else first + u * ((1 if second is None else second) - first)
                )
            z = noise.normal(u) if second is None else noise.normal(u) * second
            return z if first is None else z + first

        return broadcast(shaped, self.operands([drawn, *parameters], len(result.shape), False))

    def function(self, entry: Entry, result: Own) -> None:
        tensor, number = entry.arguments
        backward, value = self.tape.backwards[number], self.read(tensor, False)
        inputs = [self.read(each) for each in backward.inputs if each]
        before = self.places | {tensor.place: self.places[tensor.place]._replace(writable=False)}
        holes = [
            self.fill(own, self.builder.hole, value.row_axis) for own in (result, backward.grad)
        ]
        self.store(result, holes[0])
        self.store(backward.grad, holes[1])
        for each in backward.entries:
            self.run(each)
        pairs = []
        for source, own, grad in zip(inputs, backward.inputs, backward.grads, strict=True):
            if grad is not None and own is not None:
                pair = self.operands([own, grad], len(grad.shape), True)
                term = broadcast(lambda _, g: g.apply("once") if backward.only_once else g, pair)
                if term.units.size != source.units.size > 1:
                    raise Unsupported("a Function whose gradient is broadcast")
                pairs.append((source.flat(), term.flat()))
        self.entry, self.places = entry, before
        whole = self.builder.function(value.flat(), holes[0].value, holes[1].value, pairs)
        self.store(result, holes[0]._replace(value=whole), has_history=True, writable=False)

    # The whole step

    def result(self, tensor: Any) -> Value:
        row_axis = self.first_axis(tensor.shape)
        content = self.read(tensor) if isinstance(tensor, Own) else self.constant(tensor, row_axis)
        if content.row_axis != row_axis or tensor.shape[:1] != (self.tape.rows,):
            raise Unsupported("a result whose first axis is not the rows")
        return content.flat()

    def translate(self) -> Named:
        for kind, inputs in ("carry", self.tape.carries), ("sequence", self.tape.sequences):
            for k, tensor in enumerate(inputs):
                make = functools.partial(self.builder.input, kind, k)
                content = self.fill(tensor, make, self.first_axis(tensor.shape))
                self.store(tensor, content, has_history=tensor.has_history, writable=False)
        for entry in self.tape.entries:
            self.run(entry)
        self.entry = None
        for old, new in zip(self.tape.carries, self.tape.following, strict=True):
            if old.shape != new.shape:
                raise Unsupported("a carry that changes its shape")
            if not new.dtype.is_floating_point and new.dtype != torch.bool:
                raise Unsupported("a carry that holds integers")
        carries = [self.result(tensor) for tensor in self.tape.following]
        outputs = {k: self.result(tensor) for k, tensor in enumerate(self.tape.outputs)}
        return self.builder.finish(carries, outputs, merges=False)


def _flat(arguments: Any) -> list[Any]:
    is_group = type(arguments) is tuple or type(arguments) is list
    return [leaf for each in arguments for leaf in _flat(each)] if is_group else [arguments]


def translate(tape: Tape) -> Translation | Refusal:
    translator = _Translator(tape)
    try:
        return Translation(translator.translate(), translator.dtype)
    except (Unsupported, TypeError) as error:  # a TypeError is an argument that we do not take
        entry = translator.entry
        name = "the step" if entry is None else entry.name.partition(".")[0]
        reason = str(error) if isinstance(error, Unsupported) else "{} with these arguments"
        return Refusal(reason.format(name), entry)
