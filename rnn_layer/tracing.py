"""A view of the states and of the total dL/dh_t, which autograd alone never shows."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnn_layer import kernels, records
from rnn_layer.autograd import routing
from rnn_layer.equations import bptt, recorded
from rnn_layer.equations.bptt import Layer
from rnn_layer.kernels import reference
from rnn_layer.kernels.timeline import Timeline, choose
from rnn_layer.programs.primitives import sum_dtype
from rnn_layer.trees import FlatStep, rebuilt


class Record:
    """The states (T, B, H) of one loop, and once backward has run their total gradients."""

    states: Tensor
    totals: Tensor | None
    timeline: Timeline

    def real(self) -> Tensor:
        """(T, B): the step is not padding."""
        steps, rows, _ = self.states.shape
        real = self.timeline.real(steps)
        return self.states.new_ones((steps, rows), dtype=torch.bool) if real is None else real

    def real_rows(self, sequence: Tensor) -> Tensor:
        """(N, H): the steps of a sequence that are not padding."""
        return sequence.flatten(0, 1) if self.timeline.lengths is None else sequence[self.real()]


class LayerRecord(Record):
    """What one layer did in one direction, for one group of rows."""

    def __init__(self, samples_rows: bool) -> None:
        self._samples_rows = samples_rows
        self._rows: Tensor | None = None
        self._kept: Tensor  # what g' follows from
        self.totals = None

    def saw_call(self, layer: Layer, segment: int | None) -> None:
        steps, rows = layer.x.shape[:2]
        if self._samples_rows and segment and segment < steps and rows:
            # The longest rows, as many as take the memory of one segment
            lengths = layer.timeline.lengths
            order = torch.arange(rows) if lengths is None else lengths.argsort(descending=True)
            self._rows = order[: max(1, rows * segment // steps)].to(layer.x.device)
        self.layer = records.mapped(layer, self._snapshot)
        self.timeline = self.layer.timeline

    def _snapshot(self, tensor: Tensor, axes: records.Axes) -> Tensor:
        if "B" in axes.letters or (axes.letters == "b" and tensor.shape[:-1].numel() > 1):
            return self._of_rows(tensor, axes.letters.upper().index("B"))
        return tensor.detach().clone()  # an optimiser will change the original

    def _of_rows(self, tensor: Tensor, axis: int = 1) -> Tensor:
        return (
            tensor.detach()
            if self._rows is None
            else tensor.detach().index_select(axis, self._rows)
        )

    def _with_span(self, whole: Tensor | None, start: int, span: Tensor) -> Tensor:
        span, steps = self._of_rows(span), self.layer.x.shape[0]
        if len(span) == steps:
            return span
        # One tensor, because small survivors between the segments' buffers fragment the heap.
        whole = span.new_zeros((steps, *span.shape[1:])) if whole is None else whole
        whole[start : start + len(span)] = span
        return whole

    def saw_forward(self, start: int, outputs: Sequence[Tensor]) -> None:
        self.states = self._with_span(self.states if start else None, start, outputs[0])
        if self.layer.keeps_slope:
            self._kept = self._with_span(self._kept if start else None, start, outputs[2])
        else:
            self._kept = self.states

    def saw_backward(self, start: int, totals: Tensor) -> None:
        is_first = start + len(totals) == self.layer.x.shape[0]
        self.totals = self._with_span(None if is_first else self.totals, start, totals)

    def carried_back(self, grad_final: Tensor) -> Tensor:
        """(T, B, H): what is left at each step of a gradient (B, H) put on the final state."""
        layer, states = self.layer, self.states
        needs = records.refilled(layer, iter([False] * len(records.leaves(layer))))
        outputs, start = [states, states, self._kept], grad_final.to(sum_dtype(states.dtype))
        with routing.without_autocast():
            chosen = kernels.load(layer.backend, states.device)
            _, totals = bptt.backward(chosen, layer, outputs, None, start, needs, True)
        assert totals is not None
        return totals

    def slopes(self, inputs: Tensor | None = None) -> Tensor:
        """g' at each step (T, B, H); or, for values s (S,), at those (S, B, H)."""
        layer, kept = self.layer._replace(timeline=Timeline()), self._kept
        if inputs is not None:
            kept = inputs.to(kept)[:, None, None].expand(-1, *kept.shape[1:])
            keys = None if layer.keys is None else layer.keys[:1].expand(len(inputs), -1, -1)
            layer = layer._replace(x=kept, keys=keys)
        program = recorded.slope(layer.nonlinearity, kept.shape[2], inputs is not None)
        chosen: Any = reference if inputs is not None else kernels.load(layer.backend, kept.device)
        with routing.without_autocast():
            return bptt.run(chosen, program, layer, {"kept": kept}, None, False).outputs[0]


