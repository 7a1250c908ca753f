"""Train a leaky, noisy network under Dale's law to hold a decision, and find its fixed points."""

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils import parametrize

from experiments import timing
from rnn_layer import RNN, SoftmaxHead, analysis
from rnn_layer.training import DelayedDecision

UNITS, EXCITATORY, EPOCHS = 50, 40, 4


class DalesLaw(nn.Module):
    """All of a unit's outgoing weights share a sign. Inhibition is scaled to balance excitation."""

    def __init__(self) -> None:
        super().__init__()
        self.signs = nn.Buffer(
            torch.where(torch.arange(UNITS) < EXCITATORY, 1, -EXCITATORY / (UNITS - EXCITATORY))
        )

    def forward(self, weight: Tensor) -> Tensor:
        return weight.abs() * self.signs


def train(task: DelayedDecision) -> tuple[RNN, SoftmaxHead]:
    rnn, head = RNN(2, UNITS, leak=0.2, noise_std=0.15), SoftmaxHead(UNITS, 2)
    parametrize.register_parametrization(rnn, "weight_hh_l0", DalesLaw())
    parameters, batches = [*rnn.parameters(), *head.parameters()], task.train_dataloader()
    optimiser = torch.optim.Adam(parameters, 2e-3)
    for _ in range(EPOCHS):
        for x, choices, lengths, _ in batches:
            _, h_n = rnn(x, lengths=lengths)  # each trial's state at the end of its own delay
            optimiser.zero_grad()
            head(h_n[0], choices).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimiser.step()
    return rnn, head


@torch.no_grad()
def report(rnn: RNN, head: SoftmaxHead, task: DelayedDecision) -> Figure:
    x, choices, lengths, _ = next(iter(task.test_dataloader()))
    accuracy = (head(rnn(x, lengths=lengths)[1][0]).argmax(1) == choices).float().mean()
    states, _ = rnn(x[:, :40])  # still in training mode, so with its noise
    visited = states.flatten(0, 1)
    found = analysis.fixed_points(rnn, torch.zeros(2), visited[torch.randperm(len(visited))[:500]])
    largest = found.eigenvalues.abs().amax(1).tolist()
    print(f"Accuracy on {len(choices)} new trials: {accuracy:.1%}")
    timing.print_table(
        ["fixed point is stable", "largest modulus of an eigenvalue"],
        zip(found.stable.tolist(), largest, strict=True),
    )

    centre, components = visited.mean(0), torch.pca_lowrank(visited, 6)[2][:, :2]
    figure = Figure((11, 4), layout="constrained")
    weights, plane = figure.subplots(1, 2, width_ratios=(2, 3))
    image = weights.imshow(rnn.weight_hh_l0.numpy(), cmap="RdBu_r", vmin=-0.5, vmax=0.5)
    weights.set(title="Recurrent weights", xlabel="from unit", ylabel="to unit")
    figure.colorbar(image)
    for path, choice in zip(
        ((states - centre) @ components).unbind(1), choices.tolist(), strict=False
    ):
        plane.plot(*path.T, color=f"C{choice}", alpha=0.4, linewidth=0.8)
    for choice, name in enumerate(task.task.labels):
        plane.plot([], color=f"C{choice}", label=f"{name} input stronger")
    for stable, marker, name in (True, "o", "stable"), (False, "X", "unstable"):
        points = (found.states[found.stable == stable].float() - centre) @ components
        plane.plot(*points.T, marker, color="black", markersize=9, label=f"{name} fixed point")
    plane.set(
        title="Trials, and the fixed points of the delay",
        xlabel="principal component 1",
        ylabel="principal component 2",
    )
    plane.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


if __name__ == "__main__":
    plot = timing.options(__doc__, "dale_decision.png").parse_args().plot
    torch.manual_seed(0)
    decision = DelayedDecision()
    timing.save(report(*train(decision), decision), plot)
