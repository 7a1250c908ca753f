import copy

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rnn_layer import RNN, ElmanNetwork, trace
from tests import oracle

pytestmark = pytest.mark.usefixtures("backend", "float64")


def loop_totals(rnn, x, lengths, resets, loss_of):
    seen = {}
    loss = loss_of(*oracle.rnn(rnn, x, None, lengths, resets, seen))
    places = {(index, *place): h for index, states in seen.items() for place, h in states.items()}
    states, totals = torch.zeros(2, len(seen), *x.shape[:2], rnn.hidden_size)
    for (place, h), grad in zip(
        places.items(), torch.autograd.grad(loss, list(places.values())), strict=True
    ):
        states[place], totals[place] = h.detach(), grad
    return states, totals


def loss_of(output, h_n):
    return output.sin().sum() + h_n.cos().sum()


@pytest.mark.parametrize("nonlinearity", oracle.ACTIVATIONS)
def test_states_and_totals_with_every_option(nonlinearity):
    rnn = RNN(2, 3, 2, nonlinearity, batch_first=True, bidirectional=True, leak=0.6)
    x, lengths, resets = torch.randn(5, 3, 2), [5, 0, 3], torch.rand(5, 3) < 0.3
    with trace(rnn) as seen:
        assert seen.states is None
        loss = loss_of(*rnn(x.transpose(0, 1), lengths=lengths, resets=resets.T))
        assert seen.state_grads is None
        loss.backward()
    assert_close((seen.states, seen.state_grads), loop_totals(rnn, x, lengths, resets, loss_of))


def test_packed_rows_come_in_the_callers_order():
    rnn, x, lengths = RNN(2, 3), torch.randn(40, 9, 2), [1, 2, 1, 40, 1, 1, 3, 1, 1]
    with trace(rnn) as seen:
        output, h_n = rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        loss_of(output.data, h_n).backward()
    assert_close((seen.states, seen.state_grads), loop_totals(rnn, x, lengths, None, loss_of))


@pytest.mark.parametrize("segment", [None, 2])
def test_network_is_traced_without_changing_a_bit(segment):
    net, rnn = ElmanNetwork(2, 3, 4, segment=segment, leak=0.6), RNN(2, 3, leak=0.6)
    rnn.weight_ih_l0, rnn.weight_hh_l0, rnn.bias_ih_l0 = net.weight_ih, net.weight_hh, net.bias_h
    torch.nn.init.zeros_(rnn.bias_hh_l0)
    x, targets = torch.randn(5, 3, 2), torch.randint(4, (5, 3))
    untraced = torch.autograd.grad(net(x, targets)[0], list(net.parameters()))
    with trace(net) as seen:
        traced = torch.autograd.grad(net(x, targets)[0], list(net.parameters()))
    assert_close(traced, untraced, rtol=0, atol=0)

    def stock_loss(states, _):
        return torch.nn.functional.cross_entropy(
            (states @ net.weight_out.T + net.bias_out).mT, targets
        )

    assert_close((seen.states, seen.state_grads), loop_totals(rnn, x, None, None, stock_loss))


@pytest.mark.parametrize("reentrant", [False, True])
def test_latest_call_under_checkpointing(reentrant):
    rnn, (earlier, latest) = RNN(2, 3), torch.randn(2, 5, 3, 2, requires_grad=True)
    with trace(rnn) as seen:
        sum(
            loss_of(*checkpoint(rnn, x, use_reentrant=reentrant)) for x in (earlier, latest)
        ).backward()
    assert_close((seen.states, seen.state_grads), loop_totals(rnn, latest, None, None, loss_of))


def test_tracing_ends_with_its_block_and_is_not_copied():
    rnn, x = RNN(2, 3), torch.randn(5, 3, 2)
    with trace(rnn) as outer:
        with trace(rnn) as inner:
            y, _ = rnn.step(x[0])
        copy.deepcopy(rnn)(x)
    rnn(x)
    assert_close((outer.states, inner.states), (y[None, None],) * 2)


def test_refusals():
    with pytest.raises(TypeError, match="got GRU"), trace(torch.nn.GRU(2, 3)):
        pass
    rnn = RNN(2, 3)
    with pytest.raises(RuntimeError, match=r"torch\.func"), trace(rnn):
        torch.vmap(rnn)(torch.randn(2, 5, 2))
