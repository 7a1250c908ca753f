import math
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch

from rnn_layer.training import (
    Arrays,
    Conllu,
    CopyMemory,
    DelayedDecision,
    Reber,
    SequentialXor,
    TemporalOrder,
    Text,
    vocabulary,
)
from rnn_layer.training.scores import IGNORED
from tests.training.runs import TAGGED, sentence

SAVED_AS = {
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "decomposed accents": lambda s: unicodedata.normalize("NFD", s).encode(),
    "bom": lambda s: s.encode("utf-8-sig"),
    "utf-16": lambda s: s.replace("\n", "\r\n").encode("utf-16"),
}


def contents(source):
    loaders = source.train_dataloader(), source.val_dataloader()
    return source.task, [
        (batch.x.tolist(), batch.targets.tolist()) for loader in loaders for batch in loader
    ]


def spelled(loader, task):
    targets = torch.cat([batch.targets for batch in loader]).T.flatten()
    return [task.labels[i] for i in targets.tolist() if i != IGNORED]


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("kind", [Text, Conllu])
def test_the_way_a_file_was_saved_makes_no_difference(form, kind):
    clean = Path("text.txt").read_text("utf-8") if kind is Text else TAGGED
    Path("clean").write_bytes(clean.encode())
    Path("other").write_bytes(SAVED_AS[form](clean))
    assert contents(kind("other", batch_size=2)) == contents(kind("clean", batch_size=2))


def test_encoding_can_be_given(caplog):
    Path("latin").write_bytes(Path("text.txt").read_text("utf-8").encode("cp1252"))
    assert contents(Text("latin", encoding="cp1252")) == contents(Text("text.txt"))
    assert not caplog.text
    Text("latin").learn()
    assert "which is a guess: give --data.encoding" in caplog.text
    with pytest.raises(ValueError, match="latin cannot be read as utf-8"):
        Text("latin", encoding="utf-8").learn()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("♔♕♖♗♘♙\n♚♛♜♝♞♟\n" * 50, "utf-8"),
        ((Path(__file__).parents[2] / "docs/training.md").read_text("utf-8"), "utf-8"),
        ("plain words\n" * 30_000 + "and at last a naïve one\n", "utf-8"),
        ("# coding: latin-1\nprint('déjà vu')\n" * 20, "utf-8"),
        ("1+AGE-2 and ~{ab~}\n" * 30, "ascii"),
        (
            "It was naïve of her to think that the letter would arrive before the winter.\n",
            "cp1252",
        ),
    ],
    ids=["chess", "docs", "late accent", "declaration", "like utf-7", "naïve"],
)
def test_text_is_read_as_it_was_written(text, encoding):
    Path("text.txt").write_bytes(text.encode(encoding))
    assert Text("text.txt").whole("train") == text


@pytest.mark.parametrize("given", [None, "cp1252"])
def test_conllu_that_is_valid_utf8_is_utf8(given):
    forms = ["é", "♔", "+AGE-", "\x1b[0m" * 9]
    Path("a").write_text("# coding: cp1251\n" + sentence(*((form, "X") for form in forms)), "utf-8")
    assert Conllu("a", encoding=given).whole("train").steps.tolist() == forms


def test_text_holds_out_its_last_tenth_and_learns_nothing_from_it():
    whole = "abcdefghi" * 100 + "abcdefghiZ" * 10
    Path("text.txt").write_text(whole)
    source = Text("text.txt", window=7, batch_size=3)
    assert source.task.labels == ["\ufffd", *"abcdefghi"]
    assert "".join(spelled(source.train_dataloader(), source.task)) == whole[:900]
    assert "".join(spelled(source.val_dataloader(), source.task)) == whole[900:].replace(
        "Z", "\ufffd"
    )
    first, second, *_ = source.train_dataloader()
    assert (first.continues, second.continues) == (False, True)
    assert torch.equal(second.x, torch.cat([first.targets[-1:], second.targets[:-1]]))


