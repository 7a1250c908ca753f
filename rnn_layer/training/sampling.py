"""Writing text with a trained model."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from rnn_layer import ElmanNetwork
from rnn_layer.dynamics import function_of
from rnn_layer.equations import elman
from rnn_layer.nn.recurrent import Recurrent
from rnn_layer.training.data import text
from rnn_layer.training.data.source import normalised
from rnn_layer.training.model import SequenceModel

NOISE_ELEMENTS = 1 << 14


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
    """
    task, network = model.task, model.network
    if task is None or task.source != "Text":
        raise ValueError("only a model trained on Text can write text")
    if length < 0 or not 0 <= temperature < math.inf or (top_k is not None and top_k < 1):
        raise ValueError(
            f"expected length >= 0, temperature >= 0 and top_k >= 1, but got {length}, "
            f"{temperature} and {top_k}"
        )
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)

    # Tokens come one at a time, so all that can be is worked out beforehand, on the CPU.
    def plain(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", torch.float32)

    recurrent: Recurrent
    if isinstance(network, ElmanNetwork):
        recurrent, weight, bias = network, plain(network.weight_out), plain(network.bias_out)
        first_weight, deeper = plain(network.weight_hh), []
        drives = (plain(network.weight_ih).T + plain(network.bias_h)).contiguous()
    else:
        assert network.embedding is not None
        assert network.head.bias is not None
        recurrent, weight, bias = network.rnn, plain(network.head.weight), plain(network.head.bias)
        (first_input, first_weight, *biases), *deeper = [
            list(map(plain, layer)) for layer in network.rnn.all_weights
        ]
        drives = F.linear(plain(network.embedding.weight), first_input, biases[0] + biases[1])
    leak: Any = recurrent.effective_leak
    leak = plain(leak) if isinstance(leak, torch.Tensor) else None if leak == 1 else leak
    nonlinearity = recurrent.nonlinearity
    states = [torch.zeros(len(first_weight))] * (1 + len(deeper))

    def advance(layer: int, drive: torch.Tensor, weight_hh: torch.Tensor) -> torch.Tensor:
        states[layer] = elman.step(
            states[layer], drive, weight_hh, function_of(nonlinearity), leak
        ).h
        return states[layer]

    def read(token: int) -> torch.Tensor:
        h = advance(0, drives[token], first_weight)
        for layer, (weight_ih, weight_hh, bias_ih, bias_hh) in enumerate(deeper, 1):
            h = advance(layer, F.linear(h, weight_ih, bias_ih + bias_hh), weight_hh)
        return h

    for token in text.encode("\n" + normalised(prompt), task).tolist():
        h = read(token)
    weight, bias = weight[1:], bias[1:]  # id 0 is the unknown token
    written: list[int] = []
    while len(written) < length:
        # The largest of logit + temperature * Gumbel noise is a draw from the tempered softmax.
        uniform = torch.rand(max(1, NOISE_ELEMENTS // len(bias)), len(bias), generator=generator)
        noises = -temperature * (-uniform.clamp_(min=1e-20).log_()).log_()
        for noise in (noises if top_k else noises + bias)[: length - len(written)]:
            if top_k:
                logits, ids = torch.addmv(bias, weight, h).topk(min(top_k, len(bias)))
                token = int(ids[(logits + noise[: len(ids)]).argmax()]) + 1
            else:
                token = int(torch.addmv(noise, weight, h).argmax()) + 1
            written.append(token)
            h = read(token)
    return text.continuation(prompt, written, task)
