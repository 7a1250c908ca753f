import math

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from tensorboard.plugin_util import markdown_to_safe_html
from torch.testing import assert_close
from torch.utils.tensorboard import SummaryWriter

from rnn_layer import RNN, ElmanNetwork, analysis, scan, trace, use_backend
from rnn_layer.tracing import watch
from rnn_layer.training import BPTTMonitor, measurements
from rnn_layer.training.monitor import log_histogram
from rnn_layer.training.reports import literally
from tests.training import runs
from tests.training.runs import SMALL_TEXT, events, scalars, weights


def fading(rate=0.9, **options):
    """A linear layer whose state shrinks by `rate` at each step."""
    rnn = RNN(2, 4, nonlinearity="identity", bidirectional=True, **options)
    for weight in rnn.weight_hh_l0, rnn.weight_hh_l0_reverse:
        weight.data = rate * torch.eye(4)
    return rnn


def fit(rnn, flavour=pytorch_lightning, x=None, **options):
    class Users(flavour.LightningModule):
        def __init__(self):
            super().__init__()
            self.rnn, self.unused = rnn, RNN(1, 1)

        def training_step(self, x):
            return self.rnn(x, lengths=[60, 0, 50])[1].sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    x = torch.randn(60, 3, 2) if x is None else x
    logger = flavour.loggers.TensorBoardLogger("runs")
    runs.trainer(
        flavour,
        max_steps=5,
        logger=logger,
        callbacks=[BPTTMonitor(2)],
        log_every_n_steps=1,
        **options,
    ).fit(Users(), iter([x] * 20))


@pytest.mark.parametrize("flavour", [pytorch_lightning, lightning.pytorch])
def test_known_answers_in_a_users_module(flavour):
    fit(fading(), flavour)
    logged = events()
    for tag in "bptt/rnn/l0", "bptt/rnn/l0_reverse":
        assert [event.step for event in logged.Scalars(f"{tag}/memory_horizon")] == [0, 2, 4]
        assert scalars(f"{tag}/memory_horizon") == [math.ceil(math.log(0.01, 0.9))] * 3
        assert scalars(f"{tag}/spectral_radius") == pytest.approx([0.9] * 3, rel=1e-3)
        assert scalars(f"{tag}/saturated_share") == [0] * 3
        for name in "reach", "reach_over_training", "eigenvalues", "gradient_along_time":
            assert f"{tag}/{name}" in logged.Tags()["images"]
        assert {f"{tag}/states", f"{tag}/weight_hh", f"{tag}/weight_ih"} < set(
            logged.Tags()["histograms"]
        )


def test_loss_scale_is_undone_and_clipping_comes_later():
    rnn, x = fading(), torch.randn(60, 3, 2)
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    fit(rnn, x=x)
    fit(
        rnn,
        x=x,
        plugins=[pytorch_lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)],
        gradient_clip_val=0.01,
    )
    norm = torch.nn.utils.get_total_norm(
        torch.autograd.grad(rnn(x, lengths=[60, 0, 50])[1].sum(), list(rnn.parameters()))
    )
    assert scalars("bptt/gradient_norm_before_clipping", 1) == pytest.approx([norm.item()] * 3)
    directions = [
        scalars(f"bptt/rnn/{tag}/gradient_norm_before_clipping", 1)[0]
        for tag in ("l0", "l0_reverse")
    ]
    assert math.hypot(*directions) == pytest.approx(norm.item())
    assert scalars("bptt/rnn/l0/state_gradient_norm", 1) == pytest.approx(
        scalars("bptt/rnn/l0/state_gradient_norm")
    )


@pytest.mark.parametrize("rate", [math.nan, 1e30, 0.0])
def test_survives_broken_weights(rate):
    fit(fading(rate))
    assert (scalars("bptt/rnn/l0/non_finite_values")[0] > 0) == (rate != 0)
    assert "bptt/rnn/l0/eigenvalues" in events().Tags()["images"]


@pytest.mark.parametrize(
    ("value", "dtype", "broken"),
    [(math.nan, torch.float32, 9), (1e30, torch.float32, 0), (1e6, torch.bfloat16, 0)],
)
def test_histograms_of_extreme_values(value, dtype, broken):
    with SummaryWriter(runs.folder()) as writer:
        assert log_histogram([writer], "values", torch.full((9,), value, dtype=dtype), 0) == broken
    assert events().Tags()["histograms"] == ([] if broken else ["values"])


@pytest.mark.parametrize(
    "options", ["", "--model.num_layers 2 --model.dropout 0.2 --data.window 2"]
)
def test_trained_weights_are_bit_identical(command, options):
    for every in 1, 0:
        command(
            "fit",
            SMALL_TEXT,
            options,
            f"--model.noise_std 0.1 --trainer.max_steps 6 --monitor.every_n_steps {every}",
        )
    assert len(scalars("bptt/gradient_norm_before_clipping")) == 6
    assert not any(tag.startswith("bptt") for tag in events(1).Tags()["scalars"])
    assert_close(weights(0), weights(1), rtol=0, atol=0)


