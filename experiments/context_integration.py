"""Context-dependent integration, after Mante, Sussillo, Shenoy and Newsome (2013), with `scan`.

A network sees two noisy streams of evidence, motion and colour, and a cue says which to report.
Their model solves this with a line of slow points in each context, along which only the cued
stream moves the state, although both streams enter alike.
"""

import math
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from experiments import timing
from rnn_layer import analysis, scan

STREAMS = "motion", "colour"
ALPHA = 0.2  # dt / τ
STRONGEST, EVIDENCE_NOISE, UNIT_NOISE = 0.25, 0.7, 0.05


class Network(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.recurrent = nn.Linear(units, units)
        self.input, self.readout = nn.Linear(4, units, bias=False), nn.Linear(units, 1)
        self.start = nn.Parameter(torch.zeros(2, units))  # one for each context

    def step(self, v: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """τ dv/dt = -v + W tanh(v) + B u + c + noise"""
        v = v + ALPHA * (-v + self.recurrent(torch.tanh(v)) + self.input(u))
        v = v + UNIT_NOISE * math.sqrt(ALPHA) * torch.randn_like(v)
        return v, v

    def forward(self, u: Tensor) -> Tensor:
        return scan(self.step, u[0, :, 2:] @ self.start, u)[1]

    def choice(self, v: Tensor) -> Tensor:
        return self.readout(torch.tanh(v))[..., 0]


def trials(steps: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs (T, B, 4), each trial's context, and its two coherences."""
    contexts, coherences = torch.randint(2, (rows,)), STRONGEST * (2 * torch.rand(rows, 2) - 1)
    evidence = coherences + EVIDENCE_NOISE * torch.randn(steps, rows, 2)
    return (
        torch.cat([evidence, torch.eye(2)[contexts].expand(steps, -1, -1)], 2),
        contexts,
        coherences,
    )


def train(network: Network, steps: int, updates: int) -> None:
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
    for _ in range(updates):
        u, contexts, coherences = trials(steps, 128)
        wanted = coherences.gather(1, contexts[:, None])[:, 0].sign()
        choices = network.choice(network(u)[[0, -1]])  # undecided at first, and right at the end
        optimiser.zero_grad()
        (choices[0].square() + (choices[1] - wanted).square()).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()


class Line(NamedTuple):
    """The slow points of one context."""

    points: Tensor
    straightness: float  # the share of their variance along one axis
    slowest: float  # the two largest moduli of the Jacobian's eigenvalues, as medians
    second: float
    selected: Tensor  # how far a pulse of each stream moves the state along the line


def slow_points(network: Network, context: int, visited: Tensor) -> Line:
    still = torch.cat([torch.zeros(2), torch.eye(2)[context]])
    # Two steps only: a long search would slide along the line to its ends.
    points = analysis.fixed_points(
        network.step, still, visited, tolerance=1e-2, merge_distance=0.15, iterations=2
    ).states
    values, right = torch.linalg.eig(
        analysis.jacobians(network.step, still.expand(len(points), 4), points)
    )
    moduli, order = values.abs().sort(descending=True)
    selection = torch.linalg.inv(right)[torch.arange(len(points)), order[:, 0]].real  # left vectors
    variances = torch.linalg.svdvals(points - points.mean(0)).square()
    selected = (selection @ (ALPHA * network.input.weight[:, :2].double())).abs().mean(0)
    slowest, second = moduli[:, :2].median(0).values.tolist()
    return Line(points.float(), (variances[0] / variances.sum()).item(), slowest, second, selected)


@torch.no_grad()
def report(network: Network, steps: int) -> Figure:
    u, contexts, coherences = trials(steps, 4000)
    states, cued = network(u), coherences.gather(1, contexts[:, None])[:, 0]
    ideal = u[..., :2].sum(0).gather(1, contexts[:, None])[:, 0]
    right = [
        ((each > 0) == (cued > 0)).float().mean() for each in (network.choice(states[-1]), ideal)
    ]
    print("Right on {:.1%} of new trials; a perfect integrator, on {:.1%}".format(*right))

    figure, table = Figure((10, 4), layout="constrained"), []
    for context, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        own = states[:, contexts == context]
        line = slow_points(network, context, own[steps // 4 :].flatten(0, 1)[::97][:300])
        table.append([STREAMS[context], len(line.points), *line[1:4], *line.selected.tolist()])
        # The line's own direction, and the part of the other stream's input that is across it
        centre = line.points.mean(0)
        along = torch.linalg.svd(line.points - centre).Vh[0]
        along *= (along @ network.readout.weight[0]).sign()
        across = network.input.weight[:, 1 - context]
        plane = torch.stack(
            [along, nn.functional.normalize(across - (across @ along) * along, dim=0)], 1
        )
        signs = coherences[contexts == context].sign()
        for cued_sign in -1, 1:
            for other_sign, style in (-1, "--"), (1, "-"):
                chosen = (signs[:, context] == cued_sign) & (signs[:, 1 - context] == other_sign)
                label = f"cued {cued_sign:+}, other {other_sign:+}"
                path = (own[:, chosen].mean(1) - centre) @ plane
                axes.plot(*path.T, style, color=f"C{int(cued_sign > 0)}", label=label)
        axes.plot(*((line.points - centre) @ plane).T, "x", color="black", label="slow points")
        axes.set(title=f"Report the {STREAMS[context]}", xlabel="along the line of slow points")
        axes.set_ylabel(f"along the {STREAMS[1 - context]} input")
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="outside right center")
    pulses = [f"moved by {stream}" for stream in STREAMS]
    timing.print_table(
        ["context", "slow points", "on one axis", "slowest mode", "next", *pulses], table
    )
    return figure


def study(units: int = 100, steps: int = 75, updates: int = 3000) -> Figure:
    torch.manual_seed(0)
    network = Network(units)
    train(network, steps, updates)
    return report(network, steps)


if __name__ == "__main__":
    plot = timing.options(__doc__, "context_integration.png").parse_args().plot
    timing.save(study(), plot)
