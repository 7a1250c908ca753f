"""Each command reads the file that was named, and notices when its own file has changed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rnn_layer.training import Arrays, Checkpoints, SequenceModel
from tests.training.runs import (
    SMALL_ARRAYS,
    SMALL_TEXT,
    TAGGED,
    checkpoint,
    printed_figures,
    save_arrays,
    scalars,
    sentence,
    trainer,
)

LAST = f"--ckpt_path {checkpoint()}"


@pytest.fixture
def trained(command):
    arrays = save_arrays("a.npz")
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 4")
    return arrays


def by_hand(x, y):
    logits, _ = SequenceModel.load_from_checkpoint(checkpoint())(x.transpose(1, 0, 2))
    known = torch.tensor(y < 2)
    loss = F.cross_entropy(logits[known], torch.tensor(y)[known]).item()
    return loss, (logits.argmax(1).numpy() == y).mean()


@pytest.mark.parametrize(
    "arguments",
    [
        "validate --data.path",
        "validate --data.val_path",
        "test --data.path",
        "test --data.test_path",
    ],
)
def test_all_of_the_named_file_is_scored(command, arguments):
    save_arrays("a.npz")
    save_arrays("saved.npz", 20, seed=1)
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 4 --data.test_path saved.npz")
    loss, accuracy = by_hand(**save_arrays("new.npz", 50, seed=2))
    printed, split = command(arguments, "new.npz", LAST), arguments[:4].removesuffix("i")
    figures = printed_figures(printed)
    assert 0 < figures.pop(f"{split}/macro_f1") <= 1
    assert figures == pytest.approx(
        {f"{split}/loss": loss, f"{split}/perplexity": np.exp(loss), f"{split}/accuracy": accuracy}
    )
    assert "Scored 50 targets in new.npz\n" in printed
    assert "Scored 20 targets in " in command("test", LAST)
    with pytest.raises(SystemExit, match=r"missing.npz does not exist"):
        command(arguments, "missing.npz", LAST)


def test_a_named_conllu_file_replaces_the_saved_ones(command):
    Path("a.conllu").write_text(TAGGED, "utf-8")
    Path("new.conllu").write_text(sentence(("A", "DET"), ("dog", "NOUN")), "utf-8")
    files = "--data.path a.conllu --data.val_path a.conllu --data.test_path a.conllu"
    command("fit", files, "--model.hidden_size 4 --trainer.max_steps 1")
    for name in "validate", "test":
        assert "Scored 2 targets in new.conllu" in command(name, LAST, "--data.path new.conllu")
    assert "a.conllu, which is the training data" in command("test", LAST)


def test_of_the_training_file_only_the_held_out_part_is_scored(command, trained):
    shutil.copy("a.npz", "copy.npz")
    for arguments in "validate", "validate --data.path copy.npz", "test --data.path a.npz":
        printed = command(arguments, LAST)
        assert "Scored 6 targets in the held-out part of " in printed
        assert sorted(printed_figures(printed).items())[1][1] == scalars("val/loss")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict", "predict needs a file: give --data.path"),
        ("predict --data.test_path a.npz", "give --data.path, not --data.test_path"),
        ("validate --data.test_path a.npz", "give --data.path, not --data.test_path"),
        ("test", "there is no test data"),
        ("predict --data.path b.npz --output a.npz", "would overwrite an input"),
    ],
)
def test_no_file_is_taken_for_granted(command, trained, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(arguments, LAST)
    assert not Path("predictions.tsv").exists()


def test_options_that_the_model_depends_on_are_refused_and_not_ignored(command):
    command("fit", SMALL_TEXT, "--trainer.max_steps 1")
    with pytest.raises(SystemExit, match=r"--data.unit cannot change"):
        command("validate", LAST, "--data.unit words")


def test_a_sources_own_options_can_follow_a_checkpoint(command):
    command("fit --data CopyMemory --data.delay 1 --model.hidden_size 4 --trainer.max_steps 1")
    printed = command("test", LAST, "--data.delay 3 --trainer.limit_test_batches 1")
    assert f"Scored {256 * 23:,} targets" in printed
    printed = command("test", LAST, "--data.delay 3 --trainer.limit_test_batches 1.0")
    assert f"Scored {4096 * 23:,} targets" in printed


@pytest.mark.parametrize(
    "arguments", ["validate", "validate --data.path a.npz", "fit --trainer.max_steps 8"]
)
def test_rows_added_to_the_training_file_are_refused(command, trained, arguments):
    more = save_arrays("more.npz", 6, seed=1)
    np.savez("a.npz", **{name: np.concatenate([trained[name], more[name]]) for name in more})
    with pytest.raises(SystemExit, match=r"a\.npz has changed since the model was trained on it"):
        command(arguments, LAST)


def test_resuming_on_other_data_is_refused(command, trained):
    save_arrays("relabelled.npz", y=1 - trained["y"])
    with pytest.raises(SystemExit, match=r"relabelled.npz is not the data that this run began on"):
        command("fit", LAST, "--trainer.max_steps 8 --data.path relabelled.npz")


def test_rows_that_were_trained_on_never_become_the_held_out_part(command):
    save_arrays("a.npz")
    save_arrays("b.npz", seed=1)
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 2 --data.val_path b.npz")
    with pytest.raises(SystemExit, match=r"has trained on all of .*a\.npz"):
        command("fit", LAST, "--trainer.max_steps 4 --data.val_path null")


def test_the_same_arrays_saved_another_way_are_accepted(command):
    x = save_arrays("a.npz")["x"].astype(np.float32)
    lengths = np.arange(60) % 4 + 1
    y = save_arrays("a.npz", x=x, lengths=lengths)["y"]
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 2")
    padded = np.where(np.arange(4)[:, None] < lengths[:, None, None], x, np.nan).astype(">f8")
    np.savez_compressed("moved.npz", X=np.asfortranarray(padded), y=y * 1.0, lengths=lengths * 1.0)
    Path("a.npz").unlink()
    command("fit", LAST, "--trainer.max_steps 4 --data.path moved.npz")
    assert "held-out part of" in command(f"validate --ckpt_path {checkpoint(1)}")


def test_text_is_known_by_its_characters(command):
    command("fit", SMALL_TEXT, "--trainer.max_steps 1")
    text = Path("text.txt").read_text("utf-8")
    Path("text.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert printed_figures(command("validate", LAST))["val/loss"] == scalars("val/loss")[0]
    Path("text.txt").write_text(text.replace("fox", "dog", 1), "utf-8")
    with pytest.raises(SystemExit, match=r"text\.txt has changed"):
        command("validate", LAST)


def test_a_saved_encoding_does_not_garble_a_new_utf8_file(command):
    Path("latin.txt").write_bytes(Path("text.txt").read_text("utf-8").encode("cp1252"))
    command("fit", SMALL_TEXT, "--data.path latin.txt --data.encoding cp1252 --trainer.max_steps 1")
    for encoding in "utf-8", "cp1252":
        Path("new.txt").write_text("déjà", encoding)
        assert "Scored 4 targets" in command("test", LAST, "--data.path new.txt")


def test_the_same_holds_from_python():
    arrays = save_arrays("a.npz")
    save_arrays("new.npz", 50, seed=1)
    model, saver = SequenceModel(4), Checkpoints()
    trainer(max_steps=2, callbacks=[saver], enable_checkpointing=True).fit(model, Arrays("a.npz"))
    for name, count in ("a.npz", 6), ("new.npz", 50):
        trainer().validate(model, Arrays(name), verbose=False)
        assert model.evaluation.targets == count
    save_arrays("a.npz", y=1 - arrays["y"])
    with pytest.raises(ValueError, match=r"a\.npz has changed"):
        trainer(max_steps=4, callbacks=[Checkpoints()], enable_checkpointing=True).fit(
            SequenceModel(4), Arrays("a.npz"), ckpt_path=saver.last_model_path
        )


def test_a_label_that_training_lacks_counts_as_wrong(command, caplog):
    save_arrays("a.npz")
    arrays = save_arrays("val.npz", 20, seed=1)
    arrays["y"][:5] = 7
    np.savez("val.npz", **arrays)
    command(
        "fit",
        SMALL_ARRAYS,
        "--data.val_path val.npz --trainer.max_steps 4 --trainer.val_check_interval 2",
    )
    loss, accuracy = by_hand(**arrays)
    assert scalars("val/loss")[-1] == pytest.approx(loss)
    assert scalars("val/accuracy")[-1] == pytest.approx(accuracy)
    assert caplog.messages == [
        "val.npz has labels that the training data lacks, which count as wrong: 7"
    ]


@pytest.mark.parametrize("dtype", [int, float, str])
def test_minus_100_is_no_target(command, dtype):
    y = np.tile([0, 1, 1, -100], (60, 1)).astype(dtype)
    save_arrays("a.npz", y=y)
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 1")
    assert len(SequenceModel.load_from_checkpoint(checkpoint()).task.labels) == 2
    assert "Scored 18 targets" in command("validate", LAST)