def test_words_with_a_capped_vocabulary(monkeypatch):
    monkeypatch.setattr(vocabulary, "PIECE", 5)
    Path("text.txt").write_text("common  words common\trare <unk> words common\n" * 10)
    source = Text("text.txt", "text.txt", unit="words", vocabulary_size=4, window=2, batch_size=1)
    line = ["common", "words", "common", "<unk>", "<unk>", "words", "common", "\n"]
    assert spelled(source.val_dataloader(), source.task) == line * 10
    assert source.task.inputs.continuation("so", [1, 3, 2, 1]) == "so common\nwords common"


@pytest.mark.parametrize("spelling", [False, True])
def test_word_dropout_takes_the_rarest_parts_first(spelling):
    Path("a.conllu").write_text(sentence(("Covid-19", "X"), ("Covid-1919", "X")) * 2)
    source = Conllu("a.conllu", "a.conllu", word_dropout=4, spelling=spelling)
    vocabulary, loader = source.task.inputs, source.train_dataloader()
    clean = torch.from_numpy(vocabulary.encode(["Covid-19"]))[0]
    more = "cased=Covid-19 shape=Xxx-99 last5=id-19 first2=co first3=cov first4=covi first5=covid"
    assert vocabulary.decode(clean[6:].tolist()) == more.split() * spelling
    seen = torch.cat([loader.batches.at(position).x[0] for position in range(500)])
    is_dropped = seen != clean
    assert (seen == torch.arange(len(clean)))[is_dropped].all()
    twice, four_times = 4 / 6, 4 / 8 * spelling
    expected = [twice, four_times, four_times, twice * spelling, twice * spelling]
    assert is_dropped.float().mean(0)[:5].tolist() == pytest.approx(expected, abs=0.05)
    assert is_dropped[is_dropped[:, 1], 0].all()


def test_conllu_skips_ranges_and_empty_nodes_and_tolerates_loose_blank_lines():
    extra = "1-2\tx" + "\t_" * 8 + "\n", "1.1\tx" + "\t_" * 8 + "\n"
    loose = "\n" + TAGGED.replace("1\tThe", extra[0] + "1\tThe").replace(
        "2\tcafé", extra[1] + "2\tcafé"
    )
    Path("clean").write_text(TAGGED, "utf-8")
    Path("loose").write_text(loose.replace("\n\n", "\n \t\n\n").rstrip(), "utf-8")
    assert contents(Conllu("loose")) == contents(Conllu("clean"))


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ("2\tcafé", "expected 10 fields"),
        ("two" + "\t_" * 9, "two"),
        ("5" + "\t_" * 9, "expected word 2"),
    ],
)
def test_malformed_conllu_line(broken, cause):
    lines = TAGGED.split("\n")
    Path("bad.conllu").write_text("\n".join([*lines[:2], broken, *lines[3:]]), "utf-8")
    with pytest.raises(ValueError, match=f"bad.conllu, line 3: .*{cause}"):
        Conllu("bad.conllu").learn()


def test_sorted_arrays_hold_out_each_label_and_scale_by_the_rest():
    labels = np.repeat(["ant", "bee", "cow", "dodo"], [100, 60, 39, 1])
    x, lengths = np.random.default_rng(0).normal(1e9, 3, (200, 5, 2)), np.arange(200) % 5 + 1
    x[np.arange(5) >= lengths[:, None]], x[:, 0, 1], x[:, 1:, 1] = np.nan, 7, 7
    np.savez("a.npz", X=x, y=labels.astype("S"), lengths=lengths)
    source = Arrays("a.npz", batch_size=1000)
    (train,), (val,) = source.train_dataloader(), source.val_dataloader()
    assert source.task.labels == ["ant", "bee", "cow", "dodo"]
    assert val.targets.bincount(minlength=4).tolist() == [10, 6, 4, 0]
    real = source.task.inputs.scale(train.x).float()[torch.arange(5)[:, None] < train.lengths]
    torch.testing.assert_close(
        torch.stack([real.mean(0), real.std(0, correction=0)]), torch.tensor([[0.0, 0], [1, 0]])
    )


