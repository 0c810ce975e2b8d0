"""The scalars that are logged."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np

from lightning_gradguard.evidence.histograms import evenly
from lightning_gradguard.evidence.numerics import FROZEN
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.reporting.report import PREFIX

ERRORS = f"{PREFIX}/errors"
MAX_CURVES = 256
_VERDICTS = {"passed": 1.0, "inconclusive": 0.0, "failed": -1.0}


def model_points(window: Window) -> dict[str, float]:
    """Curves of the whole model get a point per window."""
    if not len(window.norms):
        return {}
    values = {f"{PREFIX}/total_grad_norm": math.hypot(*np.maximum(window.norms[-1], 0).tolist())}
    ratios = window.update_ratios[np.isfinite(window.update_ratios)].tolist()
    if ratios:
        values[f"{PREFIX}/median_update_ratio"] = statistics.median(ratios)
    return values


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
                values[f"{PREFIX}/update_ratio/{name}"] = ratios[index]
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