class Call:
    """The records of a module's call: for each layer and direction, one for each group of rows."""

    def __init__(self, samples_rows: bool) -> None:
        self.records: dict[int, list[LayerRecord]] = {}
        self.row_order: Tensor | None = None
        self.has_graph, self._samples_rows = torch.is_grad_enabled(), samples_rows

    def observer(self, index: int) -> LayerRecord:
        self.records.setdefault(index, []).append(LayerRecord(self._samples_rows))
        return self.records[index][-1]

    def _stacked(self, read: Callable[[Record], Tensor]) -> Tensor:
        groups = [
            torch.stack([read(record) for record in group])
            for group in zip(*self.records.values(), strict=True)
        ]
        steps = groups[0].shape[1]
        stack = torch.cat(
            [F.pad(group, (0, 0, 0, 0, 0, steps - group.shape[1])) for group in groups], 2
        )
        return stack if self.row_order is None else stack[:, :, self.row_order]

    def each_state(self) -> Tensor | None:
        return self._stacked(lambda record: record.states) if self.records else None

    def each_total(self) -> Tensor | None:
        if all(group[0].totals is None for group in self.records.values()):
            return None
        return self._stacked(lambda r: torch.zeros_like(r.states) if r.totals is None else r.totals)


class ScanRecord(Record):
    """What one `scan` did. As a `Record`, it has all the carries side by side."""

    def __init__(self, step: FlatStep, timeline: Timeline, measures_reach: bool) -> None:
        self._like, self.timeline = step.init, timeline
        self.has_graph, self.name = torch.is_grad_enabled(), getattr(step.step, "__name__", "step")
        self._measures_reach = measures_reach and self.has_graph
        self._states: list[Tensor] = []
        self._totals: list[Tensor] | None = None
        self._steps: list[Sequence[Tensor]] = []
        self.reached: Tensor | None = None  # `totals`, for a gradient of norm 1 on the last carry

    def anchored(self, carries: list[Tensor]) -> list[Tensor]:
        """The same values, with a history, so that even a frozen step passes gradients back."""
        return [
            c.detach().requires_grad_().clone()
            if self.has_graph and c.is_floating_point() and not c.requires_grad
            else c.clone()
            for c in carries
        ]

    def saw_states(self, states: Iterable[Tensor]) -> None:
        self._states = [each.detach() for each in states]

    def saw_totals(self, totals: Sequence[Tensor | None]) -> None:
        self._totals = [
            torch.zeros_like(like) if total is None else total.detach().reshape(like.shape)
            for total, like in zip(totals, self._states, strict=True)
        ]

    def watching(self, step: FlatStep) -> Callable[..., Any]:
        """The step, for a plain loop."""

        def note(k: int, turn: int, total: Tensor | None) -> None:
            self._totals = self._totals or [torch.zeros_like(each) for each in self._states]
            self._totals[k][~turn if self.timeline.reverse else turn] = (
                0 if total is None else total.detach()
            )

        def watched(carries: list[Tensor], inputs: list[Tensor]) -> Any:
            following, outputs = step(carries, inputs)
            for k, carry in enumerate(following):
                if carry.requires_grad:
                    carry.register_hook(functools.partial(note, k, len(self._steps)))
            self._steps.append([carry.detach() for carry in following])
            return following, outputs

        return watched

    def finish(self, initial: Sequence[Tensor], finals: Sequence[Tensor]) -> None:
        if self._steps:
            steps, real = (
                self._steps[:: -1 if self.timeline.reverse else 1],
                self.timeline.real(len(self._steps)),
            )
            stacks = [torch.stack(column) for column in zip(*steps, strict=True)]
            self.saw_states(s if real is None else choose(real, s, s.new_zeros(())) for s in stacks)
            self._steps = []
        ends = [final for final in finals if final.requires_grad]
        if self._measures_reach and ends and self.has_rows:
            generator = torch.Generator().manual_seed(0)
            draws = [torch.randn(end.shape, generator=generator, device="cpu") for end in ends]
            norms = _side_by_side([draw[None] for draw in draws])[0].norm(dim=1)
            starts = [
                (d.movedim(0, -1) / norms).movedim(-1, 0).to(e)
                for d, e in zip(draws, ends, strict=True)
            ]
            sources = [carry for carry in initial if carry.requires_grad]
            torch.autograd.grad(ends, sources, starts, retain_graph=True, allow_unused=True)
            self.reached, self._totals = self.totals, None

    @property
    def has_rows(self) -> bool:
        shapes = {each.shape[1:2] for each in self._states}
        return len(shapes) == 1 and shapes != {()} and all(each.numel() for each in self._states)

    @property
    def states(self) -> Tensor:  # type: ignore[override]
        return _side_by_side(self._states)

    @property
    def totals(self) -> Tensor | None:  # type: ignore[override]
        return None if self._totals is None else _side_by_side(self._totals)

    def each_state(self) -> Any:
        return rebuilt(self._like, iter(self._states))

    def each_total(self) -> Any:
        return None if self._totals is None else rebuilt(self._like, iter(self._totals))


