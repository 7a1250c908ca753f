"""What a program can have done before and after its time loop, for all steps at once."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rnn_layer.kernels.interface import Loop, Results
from rnn_layer.kernels.timeline import Timeline
from rnn_layer.programs import noise
from rnn_layer.programs.primitives import sum_dtype
from rnn_layer.programs.stages import Inner

Linear = Callable[..., Tensor]


def _product(
    linear: Linear, loop: Loop, x: Tensor, detail: tuple[int, bool], spare: Tensor | None = None
) -> Tensor:
    matrix, real = loop.matrices[detail[0]], Timeline(loop.lengths).real(x.shape[0])
    # Detached, because a result that is a view would forbid some in-place operators.
    return linear(x, matrix if detail[1] else matrix.T, None, real, spare).detach()


def inner_sequences(inner: Inner, loop: Loop, linear: Linear) -> list[Tensor]:
    def made(name: Any) -> Tensor:
        if name[0] == "product":
            is_free = all(s is not loop.spare for s in loop.sequences)
            spare = loop.spare if is_free and name == inner.named.sequences[0] else None
            return _product(linear, loop, loop.sequences[name[1]], name[2], spare)
        assert loop.keys is not None
        return noise.uniform(loop.keys, name[1], name[2], sum_dtype(loop.frame.dtype))

    return [loop.sequences[n] if type(n) is int else made(n) for n in inner.named.sequences]


def whole_results(inner: Inner, loop: Loop, linear: Linear, results: Results) -> Results:
    """The results of the whole program, from those of its inner part."""
    if inner.is_whole:
        return results
    outputs: list[Tensor] = []
    for place, detail in zip(inner.named.outputs.values(), inner.afterwards, strict=True):
        output = results.outputs[place]
        if detail is not None:
            output = _product(linear, loop, output, detail)
        outputs.append(output.clone() if any(output is other for other in outputs) else output)
    totals = [results.totals[place].clone() for place in inner.named.totals.values()]
    return Results(results.finals, outputs, totals)
