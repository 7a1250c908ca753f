import math

import pytest
import torch
from torch.testing import assert_close

from rnn_layer import RNN, ElmanNetwork, analysis
from tests import oracle

pytestmark = pytest.mark.usefixtures("float64")


def system(weight, nonlinearity="tanh", leak=1.0):
    weight = torch.as_tensor(weight)
    rnn = RNN(len(weight), len(weight), nonlinearity=nonlinearity, bias=False, leak=leak)
    rnn.load_state_dict({"weight_ih_l0": torch.eye(len(weight)), "weight_hh_l0": weight})
    return rnn


def test_spectral_radius():
    rotation, shear, broken = (
        [[0, -0.7], [0.7, 0]],
        [[0.5, 100], [0, -0.9]],
        [[torch.nan, 0], [0, 1]],
    )
    oracle.near(
        analysis.spectral_radius(torch.tensor([rotation, shear, broken])), [0.7, 0.9, torch.nan]
    )


@pytest.mark.parametrize("nonlinearity", oracle.ACTIVATIONS)
def test_jacobians(nonlinearity):
    net, ids, h = (
        ElmanNetwork(3, 4, 2, nonlinearity, leak=torch.rand(4)),
        torch.tensor([[2]]),
        torch.randn(1, 4),
    )
    expected = torch.autograd.functional.jacobian(
        lambda h: oracle.elman(net, ids, ids % 2, h)[1], h
    )
    assert_close(analysis.jacobians(net, ids[0], h), expected[:, :, 0])


def test_lyapunov_exponents_of_a_linear_system_are_its_log_eigenvalues():
    rnn = system([[0.2, 1.0, 0.0], [0.0, 1.2, 3.0], [0.0, 0.0, -0.2]], "identity", leak=0.5)
    exponents = analysis.lyapunov_exponents(rnn, torch.zeros(300, 1, 3), warmup=100)
    oracle.near(exponents, [math.log(1.1), math.log(0.6), math.log(0.4)])


def test_lyapunov_exponent_of_the_tent_map_is_the_log_of_its_slope():
    # With s = h_0 - h_1, one step takes s to 1.7 min(s, 1 - s).
    rnn, x = system([[1.7, -1.7], [3.4, -3.4]], "relu"), torch.tensor([0, -1.7]).expand(500, 1, 2)
    exponent = analysis.lyapunov_exponents(rnn, x, torch.tensor([[0.3, 0.0]]), count=1, warmup=10)
    oracle.near(exponent, math.log(1.7), 0.01)


@pytest.mark.parametrize("leak", [1.0, 0.01])
def test_two_bistable_units_have_nine_fixed_points(leak):
    found = analysis.fixed_points(
        system(2 * torch.eye(2), leak=leak), torch.zeros(2), torch.rand(300, 2) * 2 - 1
    )
    root = 0.957504  # of tanh(2 h) = h
    points = {
        tuple(round(v, 6) for v in h): s
        for h, s in zip(found.states.tolist(), found.stable.tolist(), strict=True)
    }
    assert len(found.states) == 9
    assert points == {(a, b): a * b != 0 for a in (-root, 0, root) for b in (-root, 0, root)}


def test_a_drifting_system_has_no_fixed_point():
    assert analysis.fixed_points(
        system([[1.0]], "identity"), torch.ones(1), torch.randn(5, 1)
    ).states.shape == (0, 1)
