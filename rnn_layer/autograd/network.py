"""The layer, the head and the loss, as one autograd node."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rnn_layer.autograd import head, routing
from rnn_layer.autograd.head import LinearCrossEntropy
from rnn_layer.autograd.recurrence import Recurrence
from rnn_layer.autograd.routing import Route
from rnn_layer.autograd.rule import Grads, Rule, Setting
from rnn_layer.equations import network, softmax
from rnn_layer.equations.network import Kept, Network


class ElmanCrossEntropy(Rule, name="elman_segments"):
    """Gives the loss and the final state."""

    Call = Network

    @staticmethod
    def forward(on: Setting, call: Network) -> list[Tensor]:
        needs = softmax.NO_GRADIENTS if on.needs is None else network.head_needs(on.needs)
        if on.observer is not None:
            on.observer.saw_call(call.layer, call.segment)
        loss, final, kept = network.forward(on.kernels, call, needs, on.observer)
        unscaled = [grad for grad in kept.unscaled or () if grad is not None]
        return [loss, final, kept.factor, kept.ends, *kept.layer, *unscaled]

    @staticmethod
    def backward(on: Setting, call: Network, outputs: Sequence[Tensor], grads: Grads) -> Any:
        _, _, factor, ends, *rest = outputs
        count = 2 + call.layer.keeps_slope + call.layer.keeps_change
        unscaled = (
            softmax.formed(rest[count:], network.head_needs(on.needs)) if rest[count:] else None
        )
        kept = Kept(factor, ends, rest[:count], unscaled)
        return network.backward(on.kernels, call, kept, grads[0], grads[1], *on[1:])

    @staticmethod
    def composed(call: Network, route: Route, observer: Any) -> list[Tensor] | None:
        # An export composes, because the count of segments would tie down a free T.
        in_segments = route is Route.OPERATOR and call.segment and not routing.is_exporting()
        if (route is Route.DIRECT or in_segments) and not head.has_learned_targets(call.head):
            return None
        states, final = Recurrence.apply(call.layer, observer)
        features = states.flatten(0, 1) if call.per_step else final.to(states.dtype)
        return [*LinearCrossEntropy.apply(head.scores(features, call.head, call.backend)), final]

    @staticmethod
    def blanks(call: Network) -> list[Tensor]:
        steps, final = call.layer.x.shape[0], Recurrence.blanks(call.layer)[1]
        loss, factor = head.blank_loss(call.head)
        ends = final.new_empty(((steps - 1) // (call.segment or steps) + 1, *final.shape))
        return [loss, final, factor, ends]

    @staticmethod
    def count_results(call: Network) -> int:
        return 2

    @staticmethod
    def to_save(
        on: Setting | None, call: Network, outputs: list[Tensor]
    ) -> tuple[Network, list[Tensor]]:
        return call, [outputs[2], outputs[2], *outputs[2:]]  # the caller may edit the results
