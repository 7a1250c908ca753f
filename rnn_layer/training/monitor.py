"""Backpropagation through time, made visible in TensorBoard."""

import contextlib
import importlib
import importlib.util
import math
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnn_layer import RNN, analysis, checks
from rnn_layer.nn.recurrent import Recurrent
from rnn_layer.tracing import LayerRecord, ScanRecord, Trace, watch
from rnn_layer.training import figures, measurements

HISTOGRAM_VALUES = 1 << 13
HISTOGRAM_LIMIT = 1e19  # TensorBoard's bins end soon after
MOST_HISTORY = 512
FIRST_FIGURES_AFTER = 30  # seconds
FIGURE_TIME_SHARE = 0.01

# Each flavour of Lightning accepts only its own Callback.
_FLAVOURS = [
    "pytorch_lightning",
    *(["lightning.pytorch"] if importlib.util.find_spec("lightning") else []),
]
_Callback: Any = type(
    "_Callback", tuple(importlib.import_module(name).Callback for name in _FLAVOURS), {}
)


def tensorboard_writers(trainer: Any) -> list[Any]:
    if not trainer.is_global_zero:
        return []
    return [
        logger.experiment
        for logger in trainer.loggers
        if type(logger.experiment).__name__ == "SummaryWriter"
    ]


def _directions(name: str, layer: Recurrent) -> list[tuple[str, str]]:
    """For each layer and direction, its tag and a pattern for the names of its parameters."""
    if not isinstance(layer, RNN):
        return [(f"bptt/{name}", "weight_[ih]h|bias_h")]
    suffixes = [names[0].removeprefix("weight_ih_") for names in layer._all_weights]
    return [(f"bptt/{name}/{suffix}", rf"_{suffix}(?!\d|_reverse)") for suffix in suffixes]


class _Snapshot(NamedTuple):
    """What the figures of one layer and direction are drawn from."""

    step: int
    norms: np.ndarray | None
    reach: np.ndarray
    horizon: int
    weight_hh: Tensor | None


