"""A view of the states and of the total dL/dh_t, which autograd alone never shows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer import kernels
from rnn_layer.autograd import routing
from rnn_layer.autograd.bptt import Layer
from rnn_layer.kernels.interface import sum_dtype
from rnn_layer.nn.recurrent import Recurrent


class Record:
    """What one layer did in one direction, for one group of rows."""

    def __init__(self) -> None:
        self.totals: Tensor | None = None

    def saw_forward(self, layer: Layer, states: Tensor, activations: Tensor | None) -> None:
        self.states = states.detach()
        self.activations = self.states if activations is None else activations.detach()
        self.weight_hh = layer.weight_hh.detach().clone()  # an optimiser will change the original
        assert layer.weight_ih is not None
        self.weight_ih = layer.weight_ih.detach()
        self.leak = None if layer.leak is None else layer.leak.detach().clone()
        self.timeline, self.nonlinearity, self.backend = (
            layer.timeline,
            layer.nonlinearity,
            layer.backend,
        )

    def saw_backward(self, totals: Tensor) -> None:
        self.totals = totals.detach()

    def real(self) -> Tensor:
        """(T, B): the step is not padding."""
        steps, rows, _ = self.states.shape
        real = self.timeline.real(steps)
        return self.states.new_ones((steps, rows), dtype=torch.bool) if real is None else real

    def real_rows(self, sequence: Tensor) -> Tensor:
        """(N, H): the steps of a sequence that are not padding."""
        return sequence.flatten(0, 1) if self.timeline.lengths is None else sequence[self.real()]

    def carried_back(self, grad_final: Tensor) -> Tensor:
        """(T, B, H): what is left at each step of a gradient (B, H) put on the final state."""
        states = self.states
        with routing.without_autocast():
            _, totals, _ = kernels.load(self.backend, states.device).bptt(
                states.new_zeros(states.shape[2]).expand_as(states),
                self.weight_hh,
                grad_final.to(sum_dtype(states.dtype)),
                self.leak,
                self.activations,
                self.nonlinearity,
                self.timeline,
                True,
            )
        assert totals is not None
        return totals


class Call:
    """The records of one call: for each layer and direction, one for each group of rows."""

    def __init__(self) -> None:
        self.records: dict[int, list[Record]] = {}
        self.row_order: Tensor | None = None
        self.has_graph = torch.is_grad_enabled()

    def observer(self, index: int) -> Record:
        self.records.setdefault(index, []).append(Record())
        return self.records[index][-1]

    def stacked(self, read: Callable[[Record], Tensor]) -> Tensor:
        groups = [
            torch.stack([read(record) for record in group])
            for group in zip(*self.records.values(), strict=True)
        ]
        steps = groups[0].shape[1]
        stack = torch.cat(
            [F.pad(group, (0, 0, 0, 0, 0, steps - group.shape[1])) for group in groups], 2
        )
        return stack if self.row_order is None else stack[:, :, self.row_order]


class Trace:
    """The latest traced call. Tensors are (layers * directions, T, B, H), zero in padding."""

    def __init__(self) -> None:
        self.call: Call | None = None

    @property
    def states(self) -> Tensor | None:
        """Every h_t, or None before a call."""
        return None if self.call is None else self.call.stacked(lambda record: record.states)

    @property
    def state_grads(self) -> Tensor | None:
        """Every total dL/dh_t, or None before that call's backward pass."""
        if self.call is None or all(
            group[0].totals is None for group in self.call.records.values()
        ):
            return None
        return self.call.stacked(
            lambda r: torch.zeros_like(r.states) if r.totals is None else r.totals
        )

    def record(self, run: Callable[..., Any], *arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.record)(run, *arguments)
        # Checkpointing repeats the call during backward, but the first one gets the gradients.
        repeated = (
            torch._C._current_graph_task_id() != -1
            and self.call is not None
            and self.call.has_graph
        )
        call = Call()
        result = run(*arguments, call)
        if not repeated:
            self.call = call
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a traced module is not traced


@contextlib.contextmanager
def trace(module: Recurrent) -> Iterator[Trace]:
    """Record the states of an `RNN` or `ElmanNetwork`, and their total gradients.

    >>> rnn = RNN(3, 8)
    >>> with trace(rnn) as t:
    ...     output, _ = rnn(torch.randn(50, 4, 3))
    ...     output[-1].sum().backward()
    >>> t.state_grads.shape
    torch.Size([1, 50, 4, 8])
    """
    if not isinstance(module, Recurrent):
        raise TypeError(
            f"trace needs an RNN or ElmanNetwork of rnn_layer, but got {type(module).__name__}"
        )
    # A trace inside another, such as a user's under BPTTMonitor, must not blind the outer one.
    outer, module._trace = module._trace, Trace()
    inner = module._trace
    try:
        yield inner
    finally:
        module._trace = outer
        if outer is not None and inner.call is not None:
            outer.call = inner.call
