"""Each study, at a tiny size."""

import pytest

from experiments import context_integration, dale_decision, gradient_flow
from rnn_layer.training import DelayedDecision


def test_context_integration(capsys):
    figure = context_integration.study(units=16, steps=12, updates=40)
    assert [len(axes.lines) for axes in figure.axes] == [5, 5]
    assert "| colour |" in capsys.readouterr().out


def test_dale_decision(monkeypatch, capsys):
    monkeypatch.setattr(dale_decision, "EPOCHS", 1)
    task = DelayedDecision(stimulus=4, delay=2, batch_size=4)
    rnn, head = dale_decision.train(task)
    dale_decision.report(rnn, head, task)
    assert (rnn.weight_hh_l0[:, : dale_decision.EXCITATORY] >= 0).all()
    assert "Accuracy on 256 new trials" in capsys.readouterr().out


def test_gradient_flow(monkeypatch):
    for name, size in ("STEPS", 5), ("ROWS", 2), ("UNITS", 4):
        monkeypatch.setattr(gradient_flow, name, size)
    shares = gradient_flow.gradient_by_lag("identity", 0.5)
    assert shares.tolist() == pytest.approx([0.5**lag for lag in range(5)])
