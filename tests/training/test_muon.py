"""The default optimiser, against the SVD, closed forms and torch's AdamW."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rnn_layer.training import Arrays, SequenceModel, Text
from rnn_layer.training.muon import Muon, orthogonalised
from tests.training.runs import fitted, save_arrays


def evened(matrix):
    """Three rounds of the quintic on the singular values, which start with a 4-norm of 1."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm(4)
    for _ in range(3):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return (u * s @ vh).to(matrix.dtype)


@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (5, 130), (130, 67), (200, 200)], ids=str)
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_only_the_singular_values_change(shape, scale):
    matrix = scale * torch.randn(shape)
    assert_close(orthogonalised(matrix), evened(matrix), rtol=0, atol=3e-5)


def test_no_gradient_is_no_step():
    assert not orthogonalised(torch.zeros(3, 4)).any()


@pytest.mark.parametrize("fused", [False, True])
def test_steps(fused, float64):
    tall, plain = nn.Parameter(torch.randn(12, 3)), nn.Parameter(torch.randn(4, 5))
    twin, expected, momentum = nn.Parameter(plain.detach().clone()), tall.detach().clone(), 0
    groups = [{"params": [plain]}, {"params": [tall], "orthogonal": True}]
    ours, stock = Muon(groups, 0.1, 0.3, fused), torch.optim.AdamW([twin], 0.1, weight_decay=0.3)
    for _ in range(4):
        tall.grad, plain.grad = torch.randn_like(tall), torch.randn_like(plain)
        twin.grad, momentum = plain.grad, 0.95 * momentum + tall.grad
        expected = (1 - 0.2 * 0.3) * expected - 0.2 * 2 * evened(tall.grad + 0.95 * momentum)
        ours.step()
        stock.step()
    assert_close((tall, plain), (expected, twin))


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("text", {}, "weight_hh"),
        ("text", {"embedding_size": 3}, "rnn.weight_ih_l0 rnn.weight_hh_l0"),
        (
            "features",
            {"num_layers": 2, "bidirectional": False},
            "rnn.weight_hh_l0 rnn.weight_ih_l1 rnn.weight_hh_l1",
        ),
    ],
)
def test_which_matrices_are_hidden(source, options, expected):
    save_arrays("a.npz")
    data = Text("text.txt", batch_size=2) if source == "text" else Arrays("a.npz")
    model = fitted(data, 1, **options)
    state = model.trainer.optimizers[0].state
    named = model.network.named_parameters()
    assert [name for name, weight in named if "momentum" in state[weight]] == expected.split()
    assert len(state) == len(list(model.parameters()))


def test_adamw_is_an_option():
    model = fitted(Text("text.txt", batch_size=2), 1, optimizer="adamw")
    assert type(model.trainer.optimizers[0]) is torch.optim.AdamW
    with pytest.raises(ValueError, match=r"optimizer must be one of .* but got 'sgd'"):
        SequenceModel(optimizer="sgd")