def test_saturated_and_dead_units():
    rnn = RNN(1, 4, nonlinearity="relu", bias=False)
    rnn.load_state_dict(
        {"weight_ih_l0": torch.tensor([[1.0], [1], [-1], [0]]), "weight_hh_l0": torch.zeros(4, 4)}
    )
    with trace(rnn) as seen:
        rnn(torch.tensor([1.0, 1, 1, -1, -1]).view(5, 1, 1), lengths=[4])
    assert measurements.saturation(seen.call.records[0][0]) == ((1 + 1 + 3 + 4) / 16, 1 / 4)


@pytest.mark.parametrize(("units", "tolerance"), [(100, 1e-3), (700, 0.02)])
def test_estimated_spectral_radius(units, tolerance):
    for weight in (
        torch.randn(units, units) / units**0.5,
        0.5 * torch.eye(units),
        torch.zeros(units, units),
    ):
        assert analysis.spectral_radius(weight, exact=False).item() == pytest.approx(
            analysis.spectral_radius(weight).item(), rel=tolerance
        )


def test_samples_stay_text():
    html = markdown_to_safe_html(literally("# no\n\n```\n<b>no</b> *no* [no](no)\n```\n![no](no)"))
    assert html == (
        "<pre><code># no\n\n```\n&lt;b&gt;no&lt;/b&gt; *no* [no](no)\n```\n![no](no)\n</code></pre>"
    )


class Own(torch.nn.Module):
    """A user's module, whose state shrinks by 0.9 at each step."""

    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(0.9))

    def forward(self, x, lengths):
        def fading(h, u):
            return (self.rate * h[0] + u, self.rate * h[1]), None

        return None, torch.cat(scan(fading, (x[0], x[0]), x, lengths=lengths)[0], 1)


@pytest.mark.parametrize("name", ["numba", "reference"])
def test_a_users_scan(name):
    with use_backend(name):
        fit(Own())
    assert scalars("bptt/scan/fading/memory_horizon") == [math.ceil(math.log(0.01, 0.9))] * 3
    norms = [
        2 * (0.9 ** (59 - t) + (0.9 ** (49 - t) if t < 50 else 0)) / (1 + (t < 50))
        for t in range(60)
    ]
    assert scalars("bptt/scan/fading/state_gradient_norm") == pytest.approx([sum(norms) / 60] * 3)
    assert {"bptt/scan/fading/gradient_along_time", "bptt/scan/fading/reach"} < set(
        events().Tags()["images"]
    )


def test_a_users_activation():
    rnn = fading()
    rnn.nonlinearity = torch.nn.Hardtanh(-1e-3, 1e-3)
    fit(rnn)
    assert scalars("bptt/rnn/l0/memory_horizon") == [1] * 3
    assert min(scalars("bptt/rnn/l0/saturated_share")) > 0.98


def test_with_segments_it_keeps_no_more_than_one():
    net, ids = ElmanNetwork(4, 5, 4, segment=10), torch.randint(4, (40, 8))
    lengths = [3, 40, 1, 39, 2, 2, 2, 2]
    with trace(net) as whole:
        net(ids, ids, lengths=lengths)[0].backward()
    with watch(net, True) as sampled:
        net(ids, ids, lengths=lengths)[0].backward()
    assert_close(sampled.state_grads, whole.state_grads[:, :, [1, 3]])
    assert len(measurements.reach(sampled.call.records[0][0])) == 40


def test_float64_is_needed_only_on_the_cpu(monkeypatch):
    """Apple's GPUs have none. Here tensors count as off the CPU until `cpu()` has been called."""

    class OnDevice(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.cpu:
                return args[0].as_subclass(torch.Tensor)
            result = super().__torch_function__(function, types, args, kwargs)
            assert not isinstance(result, cls) or result.dtype != torch.float64, function
            return result

    rnn = fading()
    with trace(rnn) as seen:
        rnn(torch.randn(9, 3, 2))[1].sum().backward()
    record = seen.call.records[0][0]
    expected = measurements.gradient_norms(record), measurements.reach(record)
    record.states = record.states.as_subclass(OnDevice)
    record.totals = record.totals.as_subclass(OnDevice)
    monkeypatch.setattr(record, "carried_back", lambda start: record.totals / 2)
    assert_close((measurements.gradient_norms(record), measurements.reach(record)), expected)
    assert (
        analysis.spectral_radius(rnn.weight_hh_l0.detach().as_subclass(OnDevice), exact=False) > 0
    )
    with SummaryWriter(runs.folder()) as writer:
        assert log_histogram([writer], "states", record.states, 0) == 0
