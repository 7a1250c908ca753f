"""Steps from public projects, in the kernels, against their own loops in float64."""

import pytest
import torch

from experiments.steps import SPELLINGS, STEPS, Setting
from rnn_layer import scan
from tests import oracle
from tests.scan.compare import assert_same_results, floats

pytestmark = pytest.mark.usefixtures("in_kernels")


def with_the_same_noise(setting, step, init, xs, segment=None, **options):
    """The results of `scan`, and of a loop that is given the numbers that `scan` drew."""

    def drawing(carry, x):
        drawn = []
        setting.noise = lambda like: drawn.append(torch.randn_like(like)) or drawn[-1]
        setting.uniform = lambda like: drawn.append(torch.rand_like(like)) or drawn[-1]
        carry, y = step(carry, x)
        setting.noise = setting.uniform = None
        return carry, (y, drawn)

    def replaying(carry, x):
        rest = iter(x[1])
        setting.noise = setting.uniform = lambda _: next(rest)
        return step(carry, x[0])

    final, (ys, drawn) = scan(drawing, init, xs, segment=segment, **options)
    return (final, ys), oracle.scan(replaying, init, (xs, [d.detach() for d in drawn]), **options)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", STEPS)
def test_step(name, spelling, float64):
    sizes = (
        (6, 7, 7)
        if spelling in ("@", "columns")
        else (5, 1, 9)
        if spelling == "addmm"
        else (4, 3, 37)
    )
    setting = Setting(*sizes, spelling)
    assert_same_results(*with_the_same_noise(setting, *STEPS[name](setting)), setting.learned)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_with_lengths_and_segments(name, reverse, float64):
    setting = Setting(7, 4, 6)
    options = {"lengths": [7, 0, 3, 4], "reverse": reverse, "segment": 3 if reverse else None}
    assert_same_results(
        *with_the_same_noise(setting, *STEPS[name](setting), **options), setting.learned
    )


@pytest.mark.parametrize("name", STEPS)
def test_in_float32(name):
    setting = Setting(6, 5, 21)
    results = with_the_same_noise(setting, *STEPS[name](setting))
    assert_same_results(*results, setting.learned, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", STEPS)
def test_second_derivatives(name, float64):
    setting, seconds = Setting(4, 3, 6), []
    for results in with_the_same_noise(setting, *STEPS[name](setting), lengths=[4, 2, 3]):
        loss = sum(result.sin().sum() for result in floats(results))
        firsts = torch.autograd.grad(loss, setting.learned, create_graph=True)
        seconds.append(torch.autograd.grad(sum(g.square().sum() for g in firsts), setting.learned))
    torch.testing.assert_close(*seconds, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("sizes", [(5, 1, 400), (3, 230, 33)], ids=["units", "rows"])
@pytest.mark.parametrize(
    "name",
    [
        "coupled_oscillators",
        "almost_linear",
        "delayed_feedback",
        "lipschitz",
        "fast_rnn",
        "layer_norm",
    ],
)
def test_threads_share_the_work(name, sizes, count, threads, float64):
    threads(count)
    setting = Setting(*sizes)
    assert_same_results(*with_the_same_noise(setting, *STEPS[name](setting)), setting.learned)
