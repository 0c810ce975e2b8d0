"""One byte for each cell of the heat map. Arrays of cells have the axes (column, measure, row).

The codes are ordered so that the maximum summarises a stretch of steps: one NaN shows, and "no gradient" means never.
static/palette.js reads the same codes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[np.uint8]

MEASURES = ("gradient", "update")
UNMEASURED, FROZEN, NO_GRADIENT, ZERO, SMALLEST, LARGEST, NOT_FINITE = 0, 1, 2, 3, 4, 254, 255
LOWEST_EXPONENT = -23
CODES_PER_DECADE = 8
MAX_ROWS = 1024

# Code by code, the values at which the next one begins. NaN sorts after infinity.
_STEPS = 10.0 ** (LOWEST_EXPONENT + (np.arange(LARGEST - SMALLEST) + 0.5) / CODES_PER_DECADE)
_EDGES = np.array([np.finfo(float).tiny, *_STEPS, np.inf])
_BY_CONCERN = np.array([UNMEASURED, FROZEN, *range(SMALLEST, NOT_FINITE), ZERO, NO_GRADIENT, NOT_FINITE], np.uint8)
_CONCERN = np.argsort(_BY_CONCERN).astype(np.uint8)


def encode(sizes: NDArray[np.float64]) -> Cells:
    """The codes of sizes that are not negative."""
    return (_EDGES.searchsorted(sizes, side="right") + ZERO).astype(np.uint8)


def group_size(parameters: int) -> int:
    """How many neighbouring parameters share a row."""
    return max(1, math.ceil(parameters / MAX_ROWS))


def row_count(parameters: int) -> int:
    return math.ceil(parameters / group_size(parameters))


def grouped(cells: Cells) -> Cells:
    """From one row per parameter to one per group, in which no healthy neighbour can hide a fault."""
    size = group_size(cells.shape[-1])
    if size == 1:
        return cells
    return _BY_CONCERN[np.maximum.reduceat(_CONCERN[cells], np.arange(0, cells.shape[-1], size), axis=-1)]


def realigned(cells: Cells, old: Sequence[str], new: Sequence[str]) -> Cells:
    """Carry rows over to another list of parameters, by name."""
    size = group_size(len(old))
    rows = {name: index // size for index, name in enumerate(old)}
    padded = np.concatenate([cells, np.full((*cells.shape[:-1], 1), UNMEASURED, np.uint8)], axis=-1)
    return padded[..., [rows.get(name, -1) for name in new[:: group_size(len(new))]]]
