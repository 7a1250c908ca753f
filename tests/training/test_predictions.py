"""Probabilities for every source, a tagger's input and output, and `model.predict`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rnn_layer.training import Arrays, SequenceModel
from rnn_layer.training.vocabulary import WordParts
from tests.training.runs import (
    SMALL_ARRAYS,
    SMALL_TEXT,
    TAGGED,
    checkpoint,
    fitted,
    predictions,
    save_arrays,
)

PREDICT = f"predict --ckpt_path {checkpoint()}"


def test_probabilities_of_each_step_of_an_archive(command):
    x = save_arrays("a.npz", y=np.resize([3, 5, 8], (60, 4)))["x"]
    command("fit", SMALL_ARRAYS, "--trainer.max_steps 2")
    np.savez("new.npz", x=x[:2], lengths=[1, 3])
    command(PREDICT, "--data.path new.npz --probabilities --model.segment 2")
    found = predictions("predictions.tsv")
    assert (found["sequence"], found["step"]) == (list("0111"), list("0012"))
    logits, _ = SequenceModel.load_from_checkpoint(checkpoint())(x.transpose(1, 0, 2))
    expected = logits[[0, 0, 1, 2], [0, 1, 1, 1]].softmax(1)
    each = torch.tensor([list(map(float, found[f"probability_{y}"])) for y in (3, 5, 8)])
    assert_close(each.T, expected)
    assert found["prediction"] == ["358"[i] for i in expected.argmax(1)]
    with pytest.raises(SystemExit, match="only a model trained on Conllu"):
        command(PREDICT, "--data.path new.npz --output a.conllu")


def test_probabilities_of_running_text(command):
    command("fit", SMALL_TEXT, "--trainer.max_steps 2 --monitor.every_n_steps 0")
    Path("new.txt").write_text("the lazy dog")
    command(PREDICT, "--data.path new.txt --probabilities --output a.csv")
    found, model = predictions("a.csv"), SequenceModel.load_from_checkpoint(checkpoint())
    assert found["after"] == list("the lazy dog")
    assert found["prediction"] == model.predict("the lazy dog")
    logits, _ = model(model.task.inputs.encode("the lazy dog")[:, None])
    expected = logits[:, 0].softmax(1)[:, model.task.labels.index("é")]
    assert_close(torch.tensor(list(map(float, found["probability_é"]))), expected)


def test_a_tagger_takes_plain_sentences_and_writes_conllu(command):
    Path("a.conllu").write_text(TAGGED, "utf-8")
    command("fit --data.path a.conllu --model.hidden_size 16 --trainer.max_steps 80")
    Path("plain.txt").write_text("The café closes\n\nA naïve dog barks.\n", "utf-8")
    tags = [["DET", "NOUN", "VERB"], ["DET", "ADJ", "NOUN", "VERB", "PUNCT"]]
    command(PREDICT, "--data.path plain.txt")
    assert [line.split() for line in Path("predictions.tsv").read_text().splitlines()] == tags
    command(PREDICT, "--data.path plain.txt --output plain.conllu")
    assert Path("plain.conllu").read_text("utf-8").splitlines()[4:8] == [
        "",
        "# text = A naïve dog barks.",
        "1\tA\t_\tDET" + "\t_" * 6,
        "2\tnaïve\t_\tADJ" + "\t_" * 6,
    ]
    model = SequenceModel.load_from_checkpoint(checkpoint())
    assert model.predict([["The", "café", "closes"], "A naïve dog barks."]) == tags

    whole = TAGGED.replace("1\tThe", "1-2\tx" + "\t_" * 8 + "\n1\tThe")
    Path("new.conllu").write_text(whole.replace("NOUN", "_").replace("VERB", "X"), "utf-8")
    command(PREDICT, "--data.path new.conllu --output out.conllu")
    assert Path("out.conllu").read_text("utf-8") == whole


def test_plain_sentences_are_split_as_the_training_words_were():
    vocabulary = WordParts.learn(["U.S.", "n't", "'s", "..."])
    assert vocabulary.split("(The U.S.) isn't O'Neil's, is it ... 3.5?") == (
        ["(", "The", "U.S.", ")", "is", "n't", "O'Neil", "'s", ",", "is", "it", "...", "3.5", "?"]
    )


def test_predict_takes_one_sequence_or_many_and_leaves_the_mode_alone():
    x = save_arrays("a.npz", 100)["x"]
    model = fitted(Arrays("a.npz"), 20, dropout=0.5).eval()
    expected = model(x.transpose(1, 0, 2))[0].argmax(1).tolist()
    model.train()
    assert model.predict(x) == model.predict(torch.from_numpy(x)) == expected
    assert (model.predict(x[0]), model.predict([]), model.training) == (expected[0], [], True)
    for wrong, message in (x[..., :1], r"shape \(T, 2\)"), (x * np.nan, "must be finite"):
        with pytest.raises(ValueError, match=message):
            model.predict(wrong)
