"""The options that follow from the task and the amount of data, and what they switch on."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.testing import assert_close

from rnn_layer import ElmanNetwork
from rnn_layer.training import (
    Arrays,
    Checkpoints,
    Conllu,
    SequenceModel,
    Table,
    TemporalOrder,
    Text,
    choices,
)
from rnn_layer.training.task import Amount
from tests.training.format_1.runs import HERE, write_data
from tests.training.runs import (
    TAGGED,
    checkpoint,
    folder,
    save_arrays,
    save_series,
    trainer,
    weights,
)


def built(source, **options):
    model = SequenceModel(**options)
    model.build(source.task, source.amount())
    return model


@pytest.fixture
def sources():
    save_series("a.csv")
    save_arrays("labelled.npz")
    save_arrays("steps.npz", y=np.arange(240).reshape(60, 4) % 3)
    Path("a.conllu").write_text(TAGGED, "utf-8")
    return {
        "characters": Text("text.txt"),
        "words": Text("text.txt", unit="words"),
        "generated": TemporalOrder(),
        "labelled": Arrays("labelled.npz"),
        "steps": Arrays("steps.npz"),
        "series": Table("a.csv", target="y"),
        "forecast": Table("a.csv", target="y", horizon=2),
        "tags": Conllu("a.conllu"),
    }


def test_two_directions_only_where_there_is_no_future_to_read(sources):
    models = {name: built(source) for name, source in sources.items()}
    assert [name for name, m in models.items() if m.hparams.bidirectional] == ["labelled", "tags"]
    assert type(models["characters"].network) is ElmanNetwork


def test_every_choice_yields_to_segment(sources):
    del sources["tags"]  # which needs an embedding
    for source in sources.values():
        network = built(source, segment=2).network
        assert getattr(network, "body", network).segment == 2


def test_choices_yield_to_what_is_given(sources):
    given = {"bidirectional": False, "dropout": 0.0, "pooling": "last", "weight_decay": 0.0}
    model = built(sources["labelled"], **given)
    assert type(model.network) is ElmanNetwork
    assert model.hparams.items() >= given.items()
    assert not model.chosen.keys() & given.keys()
    assert built(sources["words"]).hparams.tie_weights
    assert not built(sources["words"], embedding_size=5).hparams.tie_weights
    assert built(sources["words"], embedding_size=5, tie_weights=True).hparams.hidden_size == 5
    small = built(sources["labelled"], hidden_size=64).hparams
    assert (small.dropout, small.weight_decay) == (0.1, 0.25)
    assert built(sources["characters"], optimizer="adamw").hparams.learning_rate == 0.003


def test_more_text_gets_more_steps_and_less_restraint(sources):
    task, found = sources["characters"].task, []
    for tokens in 1e3, 1e5, 1e6, 1e9:
        model, amount = SequenceModel(), Amount(tokens, tokens / 2048)
        model.build(task, amount)
        options = model.hparams
        found.append((choices.steps(task, amount), options.weight_decay, options.weight_dropout))
    assert found == [(300, 0.5, 0.15), (600, 0.16, 0.15), (2000, 0.05, 0), (10_000, 0.01, 0)]


def test_the_amount_agrees_with_the_batches(sources):
    for name in "labelled", "steps", "tags", "forecast":
        source = sources[name]
        assert source.amount().batches == pytest.approx(len(source.train_dataloader()), abs=2)
    for unit in "characters", "words":
        source = Text("text.txt", unit=unit, window=4, batch_size=2)
        assert source.amount().batches == pytest.approx(len(source.train_dataloader()), abs=1)


def test_fit_prints_its_choices_and_its_config_repeats_them(command):
    save_arrays("a.npz")
    printed = command("fit --data.path a.npz --model.hidden_size 4 --monitor.every_n_steps 0")
    chosen = printed.partition("Chosen:")[2].partition("Step")[0].split()
    assert {"pooling=max", "max_steps=300", "val_check_interval=75"} <= set(chosen)
    assert not any(choice.startswith("hidden_size") for choice in chosen)
    config = yaml.safe_load((folder() / "config.yaml").read_text())
    assert None not in [config["model"][name] for name in choices.OPTIONS]
    assert "Chosen" not in command(f"fit --config {folder() / 'config.yaml'}")
    assert torch.load(checkpoint(1))["global_step"] == 300
    assert_close(weights(1), weights(0), rtol=0, atol=0)


@pytest.mark.parametrize("is_noise", [False, True])
def test_fit_says_when_it_has_overfitted(command, is_noise):
    save_arrays("a.npz", **{"y": torch.randint(2, (60,))} if is_noise else {})
    options = "--model.hidden_size 16 --model.weight_decay 0 --monitor.every_n_steps 0"
    steps = f"--trainer.max_steps {200 if is_noise else 40} --trainer.val_check_interval 10"
    assert ("overfitting" in command("fit --data.path a.npz", options, steps)) == is_noise


def test_a_run_that_is_resumed_from_python_keeps_what_was_left_alone():
    write_data()
    model, path = SequenceModel(schedule="constant"), HERE / "features.ckpt"
    resuming = trainer(max_steps=6, callbacks=[Checkpoints()], enable_checkpointing=True)
    resuming.fit(model, Arrays("features.npz", batch_size=3), ckpt_path=path)
    assert model.hparams.items() >= torch.load(path)["hyper_parameters"].items()
    assert type(resuming.optimizers[0]) is torch.optim.AdamW


def test_the_maximum_is_over_the_real_steps(sources):
    network = built(sources["labelled"], hidden_size=5).network.eval()
    x, lengths = torch.randn(6, 3, 2), torch.tensor([6, 1, 3])
    alone = [network.rnn(x[:stop, row])[0].max(0).values for row, stop in enumerate(lengths)]
    assert (torch.stack(alone) < 0).any()  # and so below the zeros of padding
    expected, found = network.head(torch.stack(alone)), network.classify(x, lengths=lengths)
    upstream, learned = torch.randn_like(found), list(network.parameters())
    assert_close(*((y, torch.autograd.grad(y, learned, upstream)) for y in (found, expected)))
