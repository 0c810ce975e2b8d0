"""The scalars that are logged."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from lightning_gradguard.evidence.histograms import evenly
from lightning_gradguard.evidence.numerics import FROZEN
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.reporting.report import PREFIX

ERRORS = f"{PREFIX}/errors"
MEDIAN_RATIO = f"{PREFIX}/median_update_ratio"
MAX_CURVES = 256
_RATIO = f"{PREFIX}/update_ratio/"
_VERDICTS = {"passed": 1.0, "inconclusive": 0.0, "failed": -1.0}


def model_points(window: Window) -> dict[str, float]:
    """Curves of the whole model get a point per window."""
    if not len(window.norms):
        return {}
    values = {f"{PREFIX}/total_grad_norm": math.hypot(*np.maximum(window.norms[-1], 0).tolist())}
    ratios = window.update_ratios[np.isfinite(window.update_ratios)].tolist()
    if ratios:
        values[MEDIAN_RATIO] = statistics.median(ratios)
    return values


def by_step(window: Window, values: Mapping[str, float]) -> dict[int, dict[str, float]]:
    """A window's points under the steps at which they were measured, in order. The window's end is always there."""
    end = int(window.steps[-1]) if len(window.steps) else window.step
    measured = np.flatnonzero(np.isfinite(window.update_ratios) & np.isfinite(window.update_steps))
    steps = window.update_steps[measured].astype(int).tolist()
    step_of = {MEDIAN_RATIO: statistics.median_low(steps)} if steps else {}
    if any(tag.startswith(_RATIO) for tag in values):
        names = window.parameters.names
        step_of |= {_RATIO + names[at]: step for at, step in zip(measured.tolist(), steps, strict=True)}
    points: dict[int, dict[str, float]] = {end: {}}
    for tag, value in values.items():
        points.setdefault(step_of.get(tag, end), {})[tag] = value
    return dict(sorted(points.items()))


class Curves:
    """The curves whose number grows with the model, and is therefore capped.

    Attributes:
        remarks: What the caps left out, by kind of curve.
    """

    def __init__(self) -> None:
        self.remarks: dict[str, str] = {}
        self._probed: set[str] = set()

    def parameter_points(self, window: Window) -> dict[str, float]:
        norms, ratios = window.norms[-1].tolist(), window.update_ratios.tolist()
        trainable = np.flatnonzero(window.norms[-1] != FROZEN)
        if len(trainable) > MAX_CURVES:
            self.remarks["parameters"] = (
                f"curves are capped at {MAX_CURVES} of {len(trainable)} parameters, evenly spaced"
            )
        values = {}
        for index in evenly(trainable, MAX_CURVES).tolist():
            name = window.parameters.names[index]
            if not norms[index] < 0:
                values[f"{PREFIX}/grad_norm/{name}"] = norms[index]
            if math.isfinite(ratios[index]):
                values[_RATIO + name] = ratios[index]
        return values

    def probe_points(self, probes: Sequence[ProbeResult]) -> dict[str, float]:
        values = {}
        for probe in probes:
            if probe.subject in self._probed or len(self._probed) < MAX_CURVES:
                self._probed.add(probe.subject)
                values[f"{PREFIX}/probe/{probe.subject}"] = _VERDICTS[probe.verdict]
            else:
                self.remarks["probes"] = f"curves are capped at the first {MAX_CURVES} probed subjects"
        return values
