"""The scalars that are logged."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lightning_gradguard.cadence import Cadence, evenly
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.observe.observations import FROZEN, Window
from lightning_gradguard.reporting.report import PREFIX

MAX_PARAMETERS = 256
_PER_PARAMETER_INTERVAL = 100
_VERDICTS = {"passed": 1.0, "inconclusive": 0.0, "failed": -1.0}


class Curves:
    """Whole-model curves get a point per window, per-parameter curves fewer."""

    def __init__(self) -> None:
        self._cadence = Cadence(_PER_PARAMETER_INTERVAL)

    def points(self, window: Window) -> dict[str, float]:
        if not len(window.norms):
            return {}
        norms, ratios = window.norms[-1], window.update_ratios
        with np.errstate(over="ignore"):
            values = {f"{PREFIX}/total_grad_norm": float(np.linalg.norm(norms[~(norms < 0)]))}
        if np.isfinite(ratios).any():
            values[f"{PREFIX}/median_update_ratio"] = float(np.median(ratios[np.isfinite(ratios)]))
        if self._cadence.due(window.step + 1):
            for index in evenly(np.flatnonzero(norms != FROZEN), MAX_PARAMETERS):
                name = window.parameters.names[index]
                if not norms[index] < 0:
                    values[f"{PREFIX}/grad_norm/{name}"] = float(norms[index])
                if np.isfinite(ratios[index]):
                    values[f"{PREFIX}/update_ratio/{name}"] = float(ratios[index])
        return values


def probe_curves(probes: Sequence[ProbeResult]) -> dict[str, float]:
    return {f"{PREFIX}/probe/{probe.subject}": _VERDICTS[probe.verdict] for probe in probes}
