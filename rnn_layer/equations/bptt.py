"""Backpropagation through time: `elman`'s steps in a time loop, and the sums (9) to (12).

T steps, B rows, I inputs, H units. Numbers refer to docs/derivation.md.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Protocol

from torch import Tensor

from rnn_layer import records
from rnn_layer.equations import recorded
from rnn_layer.kernels.interface import Kernels, Loop, Results
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.programs.builder import Named
from rnn_layer.programs.derivatives import gradient_of_constant
from rnn_layer.programs.primitives import sum_dtype
from rnn_layer.records import Axes


class Layer(NamedTuple):
    """One layer in one direction."""

    x: Annotated[Tensor, Axes("TB")]  # (T, B, I); ids (T, B); with no weight_ih, the drive
    weight_ih: Annotated[Tensor | None, Axes("")]
    biases: Annotated[tuple[Tensor, ...], Axes("")]  # b is their sum
    weight_hh: Annotated[Tensor, Axes("")]
    initial: Annotated[Tensor | None, Axes("B")]
    leak: Annotated[Tensor | None, Axes("")]
    nonlinearity: str  # a name, or a program's text
    g_constants: Annotated[tuple[Tensor, ...], Axes("b")]  # what that program reads
    keys: Annotated[Tensor | None, Axes("TB")]  # for noise
    noise_std: float
    timeline: Timeline
    backend: str
    # What forward keeps, besides the states. Backward computes again whatever it misses.
    keeps_slope: bool = False  # the value from which g' follows, where that is not the state
    keeps_change: bool = False  # a_t - p_t, for the leak's gradient

    def keeping(self, slope: bool, change: bool) -> "Layer":
        is_state = self.leak is None and recorded.has_slope_by_hand(self.nonlinearity)
        flags = (slope or change) and not is_state, change
        return self if flags == self[-2:] else Layer(*self[:-2], *flags)

    def window(self, start: int, stop: int, initial: Tensor | None) -> "Layer":
        part = records.sliced(self, "T", slice(start, stop))
        return part._replace(initial=initial, timeline=self.timeline.window(start, stop))


class Observer(Protocol):
    """Is shown one call's states and later their total gradients, a span of time at a time."""

    def saw_call(self, layer: Layer, segment: int | None) -> None: ...

    def saw_forward(self, start: int, outputs: Sequence[Tensor]) -> None: ...

    def saw_backward(self, start: int, totals: Tensor) -> None: ...


def run(
    kernels: Kernels,
    program: Named,
    layer: Layer,
    given: dict[Any, Any],
    initial: Tensor | None,
    reverse: bool,
    *options: Any,
) -> Results:
    """Run a record on the layer's own tensors and those given. `options` are `Loop`'s last."""
    weight_hh, timeline = layer.weight_hh, layer.timeline
    frame = weight_hh.new_empty((layer.x.shape[0], layer.x.shape[1], 0))
    given["weight_hh"], given["leak"] = weight_hh, layer.leak
    if (cuts := timeline.cuts()) is not None:
        given["reset"] = cuts.unsqueeze(2).to(frame.dtype)
    for k, constant in enumerate(layer.g_constants):
        given["g", k] = constant
    carries = () if initial is None else (initial,)
    rest = layer.keys, timeline.lengths, reverse, *options
    return kernels.time_loop(Loop.of(program, given, layer.backend, frame, carries, *rest))


