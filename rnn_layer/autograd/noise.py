"""Gaussian noise of which any span of time can be drawn again, for recomputed segments."""

from typing import Any

import torch
from torch import Tensor

from rnn_layer.autograd import routing
from rnn_layer.autograd.routing import Route

BLOCK_ELEMENTS = 1 << 16
_BATCHED_GRADS = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]


def new_seed() -> Tensor:
    # On the CPU, so that reading it never waits for a GPU.
    return torch.randint(1 << 62, (), device="cpu")


def _draw(
    seed: Tensor, like: Tensor, steps: int, rows: int, start: int, stop: int, std: float
) -> Tensor:
    units = like.shape[0]
    block = max(1, BLOCK_ELEMENTS // max(1, rows * units))
    first = start - start % block
    last = min(steps, stop + -stop % block)
    noise = like.new_empty(
        (last - first, rows, units), dtype=torch.promote_types(like.dtype, torch.float32)
    )
    generator, base = torch.Generator(like.device), int(seed)
    # The seed fixes these numbers, so `is_grads_batched` need not forbid drawing them.
    with torch._C._ExcludeDispatchKeyGuard(_BATCHED_GRADS):
        for t in range(first, last, block):
            noise[t - first : t - first + block].normal_(
                0, std, generator=generator.manual_seed(base + t)
            )
    return noise[start - first : stop - first].to(like.dtype)


def _fake(
    seed: Tensor, like: Tensor, steps: int, rows: int, start: int, stop: int, std: float
) -> Tensor:
    return like.new_empty((stop - start, rows, like.shape[0]))


_operator = torch.library.custom_op(
    "rnn_layer::seeded_noise",
    _draw,
    mutates_args=(),
    schema=(
        "(Tensor seed, Tensor like, SymInt steps, SymInt rows, SymInt start, SymInt stop, "
        "float std) -> Tensor"
    ),
)
_operator.register_fake(_fake)


@_operator.register_vmap
def _per_seed(
    info: Any, dims: Any, seed: Tensor, like: Tensor, *sizes: Any
) -> tuple[Tensor, int | None]:
    like = like if dims[1] is None else like.select(dims[1], 0)
    if dims[0] is None:
        return _operator(seed, like, *sizes), None
    return torch.stack([_operator(each, like, *sizes) for each in seed]), 0


def seeded_noise(
    seed: Tensor, weight_hh: Tensor, steps: int, rows: int, start: int, stop: int, std: float
) -> Tensor:
    """Steps `start` to `stop` of the (steps, rows, H) noise that `seed` stands for."""
    arguments = seed, weight_hh.detach(), steps, rows, start, stop, std
    return _draw(*arguments) if routing.route(arguments) is Route.DIRECT else _operator(*arguments)
