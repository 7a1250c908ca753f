"""Adversarial training, against the same two passes through stock modules."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from rnn_layer.training import Conllu, SequenceModel, Table, Text
from tests.training.runs import TAGGED, fitted, save_series, trainer


@pytest.mark.parametrize("share", [0.0, 0.3])
def test_a_step_learns_from_embeddings_that_were_pushed_uphill(share):
    Path("a.conllu").write_text(TAGGED, "utf-8")
    source = Conllu("a.conllu", "a.conllu", word_dropout=0, batch_size=7)
    options = {"hidden_size": 5, "embedding_size": 3, "dropout": 0.0, "nonlinearity": "tanh"}
    model, seen = SequenceModel(**options, learning_rate=0.0, adversarial=share), []
    model.on_train_batch_start = lambda batch, _: seen.append(batch)
    trainer(max_steps=1, limit_val_batches=0, precision="64-true").fit(model, source)
    (batch,), network = seen, model.network
    ours = {name: weight.grad for name, weight in network.named_parameters()}
    assert len(set(batch.lengths.tolist())) > 1

    stock = nn.RNN(3, 5, bidirectional=True).double()
    stock.load_state_dict(network.rnn.state_dict())
    network.zero_grad()
    for row, length in enumerate(batch.lengths.tolist()):
        x, tags = network.embedding(batch.x[:length, row]).sum(1), batch.targets[:length, row]

        def loss(x, tags=tags):
            logits = F.linear(stock(x)[0], network.head.weight, network.head.bias)
            return F.cross_entropy(logits, tags, reduction="sum") / batch.lengths.sum()

        (uphill,) = torch.autograd.grad(loss(x), x)
        loss(x + share * x.detach().norm() * uphill / uphill.norm()).backward()
    expected = dict(network.named_parameters()) | dict(stock.named_parameters("rnn"))
    assert_close(ours, {name: weight.grad for name, weight in expected.items()})


def test_features_are_pushed_too_and_only_in_training():
    y, _ = save_series("a.csv")
    plain, hardened = (
        fitted(Table("a.csv", target="y", horizon=2, features=[]), 5, adversarial=share)
        for share in (0.0, 0.2)
    )
    assert not np.allclose(hardened.predict(y), plain.predict(y), rtol=1e-6)
    hardened.load_state_dict(plain.state_dict())
    assert hardened.predict(y) == plain.predict(y)


def test_ids_need_an_embedding():
    with pytest.raises(ValueError, match="give embedding_size"):
        fitted(Text("text.txt", window=8), 1, adversarial=0.1)
