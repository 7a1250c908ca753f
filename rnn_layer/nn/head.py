"""The softmax head. H features, V classes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from rnn_layer import checks
from rnn_layer.checks import Precision
from rnn_layer.functional import linear_cross_entropy
from rnn_layer.nn.recurrent import as_fx_leaf


class CrossEntropyOptions(nn.Module):
    """The options of `F.cross_entropy`, for a module that computes it."""

    class_weight: Tensor | None

    def _set_loss(
        self,
        num_classes: int,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        class_weight: Tensor | None,
        device: Any,
    ) -> None:
        checks.require_positive_int("num_classes", num_classes)
        checks.require_loss_options(reduction, label_smoothing, class_weight, num_classes)
        self.num_classes, self.ignore_index = num_classes, ignore_index
        self.reduction, self.label_smoothing = reduction, label_smoothing
        # An option, and not a weight: the state dict keeps `nn.Linear`'s keys.
        self.register_buffer(
            "class_weight",
            None if class_weight is None else class_weight.to(device),
            persistent=False,
        )

    def _loss_options(self) -> dict[str, Any]:
        return {
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
            "class_weight": self.class_weight,
        }


def initialise_linear(weight: Tensor, bias: Tensor | None) -> None:
    """Draw the numbers that `nn.Linear` would."""
    nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
    if bias is not None:
        bound = 1 / math.sqrt(weight.shape[1])
        nn.init.uniform_(bias, -bound, bound)


class SoftmaxHead(CrossEntropyOptions):
    """`nn.Linear` and `F.cross_entropy` in one, which never holds all the logits for a loss.

    >>> head, h = SoftmaxHead(8, 5), torch.randn(6, 4, 8)
    >>> head(h).shape
    torch.Size([6, 4, 5])
    >>> head(h, torch.randint(5, (6, 4))).backward()

    A mean over no targets is 0, with zero gradients.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        class_weight: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.require_positive_int("in_features", in_features)
        self._set_loss(num_classes, ignore_index, reduction, label_smoothing, class_weight, device)
        self.in_features = in_features
        self.weight = nn.Parameter(
            torch.empty(num_classes, in_features, device=device, dtype=dtype)
        )
        self.bias: nn.Parameter | None
        offsets = torch.empty(num_classes, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(offsets) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise_linear(self.weight, self.bias)

    def forward(self, h: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits (..., V) of h (..., H); given ids or probabilities as targets, the loss."""
        if isinstance(h, Proxy):
            return as_fx_leaf(self, h, targets)
        weight = self.weight
        if targets is not None:
            return linear_cross_entropy(h, weight, targets, bias=self.bias, **self._loss_options())
        Precision.of(weight).check("features", h)
        if not h.dim() or h.shape[-1] != self.in_features:
            raise RuntimeError(
                f"features must have shape (..., {self.in_features}), but got {tuple(h.shape)}"
            )
        return F.linear(h, weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.num_classes}, bias={self.bias is not None}, "
            f"reduction={self.reduction}"
        )
