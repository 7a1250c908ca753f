"""The Elman network. T steps, B rows, I inputs, H units, V classes."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from rnn_layer import checks, functional
from rnn_layer.checks import Leak, Lengths, Nonlinearity
from rnn_layer.nn.head import CrossEntropyOptions, initialise_linear
from rnn_layer.nn.recurrent import Recurrent, as_fx_leaf, time_major


class ElmanNetwork(Recurrent, CrossEntropyOptions):
    """One recurrent layer, a softmax head and the loss, as one autograd node.

    >>> net, ids = ElmanNetwork(5, 16, 5), torch.randint(5, (9, 4))
    >>> loss, h_n = net(ids[:-1], ids[1:])
    >>> loss.backward()
    >>> logits, h_n = net(ids)
    >>> logits.shape, h_n.shape
    (torch.Size([9, 4, 5]), torch.Size([4, 16]))

    `segment=k` keeps one state every k steps and computes the rest again in backward: the same
    gradients in little memory. The other options are those of `RNN` and `SoftmaxHead`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_classes: int,
        nonlinearity: Nonlinearity = "tanh",
        batch_first: bool = False,
        reduction: str = "mean",
        segment: int | None = None,
        *,
        leak: Leak = 1.0,
        noise_std: float = 0.0,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        class_weight: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.require_positive_int("input_size", input_size)
        checks.require_positive_int("hidden_size", hidden_size)
        if segment is not None:
            checks.require_positive_int("segment", segment)
        self.input_size, self.hidden_size = input_size, hidden_size
        self.batch_first, self.segment = batch_first, segment
        self._set_loss(num_classes, ignore_index, reduction, label_smoothing, class_weight, device)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight_ih = parameter(hidden_size, input_size)
        self.weight_hh = parameter(hidden_size, hidden_size)
        self.bias_h = parameter(hidden_size)
        self.weight_out = parameter(num_classes, hidden_size)
        self.bias_out = parameter(num_classes)
        self._set_dynamics(nonlinearity, leak, noise_std, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for weight in self.weight_ih, self.weight_hh, self.bias_h:
            nn.init.uniform_(weight, -bound, bound)
        initialise_linear(self.weight_out, self.bias_out)

    def forward(
        self,
        x: Tensor,
        targets: Tensor | None = None,
        *,
        hx: Tensor | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
        _every_step: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, or without targets the logits (T, B, V), and the final state (B, H).

        x holds floats (T, B, I) or ids (T, B). Targets are ids (T, B) or probabilities (T, B, V);
        (B,) or (B, V) label each row at its last real step. Logits are zero in padding.
        """
        if isinstance(x, Proxy):
            options = {"hx": hx, "lengths": lengths, "resets": resets, "_every_step": _every_step}
            return as_fx_leaf(self, x, targets, **options)
        if targets is None:
            return self._traced(self._logits, x, hx, lengths, resets, _every_step)
        return self._traced(self._loss, x, targets, hx, lengths, resets)

    def classify(
        self,
        x: Tensor,
        *,
        hx: Tensor | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> Tensor:
        """The logits (B, V) at each row's last real step.

        >>> ElmanNetwork(3, 16, 5).classify(torch.randn(9, 2, 3), lengths=[9, 4]).shape
        torch.Size([2, 5])
        """
        # Through __call__, because pruning renews its weights in a hook.
        return self(x, hx=hx, lengths=lengths, resets=resets, _every_step=False)[0]

    def _loss(
        self,
        x: Tensor,
        targets: Tensor,
        hx: Tensor | None,
        lengths: Lengths,
        resets: Tensor | None,
        trace: Any = None,
    ) -> tuple[Tensor, Tensor]:
        swapped = (
            self.batch_first
            and isinstance(targets, Tensor)
            and targets.dim() - targets.is_floating_point() > 1
        )
        loss, h_n = functional.elman_cross_entropy(
            time_major("x", x, self.batch_first),
            time_major("targets", targets, swapped),
            self.weight_ih,
            self.weight_hh,
            self.bias_h,
            self.weight_out,
            self.bias_out,
            hx,
            nonlinearity=self.nonlinearity,
            leak=self.effective_leak,
            noise_std=self.noise_std if self.training else 0.0,
            lengths=lengths,
            resets=time_major("resets", resets, self.batch_first),
            segment=self.segment,
            _trace=trace,
            **self._loss_options(),
        )
        return time_major("loss", loss, swapped), h_n

    def _logits(
        self,
        x: Tensor,
        hx: Tensor | None,
        lengths: Lengths,
        resets: Tensor | None,
        every_step: bool,
        trace: Any = None,
    ) -> tuple[Tensor, Tensor]:
        tensors = (
            time_major("x", x, self.batch_first), self.weight_ih, self.weight_hh, self.bias_h, hx,
            lengths, time_major("resets", resets, self.batch_first), self.weight_out, self.bias_out,
        )  # fmt: skip
        step = self.nonlinearity, self.effective_leak, self.noise_std if self.training else 0.0
        logits, h_n = functional.elman_logits(tensors, *step, every_step, self.segment, trace)
        return time_major("logits", logits, self.batch_first and every_step), h_n

    def extra_repr(self) -> str:
        segment = "" if self.segment is None else f", segment={self.segment}"
        sizes = f"{self.input_size}, {self.hidden_size}, {self.num_classes}"
        return f"{sizes}{self._dynamics_repr()}{segment}"
