import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rnn_layer import analysis
from rnn_layer.training import Arrays, Conllu, SequenceModel, Text, generate
from rnn_layer.training.networks import recurrent_weights
from rnn_layer.training.objectives import Labels
from rnn_layer.training.vocabulary import Vocabulary
from tests.training.runs import (
    SMALL_TEXT,
    TAGGED,
    checkpoint,
    events,
    printed_figures,
    scalars,
    trainer,
    weights,
)

DEEP = (
    "--model.hidden_size 48 --model.num_layers 2 --model.tie_weights true --model.dropout "
    "0.05 --model.weight_dropout 0.05"
)
CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


def onnx_session(command):
    command(f"export --ckpt_path {checkpoint()} --output model.onnx")
    assert str(Path(__file__).parents[2]).encode() not in Path("model.onnx").read_bytes()
    session = onnxruntime.InferenceSession("model.onnx")
    return session, {
        key: json.loads(value)
        for key, value in session.get_modelmeta().custom_metadata_map.items()
        if "." not in key
    }


@pytest.mark.parametrize("options", ["", DEEP, "--model.leak 0.7 --model.learn_leak true"])
def test_text_from_fit_to_export(command, options):
    command("fit", SMALL_TEXT, options, "--trainer.max_steps 500 --model.learning_rate 0.02")
    loss, perplexity, accuracy = (
        scalars(f"val/{name}")[-1] for name in ("loss", "perplexity", "accuracy")
    )
    assert loss < 0.3 < scalars("train/loss")[0]
    assert perplexity == pytest.approx(np.exp(loss))
    assert accuracy > 0.9
    assert "sample/text_summary" in events().Tags()["tensors"]
    assert_close(weights(name="best"), weights())
    assert printed_figures(command(f"validate --ckpt_path {checkpoint()}"))["val/loss"] == loss
    assert "test/loss" in command(f"test --ckpt_path {checkpoint()} --data.test_path text.txt")

    Path("text.txt").unlink()
    sample = f"sample --ckpt_path {checkpoint()} --length 12", ["--prompt", "the quick br"]
    assert (
        command(*sample, "--temperature 0")
        == command(*sample, "--top_k 1")
        == "the quick brown fox jump\n"
    )
    hot = [command(*sample, f"--temperature 3 --seed {seed}") for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2]
    Path("new.txt").write_text("the quick")
    command(f"predict --ckpt_path {checkpoint()} --data.path new.txt")
    assert Path("predictions.tsv").read_text().split("\n")[4:] == [*"uick ", ""]

    model = SequenceModel.load_from_checkpoint(checkpoint()).eval()
    session, metadata = onnx_session(command)
    ids = torch.tensor([[metadata["vocabulary"].index(letter)] for letter in "lazy dog"])
    _, state = model(ids)
    results = session.run(None, {"x": ids.numpy(), "state": state.detach().numpy()})
    assert_close(
        tuple(map(torch.from_numpy, results)), model(ids, None, state), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("options", ["", "--model.bidirectional true"])
def test_arrays_from_fit_to_export(command, options):
    generator = np.random.default_rng(0)
    labels, lengths = generator.choice(["low", "$high$"], 90), generator.integers(2, 7, 90)
    x = (100 + generator.normal(size=(90, 6, 2)) + 5 * (labels != "low")[:, None, None]).astype(
        np.float32
    )
    np.savez("train.npz", x=x[:60], y=labels[:60], lengths=lengths[:60])
    np.savez("new.npz", x=x[60:], lengths=lengths[60:])
    command(
        "fit --data Arrays --data.path train.npz --data.batch_size 8 --model.hidden_size 8 "
        "--trainer.max_epochs 12",
        options,
    )
    assert "val/confusion" in events().Tags()["images"]
    Path("train.npz").unlink()
    command(f"predict --ckpt_path {checkpoint()} --data.path new.npz --output out.tsv")
    assert Path("out.tsv").read_text().split() == labels[60:].tolist()
    session, metadata = onnx_session(command)
    (logits,) = session.run(None, {"x": x[60:].transpose(1, 0, 2), "lengths": lengths[60:]})
    assert [metadata["labels"][i] for i in logits.argmax(1)] == labels[60:].tolist()


@pytest.mark.parametrize("spelling", [False, True])
def test_tagging_from_fit_to_export(command, spelling):
    Path("a.conllu").write_text(TAGGED, "utf-8")
    command(
        "fit --data Conllu --data.path a.conllu --model.hidden_size 16 --model.bidirectional "
        f"true --trainer.max_steps 80 --data.spelling {spelling}"
    )
    command(f"predict --ckpt_path {checkpoint()} --data.path a.conllu --data.batch_size 4")
    assert (
        Path("predictions.tsv").read_text()
        == "DET\tNOUN\tVERB\nDET\tADJ\tNOUN\tVERB\tPUNCT\nVERB\n" * 10
    )
    source = Conllu("a.conllu", spelling=spelling)
    batch, (session, _) = next(iter(source.predict_dataloader())), onnx_session(command)
    (logits,) = session.run(None, {"x": batch.x.numpy(), "lengths": batch.lengths.numpy()})
    assert_close(
        torch.from_numpy(logits),
        SequenceModel.load_from_checkpoint(checkpoint()).eval()(batch.x, batch.lengths)[0],
    )


def test_no_file_trains_on_the_python_reference(command):
    printed = command(
        "fit --trainer.max_steps 3 --trainer.limit_val_batches 1 --trainer.precision bf16-mixed"
    )
    assert str(checkpoint()) in printed
    assert {"(", "_"} < set(SequenceModel.load_from_checkpoint(checkpoint()).task.labels)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_config_trains(command, config):
    Path("a.conllu").write_text(TAGGED, "utf-8")
    np.savez("a.npz", x=np.ones((20, 3, 2)), y=np.arange(20) % 2)
    Path("words.txt").write_text(Path("text.txt").read_text("utf-8") * 3, "utf-8")
    path = {
        "ewt": "a.conllu",
        "japanese_vowels": "a.npz",
        "ptb": "words.txt",
        "shakespeare": "text.txt",
    }.get(config.stem)
    limits = "--trainer.max_steps 2 --trainer.limit_val_batches 1 --monitor.every_n_steps 0"
    command("fit", ["--config", config], f"--data.path {path}" if path else "", limits)
    assert np.isfinite(scalars("val/loss")[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit --data Text --data.path missing.txt", "missing.txt does not exist"),
        ("fit --data.path empty.txt", "empty.txt is empty"),
        ("fit --data.path short.txt", "short.txt is too short"),
        ("fit --data.path binary", "binary does not look like text"),
        ("fit --data.path .", "is a folder"),
        ("fit --data Arrays", "give --data.path"),
        ("fit --data Arrays --data.path text.txt", "not an .npz"),
        ("fit --data.window 0", "window must be greater than zero"),
        ("fit --model.bidirectional true", "would see its targets"),
        ("fit --data Reber --model.bidirectional true", "would see its targets"),
        ("fit --data CopyMemory --model.tie_weights true", "tie_weights needs"),
        ("fit --model.leak 2", "leak 2.0 is out of range"),
        ("test", "give --ckpt_path"),
        ("sample --ckpt_path missing.ckpt", "missing.ckpt"),
        ("sample --ckpt_path text.txt", "text.txt is damaged, or is not a checkpoint"),
        ("export --ckpt_path text.txt --output text.txt", "would overwrite an input"),
    ],
)
def test_one_line_errors(command, arguments, message):
    Path("empty.txt").touch()
    Path("short.txt").write_text("too short")
    Path("binary").write_bytes(np.random.default_rng(0).bytes(5000))
    with pytest.raises(SystemExit, match=f"^rnn-layer: error: [^\n]*{message}[^\n]*$"):
        command(arguments)


def test_refusals_with_a_checkpoint(command):
    command("fit --data SequentialXor --model.hidden_size 4 --model.leak 0.5 --trainer.max_steps 1")
    newer = torch.load(checkpoint(), weights_only=True)
    newer["rnn_layer"]["format"] += 1
    torch.save(newer, "newer.ckpt")
    for arguments, message in [
        (f"sample --ckpt_path {checkpoint()}", "only a model trained on Text"),
        (f"fit --ckpt_path {checkpoint()} --model.hidden_size 5", "hidden_size cannot change"),
        (f"test --ckpt_path {checkpoint()} --data Reber", "trained on SequentialXor"),
        ("test --ckpt_path newer.ckpt", "upgrade rnn-layer"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command(arguments)


def test_validation_loss_is_a_mean_over_tokens():
    np.savez("a.npz", x=np.zeros((2, 9), int), y=np.array([[0] * 9, [1] * 9]), lengths=[1, 9])
    data, model = Arrays("a.npz", "a.npz", batch_size=1), SequenceModel(4)
    model.build(replace(data.task, objective=Labels(Vocabulary([0, 1, 2]), "each step")))
    torch.nn.init.zeros_(model.network.weight_out)
    model.network.bias_out.data = torch.tensor(
        [-1, -3, np.log(1 - np.exp(-1) - np.exp(-3))]
    ).float()
    assert trainer().validate(model, data, verbose=False)[0]["val/loss"] == pytest.approx(2.8)


@pytest.mark.parametrize(
    ("kind", "radius"), [("orthogonal", None), ("identity", 0.5), ("uniform", 1.3)]
)
def test_initialisations(kind, radius):
    model = SequenceModel(12, 2, recurrent_init=kind, spectral_radius=radius)
    model.build(Text("text.txt").task)
    stack = torch.stack(list(recurrent_weights(model).values()))
    assert_close(analysis.spectral_radius(stack), torch.full((2,), radius or 1.0))
    if kind != "uniform":
        assert_close(stack @ stack.mT, (radius or 1) ** 2 * torch.eye(12).expand(2, 12, 12))


@pytest.mark.parametrize("top_k", [None, 3])
def test_samples_follow_the_tempered_softmax(top_k):
    model = SequenceModel(4, leak=0.5)
    model.build(Text("text.txt").task)
    torch.nn.init.zeros_(model.network.weight_out)
    logits = torch.nn.init.normal_(model.network.bias_out).detach()[1:] / 0.7
    expected = logits.masked_fill(
        logits < logits.topk(top_k or len(logits)).values[-1], -torch.inf
    ).softmax(0)
    sample = generate(model, length=20_000, temperature=0.7, top_k=top_k, seed=0)
    ids = torch.from_numpy(model.task.inputs.encode(sample)).long()
    assert_close(
        F.one_hot(ids, len(logits) + 1).float().mean(0), F.pad(expected, (1, 0)), rtol=0, atol=0.012
    )
