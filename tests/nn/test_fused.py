"""The route to stock's fused operator. It also runs on the CPU, so the tests force it there."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

from rnn_layer import RNN, convert, trace, use_backend
from rnn_layer.nn import fused
from tests import oracle
from tests.nn.test_rnn import OPTIONS, run_seeded, twins


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The `train` flag of each call of stock's operator."""
    found = []
    monkeypatch.setattr(fused, "serves", lambda _: True)
    for name, operator in fused.OPERATORS.items():

        def spy(*arguments, operator=operator):
            found.append(arguments[6 if isinstance(arguments[3], bool) else 7])
            return operator(*arguments)

        monkeypatch.setitem(fused.OPERATORS, name, spy)
    return found


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("form", ["batched", "unbatched", "packed"])
def test_one_call_with_stocks_own_bits(options, form, calls):
    ours, stock = twins(**options)
    x = {
        "batched": torch.randn(6, 4, 3),
        "unbatched": torch.randn(6, 3),
        "packed": pack_sequence([torch.randn(n, 3) for n in (2, 5, 1)], enforce_sorted=False),
    }[form]
    for hx in None, torch.randn_like(stock(x)[1]):
        assert_close(run_seeded(ours, x, hx), run_seeded(stock, x, hx), rtol=0, atol=0)
    assert len(calls) == 2


def test_eval_mode_trains_without_dropout_if_gradients_are_on(calls):
    rnn, x = RNN(3, 5, 2, dropout=0.5).eval(), torch.randn(6, 4, 3)
    oracle.assert_same_values_and_gradients(rnn(x), oracle.rnn(rnn, x), list(rnn.parameters()))
    with torch.no_grad():
        rnn(x)
    assert calls == [True, False]


@pytest.mark.parametrize("packs", [False, True])
def test_second_derivatives_go_through_our_loop(packs, float64, monkeypatch):
    stock = nn.RNN(2, 2, 2, bidirectional=True)
    stock.weight_hh_l1 = stock.weight_hh_l0
    ours, x, results = convert(copy.deepcopy(stock)), torch.randn(4, 2, 2, requires_grad=True), []
    for module in stock, ours:
        output, h_n = module(pack_sequence([x[:, 0], x[:2, 1]]) if packs else x)
        loss, leaves = (
            (output.data if packs else output).sin().sum() + h_n.sum(),
            [x, *module.parameters()],
        )
        firsts = torch.autograd.grad(loss, leaves, create_graph=True)
        results.append((firsts, torch.autograd.grad(sum(g.square().sum() for g in firsts), leaves)))
    assert_close(*results)
    assert "Recurrence" in nodes(firsts[0].grad_fn)


def nodes(node):
    seen, pending = set(), [node]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return " ".join(node.name() for node in seen)


def test_a_second_derivative_with_dropout_is_refused():
    rnn = RNN(3, 5, 2, dropout=0.5)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(rnn(torch.randn(6, 4, 3))[0].sum(), rnn.weight_hh_l0, create_graph=True)


def test_what_keeps_our_loop(calls):
    rnn, x = RNN(3, 5), torch.randn(6, 2, 3)
    for options in (
        {"leak": 0.5},
        {"leak": torch.ones(5)},
        {"noise_std": 0.1},
        {"nonlinearity": "sigmoid"},
    ):
        RNN(3, 5, **options)(x)
    rnn(x, lengths=[6, 2])
    rnn(x, resets=x[..., 0] > 0)
    torch.func.jvp(rnn, (x,), (x,))
    torch.vmap(rnn)(x)
    for context in trace(rnn), use_backend("reference"), torch.autograd.forward_ad.dual_level():
        with context:
            rnn(x)
    assert calls == []
    RNN(3, 5, noise_std=0.1).eval()(x)
    assert calls == [True]
