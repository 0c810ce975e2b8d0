"""What the course of a loss says, apart from any model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

FLAT_AFTER = 120
_START = 10
_THIRD = FLAT_AFTER // 3
_MANY_BATCHES = 8
_SAME = 1e-6


@dataclass
class LossHistory:
    """A summary of bounded size.

    Attributes:
        total: How many finite values there have been.
        count: How many are kept in their place: one for a step, or two if it accumulates many batches.
        first: The first ten steps' values.
        recent: The latest.
        halved: Whether the latest step gave two.
        repeats: How many of the latest are equal, to six digits.
        repeats_since: The step of the first of those.
        lowest: The lowest mean of ten consecutive values.
        highest: The highest such mean.
        learned: The level has at some time clearly left the starting one.
    """

    total: int = 0
    count: int = 0
    first: list[float] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    halved: bool = False
    repeats: int = 0
    repeats_since: int = 0
    repeated: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf
    learned: bool = False

    def extend(self, steps: Sequence[int], values: Sequence[float]) -> None:
        by_step: dict[int, list[float]] = {}
        for step, value in zip(steps, values, strict=True):
            if not math.isfinite(value):
                self.repeats = 0
                continue
            if not self.repeats or abs(value - self.repeated) > _SAME * abs(self.repeated):
                self.repeats, self.repeats_since, self.repeated = 0, step, value
            self.repeats += 1
            self.total += 1
            by_step.setdefault(step, []).append(value)
        parts: list[list[float]] = []
        for group in by_step.values():
            # So much data for each step shows a trend sooner, and each step takes long.
            self.halved = len(group) >= _MANY_BATCHES
            parts += [group[::2], group[1::2]] if self.halved else [group]
        for value in map(_mean, parts):
            self.count += 1
            self.recent.append(value)
            if self.count <= _START:
                self.first.append(value)
            if self.count % _START == 0:
                level = sum(self.recent[-_START:]) / _START
                self.lowest, self.highest = min(self.lowest, level), max(self.highest, level)
        del self.recent[:-FLAT_AFTER]
        if self.count >= FLAT_AFTER and not self.learned:
            self.learned = _differ(self.first, self.recent[-_THIRD:], share=0.05, errors=2.5, always=0.15)

    @property
    def recent_steps(self) -> int:
        return len(self.recent) // (1 + self.halved)

    @property
    def level(self) -> float:
        return _mean(self.recent[-_THIRD:])

    @property
    def uncertainty(self) -> float:
        """The standard error of ``level``."""
        return _standard_error(self.recent[-_THIRD:])

    @property
    def stalled(self) -> bool:
        """Whether the latest values show no trend. Significance alone would not do: a collapse creeps very steadily."""
        middle, last = self.recent[-2 * _THIRD : -_THIRD], self.recent[-_THIRD:]
        return self.count >= FLAT_AFTER and not _differ(middle, last, share=0.005, errors=3)

    @property
    def at_rest(self) -> bool:
        """Like ``stalled``, but a little earlier and less strict: in time to gather evidence."""
        middle, last = self.recent[-2 * _THIRD : -_THIRD], self.recent[-_THIRD:]
        return self.count >= FLAT_AFTER - 2 * _START and not _differ(middle, last, share=0.02, errors=3)

    def falls(self, share: float, errors: float) -> bool:
        """Whether the latest values, taken all together, go down: learning too slow for ``stalled`` to see."""
        values = np.array(self.recent)
        ramp = np.linspace(-0.5, 0.5, len(values))
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            drop = -(ramp @ values) / (ramp @ ramp)
            error = np.std(values + drop * ramp) / np.sqrt(ramp @ ramp)
            return bool(drop > errors * error and drop > share * abs(values.mean()))

    @property
    def has_risen(self) -> bool:
        """Whether it is clearly above where it began, and has never been clearly below."""
        start = _mean(self.first)
        return self.learned and self.level > start and self.lowest > start - 0.05 * abs(start)

    @property
    def changes_sign(self) -> bool:
        return min(self.recent) < 0 < max(self.recent)

    def keeps_progress(self, value: float, either_way: bool) -> bool:
        """Whether a value is well away from the start, and near the best level so far.

        Args:
            value: The value.
            either_way: A rise is progress too, as for an accuracy.
        """
        start = self.first[0] if self.repeats + _START > self.total else _mean(self.first)
        best = min(self.lowest, value)
        if either_way and max(self.highest, value) - start > start - best:
            best = max(self.highest, value)
        gain = abs(best - start) if either_way else start - best
        return gain > 0.05 * abs(start) and abs(value - best) < gain / 2


def _differ(before: list[float], after: list[float], share: float, errors: float, always: float = math.inf) -> bool:
    change, size = abs(_mean(after) - _mean(before)), abs(_mean(before))
    noise = math.hypot(_standard_error(before), _standard_error(after))
    return (change > share * size and change > errors * noise) or change > always * size


# On so few values, numpy's own overhead would be most of the cost.
def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def _standard_error(values: list[float]) -> float:
    return math.dist(values, [_mean(values)] * len(values)) / len(values) if values else math.nan