class BPTTMonitor(_Callback):
    """Log where gradients vanish or explode, for each `RNN`, `ElmanNetwork` and `scan` in a model.

    It changes no weight and draws no random number from torch's generator.

    Args:
        every_n_steps: Optimiser steps between measurements; 0 turns the monitor off. Figures are
            drawn as often as 1% of the training time allows, and when training ends.
    """

    def __init__(self, every_n_steps: int = 250) -> None:
        if every_n_steps != 0:
            checks.require_positive_int("every_n_steps", every_n_steps)
        self.every_n_steps = every_n_steps
        self._tracing = contextlib.ExitStack()
        self._traces: dict[str, tuple[Recurrent, Trace]] = {}
        self._scans: Trace | None = None  # only during a step that is measured
        self._scalars: dict[str, float] = {}
        self._undrawn: dict[str, _Snapshot] = {}
        self._history: dict[str, list[tuple[int, np.ndarray]]] = {}

    def on_train_start(self, trainer: Any, module: Any) -> None:
        watching = self.every_n_steps and trainer.is_global_zero and trainer.loggers
        self._due = self._next_due(trainer.global_step) if watching else math.inf
        self._figures_due = time.monotonic() + FIRST_FIGURES_AFTER

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.global_step < self._due:
            return
        self._step, scaler = trainer.global_step, getattr(trainer.precision_plugin, "scaler", None)
        self._loss_scale = 1.0 if scaler is None else scaler.get_scale()
        for name, layer in module.named_modules():
            if isinstance(layer, Recurrent):
                self._traces[name] = layer, self._tracing.enter_context(watch(layer, True))
        self._scans = self._tracing.enter_context(watch(None, True))

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._scans is None:
            return
        # Lightning has unscaled the gradients, unless the optimiser does that itself.
        scale = self._loss_scale if getattr(optimizer, "_step_supports_amp_scaling", False) else 1
        groups = {"bptt": list(module.parameters())}
        for name, (layer, _) in self._traces.items():
            for tag, pattern in _directions(name, layer):
                groups[tag] = [p for key, p in layer.named_parameters() if re.search(pattern, key)]
        for tag, parameters in groups.items():
            if norms := [
                measurements.norms(p.grad.flatten()).item()
                for p in parameters
                if p.grad is not None
            ]:
                self._scalars[f"{tag}/gradient_norm_before_clipping"] = math.hypot(*norms) / scale

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if self._scans is not None and trainer.global_step > self._step:
            self._measure(trainer)
            self._due = self._next_due(trainer.global_step)
            if time.monotonic() > self._figures_due:
                self._draw(trainer)
        if self._scans is not None:
            self._stop_tracing()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._stop_tracing()
        self._draw(trainer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def _next_due(self, step: int) -> int:
        """The first multiple of the interval from `step` on."""
        return step + -step % self.every_n_steps

    def _stop_tracing(self) -> None:
        self._tracing.close()
        self._traces.clear()
        self._scans = None

    def _records(self) -> Iterator[tuple[str, LayerRecord | ScanRecord]]:
        for name, (layer, seen) in self._traces.items():
            for index, (record, *_) in seen.call.records.items() if seen.call else ():
                yield _directions(name, layer)[index][0], record
        for name, record in self._scans.scans.items() if self._scans else ():
            if record.has_rows:
                yield f"bptt/scan/{name}", record

    @torch.no_grad()
    def _measure(self, trainer: Any) -> None:
        scalars, step = self._scalars, self._step
        for tag, record in self._records():
            if not record.real().any():
                continue
            shown, weight_hh = {"states": record.real_rows(record.states)}, None
            if isinstance(record, LayerRecord):
                weight_hh = record.layer.weight_hh
                shown |= {"weight_ih": record.layer.weight_ih, "weight_hh": weight_hh}  # type: ignore[dict-item]
                scalars[f"{tag}/spectral_radius"] = analysis.spectral_radius(
                    weight_hh.float(), exact=False
                ).item()
                scalars[f"{tag}/saturated_share"], scalars[f"{tag}/dead_share"] = (
                    measurements.saturation(record)
                )
            scalars[f"{tag}/non_finite_values"] = sum(
                log_histogram(tensorboard_writers(trainer), f"{tag}/{name}", values, step)
                for name, values in shown.items()
            )
            norms, reach = measurements.gradient_norms(record), measurements.reach(record)
            if norms is not None:
                norms = norms / self._loss_scale
                scalars[f"{tag}/state_gradient_norm"] = (
                    norms[record.real().any(1).cpu()].mean().item()
                )
            if reach is None:
                continue
            horizon = measurements.horizon(reach, figures.HORIZON_SHARE)
            scalars[f"{tag}/memory_horizon"] = (
                math.nan if reach[:horizon].isnan().any() else horizon
            )
            history = self._history.setdefault(tag, [])
            if len(history) == MOST_HISTORY:
                del history[1::2]
            history.append((step, reach.numpy()))
            along_time = None if norms is None else norms.numpy()
            self._undrawn[tag] = _Snapshot(step, along_time, reach.numpy(), horizon, weight_hh)
        for logger in trainer.loggers:
            logger.log_metrics(dict(scalars), step)
        scalars.clear()

    def _draw(self, trainer: Any) -> None:
        start, writers = time.monotonic(), tensorboard_writers(trainer)
        for tag, (step, norms, reach, horizon, weight_hh) in (
            self._undrawn.items() if writers else ()
        ):
            images = {
                "reach": figures.reach(reach, horizon),
                "reach_over_training": figures.reach_over_training(self._history[tag]),
            }
            if weight_hh is not None:
                eigenvalues = analysis.outer_eigenvalues(weight_hh).numpy()
                images["eigenvalues"] = figures.eigenvalues(eigenvalues, len(weight_hh))
            if norms is not None:
                images["gradient_along_time"] = figures.gradient_along_time(norms)
            for writer in writers:
                for name, image in images.items():
                    writer.add_image(f"{tag}/{name}", image, step, dataformats="HWC")
                writer.flush()
        self._undrawn.clear()
        self._figures_due = start + (time.monotonic() - start) / FIGURE_TIME_SHARE


def log_histogram(writers: list[Any], tag: str, values: Tensor, step: int) -> int:
    """Log a sample of the finite values, and return how many values are not finite."""
    values = values.detach().flatten()
    broken = 0 if values.sum().isfinite() else int((~values.isfinite()).sum())
    values = values[values.isfinite()] if broken else values
    if len(values) > HISTOGRAM_VALUES:
        values = values[
            torch.from_numpy(np.random.default_rng(0).integers(len(values), size=HISTOGRAM_VALUES))
        ]
    for writer in writers if len(values) else ():
        writer.add_histogram(
            tag, values.cpu().double().clamp(-HISTOGRAM_LIMIT, HISTOGRAM_LIMIT).numpy(), step
        )
    return broken