def _side_by_side(sequences: Sequence[Tensor]) -> Tensor:
    floats = (s if s.is_floating_point() else s.float() for s in sequences)
    return torch.cat([s.reshape(*s.shape[:2], -1) for s in floats], 2)


class Trace:
    """The latest traced call. Its tensors are zero in padding.

    A module's are (layers * directions, T, B, H). A scan's have its carry's build, and (T, B, ...).
    """

    def __init__(self, is_monitor: bool = False) -> None:
        self.call: Any = None
        self.scans: dict[str, ScanRecord] = {}  # the latest with each step, by the step's name
        self.is_monitor = is_monitor  # it needs no more than statistics
        self.is_monitored = is_monitor  # it is the monitor's, or lies inside that

    @property
    def states(self) -> Any:
        """Every h_t, or None before a call."""
        return None if self.call is None else self.call.each_state()

    @property
    def state_grads(self) -> Any:
        """Every total dL/dh_t, or None before that call's backward pass."""
        return None if self.call is None else self.call.each_total()

    def is_repeat(self) -> bool:
        """Checkpointing repeats a call during backward, but the first one gets the gradients."""
        return (
            torch._C._current_graph_task_id() != -1
            and self.call is not None
            and self.call.has_graph
        )

    @routing.hidden_from_dynamo
    def record(self, run: Callable[..., Any], *arguments: Any) -> Any:
        call, is_repeat = Call(self.is_monitor), self.is_repeat()
        result = run(*arguments, call)
        if not is_repeat:
            self.call = call
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a traced module is not traced


class _Scans(threading.local):
    """Holds this thread's trace of scans, as a module holds its own."""

    _trace: Trace | None = None


_scans = _Scans()


def new_scan_record(step: FlatStep, timeline: Timeline) -> ScanRecord | None:
    seen = _scans._trace
    if seen is None or (seen.is_monitor and routing.route(()) is not routing.Route.DIRECT):
        return None
    record = ScanRecord(step, timeline, seen.is_monitored and not seen.is_repeat())
    if not seen.is_repeat():
        seen.call = seen.scans[record.name] = record
    return record


@contextlib.contextmanager
def watch(module: nn.Module | None, is_monitor: bool) -> Iterator[Trace]:
    holder: Any = _scans if module is None else module
    if not hasattr(type(holder), "_trace"):
        kind = type(module)
        raise TypeError(
            "trace needs an RNN or ElmanNetwork of rnn_layer, or for a scan no module, but got "
            f"{kind.__name__} of {kind.__module__}"
        )
    # A trace inside another, such as a user's under BPTTMonitor, must not blind the outer one.
    outer, holder._trace = holder._trace, Trace(is_monitor)
    inner = holder._trace
    inner.is_monitored |= outer is not None and outer.is_monitored
    try:
        yield inner
    finally:
        holder._trace = outer
        if outer is not None and inner.call is not None:
            outer.call = inner.call
            outer.scans |= inner.scans


def trace(module: nn.Module | None = None) -> contextlib.AbstractContextManager[Trace]:
    """Record the states of an `RNN` or `ElmanNetwork`, and their total gradients.

    >>> rnn = RNN(3, 8)
    >>> with trace(rnn) as t:
    ...     output, _ = rnn(torch.randn(50, 4, 3))
    ...     output[-1].sum().backward()
    >>> t.state_grads.shape
    torch.Size([1, 50, 4, 8])

    With no module, it records the carries of this thread's latest `scan`.
    """
    return watch(module, False)
