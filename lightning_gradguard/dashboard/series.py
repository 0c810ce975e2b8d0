"""The curves above the heat map. A point sums up the values of a stretch of steps, so that points can be merged."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]
"""A row for each point, in the order of their steps, with the fields below."""

FIELDS = FIRST, LAST, FINITE, NOT_FINITE, TOTAL, LOW, HIGH = range(7)
STORED = "<f8"
LOSS = "loss"
"""Every other series is a learning rate."""

_MERGES = (np.minimum, np.maximum, np.add, np.add, np.add, np.minimum, np.maximum)


def points_of(steps: NDArray[np.int64], values: NDArray[np.float64]) -> Points:
    finite = np.isfinite(values)
    total, low, high = (np.where(finite, values, neutral) for neutral in (0, np.inf, -np.inf))
    return np.column_stack([steps, steps, finite, ~finite, total, low, high])


def merged(points: Points, first: int, width: int) -> Points:
    """One point for each column, where columns of ``width`` steps begin at step ``first``."""
    starts = starts_of((points[:, FIRST] - first) // width)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.column_stack([merge.reduceat(points[:, field], starts) for field, merge in enumerate(_MERGES)])


def starts_of(columns: NDArray[Any]) -> NDArray[np.intp]:
    """Where each run of equal numbers begins."""
    return np.flatnonzero(columns != np.concatenate([[np.nan], columns[:-1]]))


def between(points: Points, begin: float, end: float) -> Points:
    """Those that begin at step ``begin`` or later, and before ``end``."""
    start, stop = points[:, FIRST].searchsorted([begin, end])
    return points[start:stop]


def plain(points: Points) -> list[dict[str, float | None]]:
    """For JSON, which has no NaN. The mean is None if no value was finite."""
    return [
        {"first": first, "last": last, "count": finite, "notFinite": not_finite}
        | ({"mean": min(max(total / finite, low), high), "low": low, "high": high} if finite else {"mean": None})
        for first, last, finite, not_finite, total, low, high in np.nan_to_num(points).tolist()
    ]
