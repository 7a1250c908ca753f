"""Off the CPU, a plain tanh or ReLU layer runs on stock's fused operator, such as cuDNN's."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rnn_layer import checks, kernels
from rnn_layer.autograd import routing
from rnn_layer.checks import Precision

OPERATORS = {"tanh": torch.rnn_tanh, "relu": torch.rnn_relu}


def serves(device: torch.device) -> bool:
    return device.type != "cpu"


def has_operator(nonlinearity: Any) -> bool:
    return isinstance(nonlinearity, str) and nonlinearity in OPERATORS


def suits(stack: Any, precision: Precision, tensors: Sequence[Any], extras: Sequence[Any]) -> bool:
    """The call is one that `nn.RNN` could make. `extras` are our own arguments, or None."""
    return (
        serves(precision.device)
        and all(extra is None for extra in extras)
        and (stack.leak, stack.noise_std) == (1, 0)
        and has_operator(stack.nonlinearity)
        and kernels.is_automatic(precision.backend)
        and routing.is_eager(tensors)
    )


def flatten(stack: Any, weights: Sequence[Tensor]) -> None:
    """Move the weights into one buffer, as cuDNN wants them, unless they share one already."""
    if weights[0].is_cuda and len({weight.untyped_storage().data_ptr() for weight in weights}) > 1:
        stock: Any = SimpleNamespace(
            **stack._asdict(),
            mode=f"RNN_{stack.nonlinearity.upper()}",
            num_layers=len(stack.by_layer(weights)) // (1 + stack.bidirectional),
            proj_size=0,
            _flat_weights=list(weights),
            _flat_weights_names=weights,
        )
        nn.RNNBase.flatten_parameters(stock)


class SecondOrder(torch.autograd.Function):
    """Passes stock's results on. Its backward has no derivative, so one that needs it is ours."""

    @staticmethod
    def forward(ctx: Any, ours: Any, output: Tensor, h_n: Tensor, *inputs: Tensor) -> Any:
        ctx.ours = ours
        ctx.save_for_backward(*inputs)
        return output.detach(), h_n.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        needs = ctx.needs_input_grad[3:]
        if not torch.is_grad_enabled():
            return None, *grads, *[None] * len(needs)
        if ctx.ours is None:
            raise RuntimeError(
                "with dropout between layers, the fused operator has no second derivative: "
                'run the layer under use_backend("reference")'
            )
        # Views, so that tied weights each get their own share, and hooks on them stay quiet.
        inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
        wanted = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(ctx.ours(*inputs), wanted, grads, create_graph=True))
        return None, None, None, *(next(found) if needed else None for needed in needs)


def run(
    stack: Any,
    ours: Callable[..., tuple[Tensor, Tensor]],
    weights: Sequence[Tensor],
    x: Tensor,
    hx: Tensor | None,
    batch_sizes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Time-major, or packed. `ours(batch_sizes, x, hx, *weights)` is the same on our own loop."""
    checks.timeline(None, None, x.shape[0], 0, x.device)
    flatten(stack, weights)
    count = len(stack.by_layer(weights))
    if hx is None:
        rows = x.shape[1] if batch_sizes is None else int(batch_sizes[0])
        hx = x.new_zeros(count, rows, stack.hidden_size)
    layers = count // (1 + stack.bidirectional)
    dropout = stack.dropout if layers > 1 else 0.0
    # cuDNN's backward refuses a forward that was not told to train.
    options = (
        stack.bias,
        layers,
        dropout,
        dropout > 0 or torch.is_grad_enabled(),
        stack.bidirectional,
    )
    operator: Any = OPERATORS[stack.nonlinearity]
    if batch_sizes is None:
        output, h_n = operator(x, hx, weights, *options, False)
    else:
        output, h_n = operator(x, batch_sizes, hx, weights, *options)
    if not output.requires_grad:
        return output, h_n

    def again(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        dtype = weights[0].dtype  # under autocast, the inputs may have another
        results = ours(batch_sizes, *(tensor.to(dtype) for tensor in inputs))
        return results[0].to(dtypes[0]), results[1].to(dtypes[1])

    dtypes = output.dtype, h_n.dtype
    return SecondOrder.apply(None if dropout else again, output, h_n, x, hx, *weights)
