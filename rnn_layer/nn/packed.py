"""A `PackedSequence` as padded batches, and back."""

from collections.abc import Callable

import torch
from torch import Tensor

from rnn_layer.autograd.routing import unviewed

MOST_PADDING = 4  # a group's padded size, over its real size

Run = Callable[[Tensor, Tensor | None, Tensor | None], tuple[Tensor, Tensor]]


def _run_padded(
    run: Run, data: Tensor, real: Tensor, shape: tuple[int, ...], hx: Tensor | None, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """`real` has the place of each row of `data` in the flattened batch of `shape` (T, B)."""
    x = data.new_zeros(shape[0] * shape[1], data.shape[1]).index_copy_(0, real, data)
    output, final = run(x.view(*shape, -1), hx, lengths)
    return output.flatten(0, 1).index_select(0, real), final


def run_packed(run: Run, data: Tensor, sizes: Tensor, hx: Tensor | None) -> tuple[Tensor, Tensor]:
    """Call `run(x, hx, lengths)` on groups of sequences. States are in order of falling length.

    One group serves most batches. More keep one long sequence from padding many short ones.
    """
    if sizes[0] == sizes[-1]:  # nothing is padding
        output, final = run(data.unflatten(0, (len(sizes), -1)), hx, None)
        return unviewed(output.flatten(0, 1)), final
    rows = torch.arange(int(sizes[0]), device="cpu")
    if len(data) * MOST_PADDING >= len(sizes) * len(rows):
        is_real = rows < sizes[:, None]
        real = is_real.view(-1).nonzero()[:, 0].to(data.device)
        return _run_padded(run, data, real, is_real.shape, hx, is_real.sum(0))
    lengths = torch.searchsorted(-sizes, -rows)
    step_starts = sizes.cumsum(0) - sizes
    places, outputs, finals = [], [], []
    first = 0
    while first < len(rows):
        rest, steps = lengths[first:], int(lengths[first])
        count = int((rest.cumsum(0) * MOST_PADDING >= (rows[: len(rest)] + 1) * steps).sum())
        t, row = (torch.arange(steps, device="cpu")[:, None] < rest[:count]).nonzero(as_tuple=True)
        place, real = (
            (step_starts[t] + first + row).to(data.device),
            (t * count + row).to(data.device),
        )
        own = data.index_select(0, place)
        group = None if hx is None else hx[:, first : first + count]
        output, final = _run_padded(run, own, real, (steps, count), group, rest[:count])
        outputs.append(output)
        places.append(place)
        finals.append(final)
        first += count
    return torch.cat(outputs).index_select(0, torch.cat(places).argsort()), torch.cat(finals, 1)
