"""A user's own time loop, in the kernels. T steps, B rows."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnn_layer import checks, kernels, tracing
from rnn_layer.autograd import loop, replay, routing
from rnn_layer.autograd.routing import Route
from rnn_layer.checks import Lengths
from rnn_layer.kernels.interface import Loop
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.nonlinearity import name_of, report_plain_loop
from rnn_layer.plain_loops import Tensors, in_segments, is_brief, plain_loop
from rnn_layer.programs import noise
from rnn_layer.trees import FlatStep, leaves, rebuilt


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    steps: int | None = None,
    lengths: Lengths = None,
    reverse: bool = False,
    segment: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y_t = step(carry, x_t)` through time. Return the last carry and every y_t.

    >>> recurrent = nn.Linear(8, 8)
    >>> def step(v, u):
    ...     v = v + 0.1 * (-v + recurrent(torch.tanh(v)) + u)
    ...     return v, v
    >>> v_n, vs = scan(step, torch.zeros(4, 8), torch.randn(50, 4, 8))
    >>> vs.shape
    torch.Size([50, 4, 8])

    `init`, `xs` and y_t are each a tensor, or a tuple, list or dict of them; `xs` and y_t may be
    None, and without `xs` give `steps`. Carries are (B, ...), and `xs` and the result (T, B, ...).
    Past its entry in `lengths` (B,), a row keeps its carry and outputs zeros. `segment=k` keeps one
    carry every k steps, and computes the rest again in backward.

    The step must be pure. What the kernels cannot run goes to a plain loop, with a warning.
    """
    run = _checked if routing.is_exporting() else _unseen_by_compilers
    return run(step, init, xs, steps, lengths, reverse, segment)


def _checked(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    steps: int | None,
    lengths: Lengths,
    reverse: bool,
    segment: int | None,
) -> tuple[Any, Any]:
    if not callable(step):
        raise TypeError(f"step must be callable, but got {type(step).__name__}")
    if segment is not None:
        checks.require_positive_int("segment", segment)
    carries, inputs = leaves("init", init), leaves("xs", xs)
    steps = _count_steps(inputs, steps)
    if not carries and not inputs:
        raise ValueError("scan needs a tensor in init or in xs")
    rows = _count_rows(carries, inputs)
    if lengths is not None and rows is None:
        raise ValueError("lengths needs carries that all have shape (B, ...)")
    device = (*carries, *inputs)[0].device
    timeline = checks.timeline(lengths, None, steps, rows or 0, device)._replace(
        reverse=bool(reverse)
    )
    flat = FlatStep(step, init, xs, None if lengths is None else rows)
    if routing.is_exporting():
        flat(carries, [x[0] for x in inputs])  # to learn y's build, since the node forbids that
        flat.rows = None
        finals, ys = plain_loop(flat, carries, inputs, steps, timeline)
    else:
        finals, ys = _scan(flat, carries, inputs, steps, rows, timeline, segment)
    return rebuilt(init, iter(finals)), rebuilt(flat.y, iter(ys))


_unseen_by_compilers = routing.hidden_from_dynamo(_checked)


def _count_steps(inputs: Tensors, steps: int | None) -> int:
    if steps is not None:
        checks.require_positive_int("steps", steps)
    elif not inputs:
        raise ValueError("without xs, scan needs steps")
    counts = [x.shape[0] if x.dim() else None for x in inputs] + [steps] * (steps is not None)
    if counts[0] is None or any(count != counts[0] for count in counts[1:]):
        shapes = [tuple(x.shape) for x in inputs]
        given = "" if steps is None else f", and steps={steps}"
        raise ValueError(f"xs must all have shape (T, ...) with one T, but got {shapes}{given}")
    return counts[0]


def _count_rows(carries: Tensors, inputs: Tensors) -> int | None:
    counts = [carry.shape[:1] for carry in carries] or [inputs[0].shape[1:2]]
    return counts[0][0] if counts[0] and all(count == counts[0] for count in counts[1:]) else None


def _scan(
    step: FlatStep,
    carries: Tensors,
    inputs: Tensors,
    steps: int,
    rows: int | None,
    timeline: Timeline,
    segment: int | None,
) -> tuple[Any, Any]:
    given = *carries, *inputs
    route, record = routing.route(given), tracing.new_scan_record(step, timeline)
    if record is not None:
        if route is not Route.DIRECT:
            raise RuntimeError(routing.TRACE_NEEDS_EAGER)
        carries = record.anchored(carries)
    if route is not Route.DIRECT or record is not None or (segment or steps) >= steps:
        segment = None
    kind = given[0].device.type
    is_mixed = kind != "meta" and torch.is_autocast_enabled(kind)
    half = torch.get_autocast_dtype(kind) if is_mixed else given[0].dtype
    backend, _ = kernels.plan(given[0].device, half)

    reason = None
    if (
        route in (Route.DIRECT, Route.TRANSFORMED)
        and not kernels.is_reference(backend, given[0].device)
        and not torch._C._len_torch_dispatch_stack()  # as inside the step of another scan
        and all(tensor.numel() for tensor in given)
        and not (kernels.is_automatic(backend) and is_brief(steps, _products(carries)))
    ):
        widens_half = is_mixed or any(
            t.is_floating_point() and t.element_size() == 2 for t in given
        )
        found = _recorded(step, carries, inputs, rows, widens_half)
        if not isinstance(found, str):
            assert rows is not None
            return _in_kernels(
                *found, carries, inputs, steps, rows, timeline, segment, backend, record
            )
        reason = found
        if not kernels.is_automatic(backend):
            report_plain_loop(reason, f"the step {name_of(step.step)}", backend)

    run = functools.partial(plain_loop, step if record is None else record.watching(step))
    if segment:
        results = in_segments(run, carries, inputs, steps, timeline, segment)
    else:
        results = run(carries, inputs, steps, timeline)
    if record is not None:
        record.finish(carries, results[0])
    if reason is not None:  # only now, when the step has shown that it is not simply wrong
        report_plain_loop(reason, f"the step {name_of(step.step)}", backend)
    return results


