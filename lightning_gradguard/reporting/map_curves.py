"""Keeps the loss and the learning rates of one fit, with a point for each column of the heat map."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from lightning_gradguard.dashboard import series
from lightning_gradguard.evidence.optimizers import OptimizerState
from lightning_gradguard.evidence.window import Window

_MAX_RATES = 6
# Groups can come and go for the whole run.
_MAX_CURVES = 16


class MapCurves:
    def __init__(self) -> None:
        self._points: dict[str, series.Points] = {}

    def add(self, fresh: dict[str, series.Points], first: int, width: int) -> None:
        for name, points in fresh.items():
            if name in self._points:
                self._points[name] = np.concatenate([self._points[name], points])
            elif name == series.LOSS or len(self._points) < _MAX_CURVES:
                self._points[name] = points
        self._points = {name: series.merged(points, first, width) for name, points in self._points.items()}

    def between(self, begin: int, end: int) -> dict[str, series.Points]:
        parts = {name: series.between(points, begin, end) for name, points in self._points.items()}
        return {name: points for name, points in parts.items() if len(points)}


def points_in(window: Window) -> dict[str, series.Points]:
    """A point for each value in the window, by the name of its curve."""
    found = {series.LOSS: series.points_of(window.loss_steps, window.losses)} if len(window.loss_steps) else {}
    for name, rates in _rates(window.optimizers).items():
        if rates:
            found[name] = series.points_of(np.array(list(rates)), np.array(list(rates.values())))
    return found


def _rates(optimizers: Sequence[OptimizerState]) -> dict[str, dict[int, float]]:
    """By step. Of many groups, as under layer-wise decay, only the extremes can be told apart in a picture."""
    if sum(len(optimizer.groups) for optimizer in optimizers) <= _MAX_RATES:
        return dict(_of_each_group(optimizers))
    by_step: dict[int, list[float]] = {}
    for optimizer in optimizers:
        for step, rates in optimizer.used_rates.items():
            by_step.setdefault(step, []).extend(filter(math.isfinite, rates))
    known = [(step, rates) for step, rates in sorted(by_step.items()) if rates]
    return {name: {step: pick(rates) for step, rates in known} for name, pick in (("highest", max), ("lowest", min))}


def _of_each_group(optimizers: Sequence[OptimizerState]) -> Iterator[tuple[str, dict[int, float]]]:
    """The first of a kind has no number, so that it keeps its name when a second one comes."""
    seen = Counter([series.LOSS])
    for optimizer in optimizers:
        seen[optimizer.name] += 1
        name = optimizer.name + f" {seen[optimizer.name]}" * (seen[optimizer.name] > 1)
        for group in range(len(optimizer.groups)):
            used = {step: rates[group] for step, rates in optimizer.used_rates.items() if group < len(rates)}
            known = {step: rate for step, rate in used.items() if math.isfinite(rate)}
            yield name + f" group {group}" * (group > 0), known
