import os
import sys

import pytest

from rnn_layer.training import cli

TEXT = (
    "the quick brown fox jumps over the lazy dog, déjà vu.\nthen the dog wakes and the fox runs.\n"
    * 40
)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")


@pytest.fixture
def loopback():
    """The environment for processes that talk to each other."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": interface}


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `rnn-layer` in this process, and return what it printed. Strings are split at spaces."""

    def run(*arguments):
        words = [
            word for each in arguments for word in (each.split() if isinstance(each, str) else each)
        ]
        monkeypatch.setattr(sys, "argv", ["rnn-layer", *map(str, words)])
        capsys.readouterr()
        cli.main()
        return capsys.readouterr().out

    return run
