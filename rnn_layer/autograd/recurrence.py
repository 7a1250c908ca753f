"""One layer's input projection and time loop, as one autograd node."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rnn_layer.autograd import routing
from rnn_layer.autograd.loop import TimeLoop
from rnn_layer.autograd.routing import Route
from rnn_layer.autograd.rule import Grads, Rule, Setting
from rnn_layer.equations import bptt
from rnn_layer.equations.bptt import Layer
from rnn_layer.programs.primitives import sum_dtype


class Recurrence(Rule, name="recurrence"):
    """Gives every state, and each row's final one."""

    Call = Layer

    @staticmethod
    def forward(on: Setting, layer: Layer) -> list[Tensor]:
        if on.observer is None:
            return bptt.forward(on.kernels, layer)
        on.observer.saw_call(layer, None)
        outputs = bptt.forward(on.kernels, layer)
        on.observer.saw_forward(0, outputs)
        return outputs

    @staticmethod
    def backward(on: Setting, layer: Layer, outputs: Sequence[Tensor], grads: Grads) -> Layer:
        outputs = outputs[:2] if on.is_followed else outputs  # the others have no history
        (grad_states, grad_final), is_observed = grads, on.observer is not None
        found, totals = bptt.backward(
            on.kernels, layer, outputs, grad_states, grad_final, on.needs, is_observed
        )
        if totals is not None:
            on.observer.saw_backward(0, totals)
        return found

    @staticmethod
    def composed(layer: Layer, route: Route, observer: Any) -> list[Tensor] | None:
        """The tangents of a scan are a scan of the step's tangents, which `TimeLoop` derives."""
        if route is Route.COMPOSITE or (route is Route.TRANSFORMED and routing.in_forward_mode()):
            return bptt.forward(TimeLoop.differentiable_kernels(), layer.keeping(False, False))
        return None

    @staticmethod
    def blanks(layer: Layer) -> list[Tensor]:
        weight = layer.weight_hh
        shape = (*layer.x.shape[:2], weight.shape[0])
        kept = [weight.new_empty(shape) for _ in range(layer.keeps_slope + layer.keeps_change)]
        return [
            weight.new_empty(shape),
            weight.new_empty(shape[1:], dtype=sum_dtype(weight.dtype)),
            *kept,
        ]

    @staticmethod
    def count_results(layer: Layer) -> int:
        return 2

    @staticmethod
    def row_axes(layer: Layer) -> list[int]:
        return [1, 0] + [1] * (layer.keeps_slope + layer.keeps_change)

    @staticmethod
    def to_save(
        on: Setting | None, layer: Layer, outputs: list[Tensor]
    ) -> tuple[Layer, list[Tensor]]:
        return layer, [outputs[0], outputs[0], *outputs[2:]]  # the caller may edit the final state