def forward(kernels: Kernels, layer: Layer) -> list[Tensor]:
    """Every state (T, B, H), each row's final state (B, H), and what the layer says to keep."""
    x, weight_ih, biases, weight_hh = layer[:4]
    spare = None
    if weight_ih is not None and x.dim() == 2:  # a one-hot row picks a column
        x = spare = kernels.look_up(x, weight_ih, *biases)
        weight_ih, biases = None, ()
    program = recorded.forward(
        layer.nonlinearity,
        weight_hh.shape[0],
        None if weight_ih is None else weight_ih.shape[1],
        len(biases),
        layer.leak is not None,
        layer.timeline.resets is not None,
        layer.noise_std != 0,
        layer.keeps_slope,
        layer.keeps_change,
    )
    given: dict[Any, Any] = {"x": x, "weight_ih": weight_ih, **dict(enumerate(biases))}
    if layer.noise_std:
        given["noise_std"] = weight_hh.new_full(
            (1,), layer.noise_std, dtype=sum_dtype(weight_hh.dtype)
        )
    (final,), (states, *kept), _ = run(
        kernels, program, layer, given, layer.initial, layer.timeline.reverse, False, True, spare
    )
    return [states, final, *kept]


def backward(
    kernels: Kernels,
    layer: Layer,
    outputs: Sequence[Tensor],
    grad_states: Tensor | None,
    grad_final: Tensor | None,
    needs: Any,
    keeps_totals: bool = False,
) -> tuple[Layer, Tensor | None]:
    """The gradients of the fields that are true in `needs`, and if asked each total dL/dh_t."""
    x, weight_ih, initial = layer.x, layer.weight_ih, layer.initial
    timeline, steps, states = layer.timeline, x.shape[0], outputs[0]
    full = layer.keeping(True, needs.leak)
    if len(outputs) < 2 + full.keeps_slope + full.keeps_change:
        outputs = forward(kernels, full)
    if grad_states is None:
        grad_states = states.new_zeros(states.shape[2]).expand_as(states)

    # (7) and (8), the only sequential part
    learned = tuple(k for k, needed in enumerate(needs.g_constants) if needed)
    program = recorded.backward(
        layer.nonlinearity,
        states.shape[2],
        layer.leak is not None,
        timeline.resets is not None,
        any(needs.biases),
        needs.leak,
        learned,
        keeps_totals,
    )
    given = {"own": grad_states, "kept": outputs[2 * full.keeps_slope], "change": outputs[-1]}
    pools_rows = not any(layer.g_constants[k].dim() == 2 for k in learned)
    finals, (deltas, *totals), sums = run(
        kernels, program, layer, given, grad_final, not timeline.reverse, pools_rows, needs.initial
    )
    grads: dict[str, Any] = {}

    # (9) and (11)  dL/d[W_hh | W_ih] = Σ_t delta_t [p_t, x_t]ᵀ
    if needs.weight_hh:  # p_t is the state of the step before, or the initial one
        later, earlier = timeline.receivers(deltas), timeline.senders(states)
        total = None
        if initial is None or steps > 1:
            total = kernels.outer(later, earlier, timeline.linked(steps))
        if initial is not None:
            first = timeline.first(deltas), initial.to(states.dtype), timeline.reads_initial()
            total = kernels.outer(*first, total)
        grads["weight_hh"] = total
    real = timeline.real(steps)
    if needs.weight_ih and weight_ih is not None:
        if x.dim() == 3:
            grads["weight_ih"] = kernels.outer(deltas, x, real)
        else:
            grads["weight_ih"] = kernels.sum_by_id(deltas, x, weight_ih.shape[1])

    # (10) and (12), and the gradients of the leak and of g's parameters, were summed in the loop.
    def summed(name: str) -> Tensor:
        return sums[program.totals[name]] if pools_rows else sums[program.totals[name]].sum(0)

    if any(needs.biases):
        grads["biases"] = (summed("bias"),) * len(layer.biases)
    if needs.leak:
        grads["leak"] = summed("leak")
    if learned:
        each = enumerate(layer.g_constants)
        grads["g_constants"] = tuple(gradient_of_constant(program, sums, *pair) for pair in each)

    if needs.x:  # dL/dx_t = W_ihᵀ delta_t
        grads["x"] = (
            deltas if weight_ih is None else kernels.linear(deltas, weight_ih.T, None, real)
        )
    if needs.initial:  # dL/dh_0 is what the first step sends back
        grads["initial"] = finals[0]
    return needs._replace(**grads), totals[0] if keeps_totals else None
