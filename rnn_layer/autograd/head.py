"""A linear layer and softmax cross-entropy, as one autograd node that never holds all logits."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from rnn_layer.autograd import routing
from rnn_layer.autograd.routing import Route
from rnn_layer.autograd.rule import Grads, Rule, Setting
from rnn_layer.equations import softmax
from rnn_layer.equations.softmax import Head, HeadGradients
from rnn_layer.kernels import reference
from rnn_layer.programs.primitives import sum_dtype
from rnn_layer.records import Axes


class Scores(NamedTuple):
    features: Annotated[Tensor, Axes("N")]
    head: Head
    backend: str
    # Forming the gradients beside the logits saves computing the logits twice.
    forms_features: bool = False
    forms_weight: bool = False
    forms_bias: bool = False

    @property
    def early(self) -> HeadGradients:
        return HeadGradients(*self[3:])


def scores(features: Tensor, head: Head, backend: str) -> Scores:
    early = head.reduction != "none" and not routing.is_exporting()
    forms = (early and routing.any_wanted((v,)) for v in (features, head.weight, head.bias))
    return Scores(features, head, backend, *forms)


def has_learned_targets(head: Head) -> bool:
    return routing.any_wanted((head.targets, head.class_weight))


def blank_loss(head: Head) -> list[Tensor]:
    """The loss and its factor."""
    shape = head.targets.shape[:1] if head.reduction == "none" else ()
    dtype = sum_dtype(head.weight.dtype)
    return [head.weight.new_empty(shape, dtype=dtype), head.weight.new_empty((), dtype=dtype)]


class LinearCrossEntropy(Rule, name="linear_cross_entropy"):
    """Gives the loss."""

    Call = Scores

    @staticmethod
    def forward(on: Setting, call: Scores) -> list[Tensor]:
        head, early = call.head, call.early
        losses, unscaled = softmax.run(on.kernels, head, call.features, early, None, on.is_followed)
        factor = softmax.reduction_factor(head)
        return [
            softmax.reduce(head, losses, factor),
            factor,
            *(g for g in unscaled if g is not None),
        ]

    @staticmethod
    def backward(on: Setting, call: Scores, outputs: Sequence[Tensor], grads: Grads) -> Any:
        (grad_loss,), (_, factor, *early), needs = grads, outputs, on.needs
        if grad_loss is None:
            return needs
        wanted = HeadGradients(needs.features, needs.head.weight, needs.head.bias)
        unscaled = (
            softmax.formed(early, wanted) if call.early == wanted and not on.is_followed else None
        )
        how = wanted, unscaled, on.is_followed, on.may_overwrite
        features, weight, bias = softmax.backward(
            on.kernels, call.head, call.features, grad_loss, factor, *how
        )
        return needs._replace(features=features, head=needs.head._replace(weight=weight, bias=bias))

    @staticmethod
    def composed(call: Scores, route: Route, observer: Any) -> list[Tensor] | None:
        """With no time loop to speed up, plain torch serves every transform."""
        if route in (Route.TRANSFORMED, Route.COMPOSITE) or has_learned_targets(call.head):
            plain: Any = reference
            return LinearCrossEntropy.forward(Setting(plain, is_followed=True), Scores(*call[:3]))
        return None

    @staticmethod
    def blanks(call: Scores) -> list[Tensor]:
        weight, dtype = call.head.weight, sum_dtype(call.head.weight.dtype)
        layouts = (
            (call.features.shape, weight.dtype),
            (weight.shape, dtype),
            (weight.shape[:1], dtype),
        )
        pairs = zip(call.early, layouts, strict=True)
        early = [weight.new_empty(shape, dtype=kind) for forms, (shape, kind) in pairs if forms]
        return [*blank_loss(call.head), *early]

    @staticmethod
    def count_results(call: Scores) -> int:
        return 1

    @staticmethod
    def to_save(
        on: Setting | None, call: Scores, outputs: list[Tensor]
    ) -> tuple[Scores, list[Tensor]]:
        return call, [outputs[1], *outputs[1:]]  # the caller may edit the loss
