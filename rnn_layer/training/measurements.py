"""What `BPTTMonitor` measures for one time loop, without the global generator."""

import torch
from torch import Tensor

from rnn_layer.programs.primitives import sum_dtype
from rnn_layer.tracing import LayerRecord, Record, ScanRecord

FLAT_SLOPE = 0.02  # of the activation's steepest; tanh is this flat beyond ±0.99


def norms(values: Tensor) -> Tensor:
    """Along the last axis, in float64 and on the CPU, which has it on every machine."""
    # The square of a vanishing gradient would be zero in float32.
    return torch.linalg.vector_norm(values.cpu(), dim=-1, dtype=torch.float64)


def _mean_over_rows(values: Tensor, real: Tensor) -> Tensor:
    return values.where(real.cpu(), 0).sum(1) / real.cpu().sum(1)


def gradient_norms(record: Record) -> Tensor | None:
    """(T,): the norm of the total dL/dh_t, averaged over the rows that have a step t."""
    return None if record.totals is None else _mean_over_rows(norms(record.totals), record.real())


def _carried_back(record: LayerRecord) -> Tensor:
    generator, states, totals = torch.Generator().manual_seed(0), record.states, record.totals
    start = torch.randn(states.shape[1:], generator=generator, device="cpu").double()
    # Where the loss gives the last step no gradient, the random one stands in.
    if totals is not None:
        actual = record.timeline.flipped().first(totals).cpu().double()
        start = actual.where((actual.isfinite().all(1) & actual.any(1))[:, None], start)
    start = start / start.norm(dim=1, keepdim=True)
    return record.carried_back(start.to(sum_dtype(states.dtype)).to(states.device))


def reach(record: LayerRecord | ScanRecord) -> Tensor | None:
    """The mean share of the last step's gradient that is left 0, 1, 2, ... steps back."""
    totals = record.reached if isinstance(record, ScanRecord) else _carried_back(record)
    if totals is None:
        return None
    sizes, real = norms(totals), record.real().cpu()
    if not record.timeline.reverse:
        steps_back = torch.arange(len(real), device="cpu")[:, None]
        sizes = sizes.gather(0, (real.sum(0) - 1 - steps_back).clamp(min=0))
    return _mean_over_rows(sizes, real)[real.any(1)]


def horizon(shares: Tensor, threshold: float) -> int:
    """Steps back until the share first falls below the threshold; if it never does, all of them."""
    below = (shares < threshold).nonzero()
    return int(below[0]) if len(below) else len(shares)


def saturation(record: LayerRecord) -> tuple[float, float]:
    """The share of activations at which g is flat, and of units at which it always is."""
    steepest = record.slopes(torch.linspace(-8, 8, 17)).abs().nan_to_num(0, 0).amax()
    flat = record.real_rows(record.slopes()).abs() < FLAT_SLOPE * steepest
    per_unit = flat.sum(0, dtype=torch.int32) / len(flat)
    return per_unit.mean().item(), (per_unit == 1).float().mean().item()