def test_ids_and_labels_may_be_any_integers():
    ids = np.tile([[10**12, -99, 5]], (20, 1))
    np.savez("a.npz", x=ids, y=ids)
    source = Arrays("a.npz")
    batch = next(iter(source.val_dataloader()))
    assert (source.task.input_size, source.task.labels) == (4, [-99, 5, 10**12])
    assert (batch.x[:, 0].tolist(), batch.targets[:, 0].tolist()) == ([3, 1, 2], [2, 0, 1])


def test_each_epoch_has_every_sequence_once_in_a_new_order():
    np.savez(
        "a.npz",
        x=np.arange(300)[:, None].repeat(4, 1),
        y=np.ones((300, 4)),
        lengths=np.arange(300) % 4 + 1,
    )
    loader = Arrays("a.npz", "a.npz", batch_size=4).train_dataloader()
    first, second = ([i for batch in loader for i in batch.x[0].tolist()] for _ in "12")
    assert sorted(first) == sorted(second) == list(range(1, 301))
    assert first != second


X, Y = np.zeros((20, 3, 2)), np.arange(20) % 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"x": np.where(np.arange(120).reshape(X.shape) == 9, np.nan, X), "y": Y},
            r"x\[1, 1, 1\] is nan",
        ),
        (
            {"x": X, "y": Y[:7]},
            r"y must have shape \(20,\) or \(20, 3\) to match x, but has \(7,\)",
        ),
        ({"x": X, "y": Y, "lengths": Y[:7]}, r"lengths must have shape \(20,\)"),
        ({"x": X, "y": Y, "lengths": Y + 3}, r"lengths\[1\] is 4"),
        ({"x": X, "y": Y + 0.5}, "y must hold whole numbers"),
        ({"x": X, "y": Y.astype(object)}, "y must be a plain array"),
        ({"x": X[..., 0], "y": Y}, r"x must be numbers \(N, T, I\)"),
        ({"features": X}, "no array called x"),
        ({"x": X}, "has no labels"),
        ({"x": X, "y": Y + 2}, "only the labels 2, 3, but the training data has 0, 1"),
        ({"x": X[..., :1], "y": Y}, "x has 1 features, but the training data has 2"),
    ],
)
def test_bad_arrays(arrays, message):
    np.savez("good.npz", x=X, y=Y)
    np.savez("bad.npz", **arrays)
    with pytest.raises(ValueError, match=f"bad.npz.* {message}"):
        Arrays("good.npz", "bad.npz").val_dataloader()


def first_batch(source):
    return next(iter(source.val_dataloader()))


def test_xor():
    x, targets, _, _ = first_batch(SequentialXor())
    assert torch.equal(targets[1::3], x[::3] ^ x[1::3])
    assert torch.equal(targets[:-1], x[1:])


def test_reber_strings_follow_the_grammar_and_have_its_entropy():
    grammar, lengths = re.compile(r"B(TS*X(S|X(T*VPX)*T*V(V|PS))|P(T*VPX)*T*V(V|PS))E"), []
    for batch in Reber().val_dataloader():
        for row, length in zip(batch.targets.T.tolist(), batch.lengths.tolist(), strict=True):
            assert grammar.fullmatch("B" + "".join(Reber.LETTERS[i] for i in row[:length]))
            lengths.append(length)
    assert (1 - 1 / np.mean(lengths)) * math.log(2) == pytest.approx(0.5941, abs=0.002)


def test_temporal_order():
    x, targets, _, _ = first_batch(TemporalOrder(50))
    places = (x.T < 2).nonzero()[:, 1].view(-1, 2)
    assert (places.amin(0).tolist(), places.amax(0).tolist()) == ([5, 20], [10, 25])
    assert torch.equal((x.T.gather(1, places) * torch.tensor([2, 1])).sum(1), targets)


def test_copy_memory():
    x, targets, _, _ = first_batch(CopyMemory(100))
    assert len(x) == 120
    assert torch.equal(targets[110:], x[:10])
    assert not targets[:110].any()
    assert x[10:, 0].nonzero().tolist() == [[99]]


def test_delayed_decision():
    x, targets, lengths, _ = first_batch(DelayedDecision())
    assert (x.sum(0).argmax(1) == targets).float().mean() > 0.98
    assert not x[20:].any()
    assert (lengths.min(), lengths.max()) == (50, 80)
