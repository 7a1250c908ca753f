"""The Triton back end, for Ampere and newer GPUs. Torch does the large products."""

import torch
import triton
from torch import Tensor

from rnn_layer.kernels import reference
from rnn_layer.kernels.cuda.launch import time_loop
from rnn_layer.kernels.reference import empty, linear, look_up, sum_by_id
from rnn_layer.kernels.timeline import masked

CHUNK_BYTES = 64 << 20

__all__ = ["empty", "linear", "look_up", "outer", "sum_by_id", "time_loop"]


def require_support(device: torch.device) -> None:
    if triton.knobs.runtime.interpret:
        return
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError(f"the triton back end needs tensors on an NVIDIA GPU, but got {device}")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise RuntimeError(
            "the triton back end needs Ampere or newer, but got "
            f"{torch.cuda.get_device_name(device)}"
        )


def outer(
    left: Tensor, right: Tensor, mask: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    if left.element_size() > 2 or not left.is_cuda:
        return reference.outer(left, right, mask, total)
    # Half-precision operands, for the tensor cores, and a float32 result
    left, right = (reference.as_rows(masked(side, mask)) for side in (left, right))
    product = torch.mm(left.T, right, out_dtype=torch.float32)
    return product if total is None else total.add_(product)
