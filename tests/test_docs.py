"""Run the examples in the docs and in the docstrings, and follow the docs' links."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import rnn_layer
from tests import oracle

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [
    "rnn_layer.analysis",
    "rnn_layer.functional",
    "rnn_layer.kernels",
    "rnn_layer.scanning",
    "rnn_layer.tracing",
    *(module.name for module in pkgutil.iter_modules(rnn_layer.nn.__path__, "rnn_layer.nn.")),
]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_on_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page, "exec"), {})


def test_examples_in_docstrings():
    names = vars(rnn_layer) | {"torch": torch, "nn": torch.nn}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=names) for name in MODULES]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 25


def test_every_public_name_is_in_an_example():
    code = "\n".join(example for page in PAGES for example in examples(page))
    for module in rnn_layer, rnn_layer.functional, rnn_layer.analysis:
        assert [
            name
            for name in module.__all__
            if name != "FixedPoints" and not re.search(rf"{name}[(.]", code)
        ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_textbook_function_passes_gradcheck_and_is_the_library(backend, float64):
    names = {}
    exec(examples(ROOT / "docs/derivation.md")[0], names)
    net, targets = rnn_layer.ElmanNetwork(3, 5, 4, reduction="sum"), torch.randint(4, (7,))
    leaves, y = [torch.randn(7, 3, requires_grad=True), *net.parameters()], torch.eye(4)[targets]

    def textbook(x, *weights):
        return names["Elman"].apply(x, y, *weights)

    assert torch.autograd.gradcheck(textbook, leaves)
    ours, _ = net(leaves[0][:, None], targets[:, None])
    oracle.assert_same_values_and_gradients([ours], [textbook(*leaves)], leaves)


def test_the_worked_example():
    page = (ROOT / "docs/derivation.md").read_text("utf-8")
    table = [
        [float(cell) for cell in row.split("|")]
        for row in re.findall(r"^\| [12] \|(.*)\|$", page, re.M)
    ]
    net = rnn_layer.ElmanNetwork(1, 1, 2, reduction="sum")
    torch.nn.utils.vector_to_parameters(torch.tensor([1, 0.5, 0, 1, -1, 0, 0]), net.parameters())
    x = torch.tensor([[[1.0]], [[0.0]]], requires_grad=True)
    with rnn_layer.trace(net) as seen:
        net(x, torch.tensor([[0], [1]]))[0].backward()
    a, total, delta = seen.states.flatten(), seen.state_grads.flatten(), x.grad.flatten()
    y_hat = net(x)[0].softmax(-1)[:, 0, 0]
    own = 2 * (y_hat - torch.tensor([1, 0]))
    oracle.near(
        torch.stack([a.atanh(), a, y_hat, own, total - own, total, 1 - a * a, delta], 1),
        table,
        5e-4,
    )
