"""Writing text with a trained model."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer import ElmanNetwork
from rnn_layer.kernels import reference
from rnn_layer.training.limits import require_memory
from rnn_layer.training.model import SequenceModel
from rnn_layer.training.vocabulary import normalised

NOISE_ELEMENTS = 1 << 14


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32)


def _reader(network: Any) -> tuple[Callable[[int], Tensor], Tensor, Tensor]:
    """A function from the next token to the top layer's state, and the head's weight and bias.

    Tokens come one at a time, so all that can be is worked out beforehand, on the CPU.
    """
    recurrent: Any
    if isinstance(network, ElmanNetwork):
        recurrent, head = network, (network.weight_out, network.bias_out)
        first_weight, deeper = _plain(network.weight_hh), []
        drives = (_plain(network.weight_ih).T + _plain(network.bias_h)).contiguous()
    else:
        recurrent, head = network.rnn, (network.head.weight, network.head.bias)
        (first_input, first_weight, *biases), *deeper = [
            list(map(_plain, layer)) for layer in network.rnn.all_weights
        ]
        drives = F.linear(_plain(network.embedding.weight), first_input, biases[0] + biases[1])
    leak = recurrent.effective_leak
    leak = _plain(leak) if isinstance(leak, Tensor) else None if leak == 1 else leak
    nonlinearity = recurrent.nonlinearity
    states = [torch.zeros(len(first_weight))] * (1 + len(deeper))

    def advance(layer: int, drive: Tensor, weight_hh: Tensor) -> Tensor:
        states[layer], _ = reference.step(drive, weight_hh, states[layer], leak, nonlinearity)
        return states[layer]

    def read(token: int) -> Tensor:
        h = advance(0, drives[token], first_weight)
        for layer, (weight_ih, weight_hh, bias_ih, bias_hh) in enumerate(deeper, 1):
            h = advance(layer, F.linear(h, weight_ih, bias_ih + bias_hh), weight_hh)
        return h

    return read, _plain(head[0]), _plain(head[1])


@torch.inference_mode()
def generate(
    model: SequenceModel,
    prompt: str = "",
    length: int = 500,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
) -> str:
    """The prompt followed by `length` new tokens, of which none is the unknown token.

    A temperature of 0 always takes the likeliest token. Torch's global generator is left alone.
    A network whose state overflows raises `FloatingPointError`.
    """
    vocabulary = model.text_vocabulary
    if vocabulary is None:
        raise ValueError("only a model trained on Text can write text")
    if length < 0 or not 0 <= temperature < math.inf or (top_k is not None and top_k < 1):
        raise ValueError(
            f"expected length >= 0, temperature >= 0 and top_k >= 1, but got {length}, "
            f"{temperature} and {top_k}"
        )
    require_memory(16 * length, f"a sample of {length:,} tokens")
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)

    read, weight, bias = _reader(model.network)
    for token in vocabulary.encode("\n" + normalised(prompt)).tolist():
        h = read(token)
    weight, bias = weight[1:], bias[1:]  # id 0 is the unknown token
    written: list[int] = []
    while len(written) < length:
        # The largest of logit + temperature * Gumbel noise is a draw from the tempered softmax.
        uniform = torch.rand(max(1, NOISE_ELEMENTS // len(bias)), len(bias), generator=generator)
        noises = -temperature * (-uniform.clamp_(min=1e-20).log_()).log_()
        scores = (noises[:, :top_k] if top_k else noises + bias)[: length - len(written)]
        for row in scores:
            if top_k:
                logits, ids = torch.addmv(bias, weight, h).topk(len(row))
                token = int(ids[row.add_(logits).argmax()]) + 1
            else:
                token = int(row.addmv_(weight, h).argmax()) + 1
            written.append(token)
            h = read(token)
        if not scores.isfinite().all():
            raise FloatingPointError(f"the network's state overflowed within {len(written)} tokens")
    return vocabulary.continuation(prompt, written)
