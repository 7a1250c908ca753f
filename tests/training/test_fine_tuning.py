"""`fit --init_from`: a new run that starts with all that a trained model knew."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rnn_layer.training import Arrays, SequenceModel, Table, Text, init_from
from tests.training.runs import (
    SMALL_ARRAYS,
    checkpoint,
    fitted,
    printed_figures,
    save_arrays,
    save_series,
    save_table,
    scalars,
    trainer,
    weights,
)


def saved(source, **options):
    fitted(source, 3, **options).trainer.save_checkpoint("parent.ckpt")
    return SequenceModel.load_from_checkpoint("parent.ckpt")


@pytest.mark.parametrize(("before", "after"), [(0.0, 0.0), (0.0, 0.2), (0.2, 0.0), (0.2, 0.1)])
def test_known_tokens_and_labels_keep_their_logits(before, after):
    save_table("a.csv", text=["mno", "pq"] * 10, label=["k", "t"] * 10)
    save_table("b.csv", text=["abm", "zq"] * 10, label=["a", "t"] * 10)
    parent = saved(Table("a.csv", text="text", target="label"), dropout=before, leak=0.5)
    source = Table("b.csv", text="text", target="label")
    model = init_from("parent.ckpt", source, dropout=after).eval()
    assert model.task.labels == ["k", "t", "a"]
    assert model.task.inputs.tokens == [*parent.task.inputs.tokens, *"abz"]
    ids = parent.task.inputs.encode("qmonp")[:, None]
    assert_close(model(ids)[0][:, :2], parent(ids)[0])
    trainer(max_steps=60).fit(model.train(), source)
    assert model.predict(["abm", "zq"]) == ["a", "t"]


def test_tied_weights_grow_together():
    parent = saved(Text("text.txt", batch_size=2), tie_weights=True)
    Path("new.txt").write_text("THE fox\n" * 100)
    model, ids = init_from("parent.ckpt", Text("new.txt")).eval(), torch.arange(9)[:, None]
    assert len(model.task.labels) == len(parent.task.labels) + 3
    assert model.network.head.weight is model.network.embedding.weight
    assert_close(model(ids)[0][..., :-3], parent(ids)[0])


@pytest.mark.parametrize("scaling", ["window", "training"])
def test_a_forecast_keeps_its_function_on_other_data_and_looks_further(scaling):
    y, x = save_series("a.csv")
    parent = saved(Table("a.csv", target="y", horizon=1, scaling=scaling))
    save_table("b.csv", other=y, y=(3 * y[:200]).round(), x=x + 1)
    model = init_from("parent.ckpt", Table("b.csv", target="y", horizon=2, scaling=scaling))
    rows = np.stack([x, y], 1)
    assert model.predict(rows)[0] == pytest.approx(parent.predict(rows)[0], 1e-6)


def test_a_table_goes_on_with_the_columns_that_the_model_had():
    save_series("a.csv")
    parent = saved(Table("a.csv", target="y", horizon=2, features=[], window=5))
    assert parent.task.input_size == 1
    assert init_from("parent.ckpt", Table("a.csv")).task == parent.task


def test_a_new_run_has_its_own_schedule_and_best(command):
    save_arrays("a.npz")
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 40 --model.learning_rate 0.05")
    save_arrays("b.npz", seed=1, y=np.arange(60) % 3)
    options = "--model.learning_rate 1e-9 --model.weight_decay 0 --monitor.every_n_steps 0"
    printed = command(
        f"fit --init_from {checkpoint()} --data.path b.npz --trainer.max_steps 3", options
    )
    assert f"Best checkpoint: {checkpoint(1, 'best')}" in printed
    assert scalars("val/loss", 1)[0] > scalars("val/loss", 0)[0]
    assert torch.load(checkpoint(1))["global_step"] == 3
    assert_close(weights(1)["network.rnn.weight_hh_l0"], weights()["network.rnn.weight_hh_l0"])
    assert_close(weights(1)["network.head.weight"][:2], weights()["network.head.weight"])
    np.savez("wide.npz", x=np.ones((20, 4, 3)), y=np.arange(20) % 2)
    for arguments, message in [
        ("--model.hidden_size 5", "hidden_size cannot change"),
        ("--data.path wide.npz", "read 2 features, but the new data has 3 features"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command(f"fit --init_from {checkpoint()}", arguments)


def test_after_rows_are_added_nothing_that_was_trained_on_is_held_out(command):
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(330, 4, 2)), generator.integers(5, size=330)

    def firsts(loader):
        return {value for batch in loader for value in batch.x[0, :, 0]}

    np.savez("a.npz", x=x[:300], y=y[:300])
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 1")
    trained = firsts(Arrays("a.npz").train_dataloader())
    np.savez("a.npz", x=x, y=y)
    assert firsts(Arrays("a.npz").val_dataloader()) & trained  # as a run from nothing may
    with pytest.raises(SystemExit, match=r"has changed .* --init_from"):
        command(f"fit --ckpt_path {checkpoint()} --trainer.max_steps 2")

    source = Arrays("a.npz")
    model = init_from(checkpoint(), source)
    held = firsts(source.val_dataloader())
    assert (len(held), held & trained) == (33, set())

    run = trainer(max_steps=1, val_check_interval=1)
    run.fit(model, source)
    run.save_checkpoint("tuned.ckpt")
    scored = printed_figures(command("validate --ckpt_path tuned.ckpt"))
    assert scored["val/loss"] == pytest.approx(model.evaluation.figures["loss"])
    resumed = trainer(max_steps=2)
    resumed.fit(again := SequenceModel(4), Arrays("a.npz"), ckpt_path="tuned.ckpt")
    assert (firsts(resumed.val_dataloaders), again.origin) == (held, model.origin)
