"""How far back does a gradient reach, for each activation and spectral radius?"""

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from experiments import timing
from rnn_layer import RNN, trace

STEPS, ROWS, UNITS = 150, 32, 128
RADII = 0.8, 1.0, 1.2, 1.5, 2.0
ACTIVATIONS = "identity", "tanh", "relu", "sigmoid", "softplus"


def gradient_by_lag(nonlinearity: str, radius: float) -> torch.Tensor:
    """The norm of dL/dh, 0, 1, 2, ... steps before a loss on the last step, as a share."""
    torch.manual_seed(0)
    rnn = RNN(8, UNITS, nonlinearity=nonlinearity, dtype=torch.float64)
    torch.nn.init.orthogonal_(rnn.weight_hh_l0, gain=radius)
    with trace(rnn) as seen:
        output, _ = rnn(torch.randn(STEPS, ROWS, 8, dtype=torch.float64))
        output[-1].backward(torch.randn_like(output[-1]))
    norms = seen.state_grads[0].norm(dim=2).mean(1).flip(0)
    return norms / norms[0]


def main() -> None:
    path = timing.options(__doc__, "gradient_flow.png").parse_args().plot
    figure, table = Figure((11, 3.2), layout="constrained"), []
    panels = figure.subplots(1, len(ACTIVATIONS), sharey=True)
    for axes, nonlinearity in zip(panels, ACTIVATIONS, strict=True):
        curves = [gradient_by_lag(nonlinearity, radius) for radius in RADII]
        for i, curve in enumerate(curves):
            axes.semilogy(curve, label=RADII[i], color=colormaps["viridis"](i / len(RADII)))
        axes.set(title=nonlinearity, xlabel="steps back", ylim=(1e-12, 1e12))
        table.append([nonlinearity, *(f"{curve[100]:.0e}" for curve in curves)])
    panels[0].set_ylabel("norm of dL/dh, relative to the last step")
    figure.legend(
        *axes.get_legend_handles_labels(),
        title="spectral radius",
        loc="outside right center",
        frameon=False,
    )
    timing.print_table(["left 100 steps back, at radius", *map(str, RADII)], table)
    timing.save(figure, path)


if __name__ == "__main__":
    main()