def _products(carries: Tensors) -> int:
    """A step's multiply-adds, if each carry meets one square matrix."""
    return sum(carry.numel() * carry.shape[1:].numel() for carry in carries)


def _recorded(
    step: FlatStep, carries: Tensors, inputs: Tensors, rows: int | None, widens_half: bool
) -> tuple[Any, list[torch.dtype]] | str:
    """The record and the dtype of each stacked output, or why there is none."""
    from rnn_layer.programs.record import LARGEST_INTEGER, is_exact, record

    firsts = [x[0] for x in inputs]
    found = record(step, step.step, carries, firsts, rows or 1, widens_half)
    if isinstance(found, str):
        return found
    if rows is None or any(tensor.device != (*carries, *inputs)[0].device for tensor in inputs):
        return "carries and xs that do not share their rows and device"
    if not all(map(is_exact, (*carries, *inputs))):
        return f"integers past {LARGEST_INTEGER}"
    dtypes = [y.dtype for y in found.outputs]
    if all(old.dtype == new.dtype for old, new in zip(carries, found.following, strict=True)):
        return found, dtypes
    # As under autocast. The steps after the first see carries of the new dtypes.
    carries = [old.to(new.dtype) for old, new in zip(carries, found.following, strict=True)]
    later = record(step, step.step, carries, firsts, rows, widens_half)
    if isinstance(later, str):
        return later
    pairs = zip(carries, later.following, strict=True)
    if any(old.dtype != new.dtype for old, new in pairs) or not all(
        c.is_floating_point() for c in carries
    ):
        return "a carry whose dtype keeps changing"
    return later, list(map(torch.promote_types, dtypes, (y.dtype for y in later.outputs)))


def _in_kernels(
    found: Any,
    dtypes: list[torch.dtype],
    carries: Tensors,
    inputs: Tensors,
    steps: int,
    rows: int,
    timeline: Timeline,
    segment: int | None,
    backend: str,
    record: "tracing.ScanRecord | None",
) -> tuple[Tensors, Tensors]:
    named, dtype, count = found.named, found.dtype, len(found.outputs)
    if record is not None:  # the carries become outputs too
        named = named._replace(
            program=named.program.with_outputs(named.program.outputs + named.program.carries)
        )
    initial = [
        checks.cast(_shaped(carry, (rows, carry.numel() // rows)), dtype) for carry in carries
    ]
    sequences = [checks.cast(_by_rows(inputs[k], steps, rows), dtype) for k in named.sequences]
    device = (*carries, *inputs)[0].device
    if named.program.draws:
        sequences.append(noise.new_keys(steps, rows, device))

    fixed = [found.given[name] for name in (*named.constants, *named.matrices)]
    counts = len(carries), len(named.sequences), len(named.constants)

    def run(now: Tensors, xs: Tensors, steps: int, timeline: Timeline) -> Any:
        options = _Options(
            named.program.text, backend, (steps, rows, 0), dtype, device, counts, timeline.reverse
        )
        tensors = (
            *now,
            *xs[: counts[1]],
            *fixed,
            xs[-1] if named.program.draws else None,
            timeline.lengths,
        )
        if record is None and tensors[0] is not None:
            results = replay.call(_run_program, options, tensors)
        else:
            results = _run_program(options, *tensors, observer=record and record.saw_totals)
        return results[: len(now)], results[len(now) :]

    if segment:
        finals, ys = in_segments(run, initial, sequences, steps, timeline, segment, fixed)
    else:
        finals, ys = run(initial, sequences, steps, timeline)
    finals = list(_restored(finals, found.following, (c.dtype for c in found.following)))
    if record is not None:
        record.saw_states(
            _restored(ys[count:], found.following, (c.dtype for c in found.following), steps)
        )
        record.finish(carries, finals)
    return finals, list(_restored(ys, found.outputs, iter(dtypes), steps))


class _Options(NamedTuple):
    program: str
    backend: str
    shape: tuple[int, int, int]  # of the loop's frame
    dtype: torch.dtype
    device: torch.device
    counts: tuple[int, int, int]  # of carries, sequences and constants
    reverse: bool


def _run_program(options: _Options, *tensors: Any, observer: Any = None) -> tuple[Tensor, ...]:
    *inputs, keys, lengths = tensors
    edges = 0, *itertools.accumulate(options.counts), len(inputs)
    initial, sequences, constants, matrices = (
        tuple(inputs[a:b]) for a, b in itertools.pairwise(edges)
    )
    frame = torch.empty(options.shape, dtype=options.dtype, device=options.device)
    call = Loop(
        options.program,
        options.backend,
        frame,
        initial,
        sequences,
        constants,
        matrices,
        keys,
        lengths,
        options.reverse,
    )
    finals, outputs, _ = loop.run(call, observer)
    return *finals, *outputs


def _shaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def _by_rows(x: Tensor, steps: int, rows: int) -> Tensor:
    """(T, B, units). All rows share an x that has no axis for them."""
    if x.shape[1:2] == (rows,):
        return _shaped(x, (steps, rows, x.numel() // (steps * rows)))
    return x.reshape(steps, 1, -1).expand(-1, rows, -1)


def _restored(
    results: Sequence[Tensor], likes: Sequence[Any], dtypes: Iterator[torch.dtype], *leading: int
) -> Iterator[Tensor]:
    for result, like, dtype in zip(results, likes, dtypes, strict=False):
        yield checks.cast(_shaped(result, (*leading, *like.shape)), dtype)
