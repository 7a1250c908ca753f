"""Run the examples in the docs and in the docstrings, and follow the docs' links."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import rnn_layer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [
    "rnn_layer.analysis",
    "rnn_layer.functional",
    "rnn_layer.kernels",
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
