"""Puts the heat map together from the last record of each tag."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_gradguard.dashboard import cells, records

MAX_COLUMNS = 512


@dataclass
class History:
    """The heat map of a run.

    Attributes:
        names: The parameters in model order.
        starts: The first step of each column, which lasts until the next begins.
        last: The last step.
    """

    names: list[str]
    starts: NDArray[np.int64]
    last: int
    cells: cells.Cells


def assemble(latest: Mapping[str, bytes]) -> History | None:
    """Join the fits that wrote to one run. From its first step on, a later fit replaces the earlier ones."""
    tags = [tag for tag in latest if tag.startswith(records.MAP_TAGS) and tag.removeprefix(records.MAP_TAGS).isdigit()]
    history = None
    for layout in sorted((records.unpack(latest[tag])[0] for tag in tags), key=lambda layout: layout["began"]):
        part = _one_fit(layout, latest)
        if part is not None:
            history = part if history is None else _thinned(_joined(history, part))
    return history


def _one_fit(layout: Mapping[str, Any], latest: Mapping[str, bytes]) -> History | None:
    shape = (-1, len(cells.MEASURES), cells.row_count(len(layout["names"])))
    pages, columns, last = [], [], layout["first"]
    for page in range(records.PAGES):
        record = latest.get(records.page_tag(layout["first"], page))
        if record is None:
            continue
        header, body = records.unpack(record)
        # Pages from before the columns were last widened stay behind.
        if (header["began"], header["revision"]) == (layout["began"], layout["revision"]):
            pages.append(np.frombuffer(body, np.uint8).reshape(shape))
            columns.append(page * records.PAGE_COLUMNS + np.arange(len(pages[-1])))
            last = max(last, header["last"])
    if not pages:
        return None
    grid, starts = np.concatenate(pages), layout["first"] + np.concatenate(columns) * layout["width"]
    read = grid[:, 0].any(axis=1)
    return History(layout["names"], starts[read], last, grid[read]) if read.any() else None


def _joined(earlier: History, later: History) -> History:
    kept = earlier.starts < later.starts[0]
    grid = np.concatenate([cells.realigned(earlier.cells[kept], earlier.names, later.names), later.cells])
    return History(later.names, np.concatenate([earlier.starts[kept], later.starts]), later.last, grid)


def _thinned(history: History) -> History:
    if len(history.starts) <= MAX_COLUMNS:
        return history
    # Powers of two, so that thinning again after the next fit merges whole columns.
    width = 2 ** math.ceil(math.log2((history.last - history.starts[0] + 1) / MAX_COLUMNS))
    _, firsts = np.unique((history.starts - history.starts[0]) // width, return_index=True)
    return History(history.names, history.starts[firsts], history.last, np.maximum.reduceat(history.cells, firsts))
