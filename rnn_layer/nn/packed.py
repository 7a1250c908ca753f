"""A `PackedSequence` as padded batches, and back."""

from collections.abc import Callable

import torch
from torch import Tensor

from rnn_layer.autograd.routing import unviewed

MOST_PADDING = 4  # a group's padded size, over its real size


def run_packed(
    run: Callable[[Tensor, Tensor | None, Tensor | None], tuple[Tensor, Tensor]],
    data: Tensor,
    sizes: Tensor,
    hx: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Call `run(x, hx, lengths)` on groups of sequences. States are in order of falling length.

    One group serves most batches. More keep one long sequence from padding many short ones.
    """
    if sizes[0] == sizes[-1]:  # nothing is padding
        output, final = run(data.unflatten(0, (len(sizes), -1)), hx, None)
        return unviewed(output.flatten(0, 1)), final
    rows = torch.arange(int(sizes[0]), device="cpu")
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
        own = data if count == len(rows) else data.index_select(0, place)
        x = data.new_zeros(steps * count, data.shape[1]).index_copy_(0, real, own)
        group = None if hx is None else hx[:, first : first + count]
        output, final = run(x.view(steps, count, -1), group, rest[:count])
        outputs.append(output.flatten(0, 1).index_select(0, real))
        places.append(place)
        finals.append(final)
        first += count
    if len(outputs) == 1:
        return outputs[0], finals[0]
    return torch.cat(outputs).index_select(0, torch.cat(places).argsort()), torch.cat(finals, 1)
