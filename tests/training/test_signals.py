"""SIGTERM and Ctrl-C save the run, say how to resume it, and give the shell its due status."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from rnn_layer.training import SequenceModel
from tests.training.runs import SMALL_TEXT, checkpoint, weights

RUN = f"fit {SMALL_TEXT} --model.noise_std 0.1 --monitor.every_n_steps 0"
# The command, which at the very end lists the threads that it still has, where the system tells.
PROGRAM = """
import atexit, os, pathlib

@atexit.register
def list_threads():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    pathlib.Path(f"threads_{os.environ['LOCAL_RANK']}").write_text("".join(names))

from rnn_layer.training import cli
cli.main()
"""


@pytest.fixture
def signal_in(monkeypatch):
    """Raise real signals in the middle of the nth call of one of the model's methods."""

    def arrange(method, nth, *numbers):
        original, calls = getattr(SequenceModel, method), []

        def signalling(self, batch, batch_index):
            calls.append(batch_index)
            for number in numbers if len(calls) == nth else ():
                signal.raise_signal(number)
            return original(self, batch, batch_index)

        monkeypatch.setattr(SequenceModel, method, signalling)

    return arrange


def printed_command(message):
    words = shlex.split(message.splitlines()[-1])
    return words[words.index("fit") :]


@pytest.mark.parametrize(
    ("number", "status", "method", "options", "step"),
    [
        (signal.SIGTERM, 143, "training_step", "", 3),
        (signal.SIGINT, 130, "training_step", "--trainer.accumulate_grad_batches 2", 2),
        (signal.SIGTERM, 143, "validation_step", "--trainer.val_check_interval 4", 4),
    ],
)
def test_the_printed_command_resumes_to_the_same_bits(
    command, signal_in, capsys, number, status, method, options, step
):
    root, handler = "my runs; $(odd) 'name'", signal.getsignal(number)
    command(RUN, options, "--trainer.max_steps 9")
    signal_in(method, 3, number)
    with pytest.raises(SystemExit) as stopped:
        command(RUN, options, "--trainer.max_steps 9", ["--trainer.default_root_dir", root])
    message = capsys.readouterr().err
    assert stopped.value.code == status
    assert f"stopped by {number.name} at step {step}" in message
    assert signal.getsignal(number) is handler
    resume = printed_command(message)
    assert torch.load(resume[-1])["global_step"] == step
    command(resume)
    resumed = torch.load(f"{root}/lightning_logs/version_1/checkpoints/last.ckpt")
    assert_close(resumed["state_dict"], weights(), rtol=0, atol=0)


def test_a_second_ctrl_c_does_not_wait(command, signal_in):
    signal_in("training_step", 3, signal.SIGINT, signal.SIGINT)
    with pytest.raises(SystemExit, match="130"):
        command(RUN)
    assert not checkpoint().exists()


def test_a_signal_in_the_last_step_lets_the_run_finish(command, signal_in):
    signal_in("training_step", 3, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        command(RUN, "--trainer.max_steps 3")
    assert torch.load(checkpoint(name="best"))["global_step"] == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_other_commands_do_not_report_success(command, signal_in, number):
    command(RUN, "--trainer.max_steps 1")
    signal_in("validation_step", 1, number)
    with pytest.raises(SystemExit, match=str(128 + number)):
        command(f"validate --ckpt_path {checkpoint()}")


@pytest.mark.skipif(sys.platform == "win32", reason="there, terminate() cannot be caught")
def test_two_processes_of_which_the_first_is_signalled(loopback):
    run = f"{RUN} --trainer.devices 2 --trainer.max_steps 100000 --trainer.val_check_interval 7"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    Path("program.py").write_text(PROGRAM)
    arguments = [sys.executable, "program.py", *run.split()]
    with subprocess.Popen(arguments, env=loopback, **pipes) as process:
        try:
            next(line for line in process.stdout if line.startswith("Step 7 of"))
            process.terminate()
            _, message = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 143, message
    saved = torch.load(printed_command(message)[-1])
    assert f"at step {saved['global_step']}. To resume" in message
    assert len(saved["rnn_layer"]["ranks"]) == 2
    # One that is left aborts its process now and then, with a line below the command to resume.
    assert not any("gloo" in Path(f"threads_{rank}").read_text() for rank in (0, 1))
