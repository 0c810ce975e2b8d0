"""One byte for each cell of the heat map. Arrays of cells have the axes (column, measure, row).

The codes are ordered so that the maximum summarises a stretch of steps: one NaN shows, and "no gradient" means never.
static/palette.js reads the same codes.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[np.uint8]

MEASURES = ("gradient", "update")
UNMEASURED, FROZEN, NO_GRADIENT, ZERO, SMALLEST, LARGEST, NOT_FINITE = 0, 1, 2, 3, 4, 254, 255
LOWEST_EXPONENT = -23
CODES_PER_DECADE = 8

# Code by code, the values at which the next one begins. NaN sorts after infinity.
_STEPS = 10.0 ** (LOWEST_EXPONENT + (np.arange(LARGEST - SMALLEST) + 0.5) / CODES_PER_DECADE)
_EDGES = np.array([np.finfo(float).tiny, *_STEPS, np.inf])


def encode(sizes: NDArray[np.float64]) -> Cells:
    """The codes of sizes that are not negative."""
    return (_EDGES.searchsorted(sizes, side="right") + ZERO).astype(np.uint8)


def realigned(cells: Cells, old: Sequence[object], new: Sequence[object]) -> Cells:
    """Carry rows over to another list of rows, by name."""
    rows = {name: index for index, name in enumerate(old)}
    padded = np.concatenate([cells, np.full((*cells.shape[:-1], 1), UNMEASURED, np.uint8)], axis=-1)
    return padded.take([rows.get(name, -1) for name in new], axis=-1)
