"""The plots that go to TensorBoard. Ticks and margins are set by hand, which draws them faster."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator

HORIZON_SHARE = 0.01
_FLOOR = 1e-30
_STEPS_BACK, _SHARE_LEFT = "steps back from the last step", "share of its norm that is left"


def _axes(title: str, x_label: str, y_label: str) -> Axes:
    axes = Figure((4, 3.1), dpi=130).add_axes((0.22, 0.16, 0.74, 0.73))  # legible on a small card
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.figure.suptitle(title, fontsize=11)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return axes


def _powers_of_ten(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(5, integer=True))
    axis.set_tick_params(labelsize=9)
    axis.set_major_formatter(lambda power, _: f"{10.0**power:.2g}")


def _log(values: np.ndarray) -> np.ndarray:
    """Zero and values that are not finite become gaps."""
    return np.log10(np.where(np.isfinite(values) & (values > _FLOOR), values, np.nan))


def _pixels(axes: Axes) -> np.ndarray:
    canvas = FigureCanvasAgg(axes.figure)  # type: ignore[arg-type]
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def gradient_along_time(norms: np.ndarray) -> np.ndarray:
    axes = _axes("Total gradient dL/dh at each step", "time step", "norm, mean over sequences")
    axes.plot(_log(norms), marker="." if len(norms) < 100 else None)
    _powers_of_ten(axes.yaxis)
    return _pixels(axes)


def reach(shares: np.ndarray, horizon: int) -> np.ndarray:
    found = f"{horizon} steps" if horizon < len(shares) else f"all {horizon} steps"
    axes = _axes(f"The last step's gradient reaches {found}", _STEPS_BACK, _SHARE_LEFT)
    axes.plot(_log(shares))
    axes.axhline(
        np.log10(HORIZON_SHARE), color="grey", linestyle="--", label="1%: the memory horizon"
    )
    axes.legend(loc="lower left", frameon=False)
    _powers_of_ten(axes.yaxis)
    return _pixels(axes)


def reach_over_training(history: Sequence[tuple[int, np.ndarray]]) -> np.ndarray:
    steps, curves = zip(*history, strict=True)
    table = np.full((max(map(len, curves)), len(curves)), np.nan)
    for column, curve in enumerate(curves):
        table[: len(curve), column] = np.log10(np.maximum(curve, _FLOOR))
    axes = _axes("The last step's gradient, over training", "training step", _STEPS_BACK)
    margin = (steps[-1] - steps[0]) / (2 * len(steps) - 2) if steps[-1] > steps[0] else 0.5
    extent = steps[0] - margin, steps[-1] + margin, -0.5, len(table) - 0.5
    image = axes.imshow(
        table,
        origin="lower",
        aspect="auto",
        extent=extent,
        vmin=-6,
        vmax=1,
        interpolation="nearest",
    )
    axes.set_position((0.15, 0.16, 0.59, 0.73))
    bar = axes.figure.colorbar(
        image, axes.figure.add_axes((0.76, 0.16, 0.03, 0.73)), label=_SHARE_LEFT
    )
    _powers_of_ten(bar.ax.yaxis)
    return _pixels(axes)


def eigenvalues(values: np.ndarray, units: int) -> np.ndarray:
    title = "Eigenvalues of W_hh" if len(values) == units else "Outer eigenvalues, estimated,"
    axes = _axes(f"{title} and the unit circle", "real part", "imaginary part")
    axes.add_patch(Circle((0, 0), 1, fill=False, color="grey"))
    axes.plot(values.real, values.imag, ".", markersize=4)
    axes.set_aspect("equal", "datalim")
    return _pixels(axes)


def confusion(counts: np.ndarray, labels: Sequence[Any]) -> np.ndarray:
    axes = _axes("Validation: share of each true label", "predicted label", "true label")
    axes.set_position((0.24, 0.26, 0.58, 0.63))
    image = axes.imshow(
        counts / np.maximum(1, counts.sum(1, keepdims=True)), cmap="Blues", vmin=0, vmax=1
    )
    # ASCII, because the font may lack other letters; no math, because a label is only text.
    names = [
        ascii(str(label))[1:-1][:8] if str(label).strip() else ascii(label) for label in labels
    ]
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=7, parse_math=False)
    axes.set_yticks(range(len(names)), names, fontsize=7, parse_math=False)
    axes.figure.colorbar(image, axes.figure.add_axes((0.82, 0.26, 0.03, 0.63)))
    return _pixels(axes)
