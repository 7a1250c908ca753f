"""Writing text with a trained model."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rnn_layer import ElmanNetwork
from rnn_layer.dynamics import function_of
from rnn_layer.equations import elman
from rnn_layer.nn.stack import walk_layers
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
        layers = [[_plain(w) for w in (network.weight_ih, network.weight_hh, network.bias_h)]]
        drives = (layers[0][0].T + layers[0][2]).contiguous()
    else:
        recurrent, head = network.rnn, (network.head.weight, network.head.bias)
        layers = [[_plain(w) for w in (ih, hh, b + c)] for ih, hh, b, c in network.rnn.all_weights]
        drives = F.linear(_plain(network.embedding.weight), layers[0][0], layers[0][2])
    g, leak = function_of(recurrent.nonlinearity), recurrent.effective_leak
    leak = _plain(leak) if isinstance(leak, Tensor) else None if leak == 1 else leak
    states = [torch.zeros(drives.shape[1])] * len(layers)

    def advance(index: int, layer: list[Tensor], x: Any) -> tuple[Tensor, Tensor]:
        drive = F.linear(x, layer[0], layer[2]) if index else drives[x]
        h = elman.step(states[index], drive, layer[1], g, leak).h
        return h, h

    def read(token: int) -> Tensor:
        h, states[:] = walk_layers(advance, layers, token)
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
