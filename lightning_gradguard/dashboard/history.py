"""Puts the heat map and its curves together from the last record of each tag."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_gradguard.dashboard import cells, records, series

MAX_COLUMNS = 512
_FORMAT_1_ROWS, _FORMAT_1_PAGE_COLUMNS = 1024, 16


@dataclass
class History:
    """The heat map of a run.

    Attributes:
        names: The parameters in model order.
        starts: The first step of each column, which lasts until the next begins.
        last: The last step.
        curves: The loss and the learning rates, by name.
        group: How many neighbouring parameters share a row. More than one only in format 1.
    """

    names: list[str]
    starts: NDArray[np.int64]
    last: int
    cells: cells.Cells
    curves: dict[str, series.Points]
    group: int = 1

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return [tuple(self.names[at : at + self.group]) for at in range(0, len(self.names), self.group)]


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
    names, first, page_columns = layout["names"], layout["first"], layout.get("page", _FORMAT_1_PAGE_COLUMNS)
    group = max(1, math.ceil(len(names) / _FORMAT_1_ROWS)) if layout["format"] == 1 else 1
    shape = (len(cells.MEASURES), math.ceil(len(names) / group))
    grid, last = np.zeros((records.COLUMNS, *shape), np.uint8), -1
    curves: dict[str, list[series.Points]] = {}
    for page, begin in enumerate(range(0, records.COLUMNS, page_columns)):
        record = latest.get(records.page_tag(first, page))
        if record is None:
            continue
        header, body = records.unpack(record)
        # Pages from before the columns were last widened stay behind.
        if (header["began"], header["revision"]) != (layout["began"], layout["revision"]):
            continue
        count = header["columns"] if "columns" in header else len(body) // math.prod(shape)
        size = count * math.prod(shape)
        grid[begin : begin + count] = np.frombuffer(body[:size], np.uint8).reshape(count, *shape)
        points = np.frombuffer(body[size:], series.STORED).reshape(-1, len(series.FIELDS))
        for name, length in header.get("curves", {}).items():
            curves.setdefault(name, []).append(points[:length])
            points = points[length:]
        last = max(last, header["last"])
    if last < first:
        return None
    kept = _shown_columns(grid[: (last - first) // layout["width"] + 1])
    whole = {name: np.concatenate(parts) for name, parts in curves.items()}
    return History(names, first + kept * layout["width"], last, grid[kept], whole, group)


def _shown_columns(grid: cells.Cells) -> NDArray[np.int64]:
    """A reading stands until the next. Before the first, and long after the last, the map is blank."""
    read = np.flatnonzero(grid[:, 0].any(axis=1))
    overdue = read[-1:] + np.diff(read).max(initial=1)
    return np.unique(np.concatenate([[0], read, overdue[overdue < len(grid)]]))


def _joined(earlier: History, later: History) -> History:
    begin = later.starts[0]
    kept = earlier.starts < begin
    grid = np.concatenate([cells.realigned(earlier.cells[kept], earlier.rows, later.rows), later.cells])
    curves = {name: series.between(points, 0, begin) for name, points in earlier.curves.items()}
    for name, points in later.curves.items():
        curves[name] = np.concatenate([curves.get(name, points[:0]), points])
    curves = {name: points for name, points in curves.items() if len(points)}
    return replace(later, starts=np.concatenate([earlier.starts[kept], later.starts]), cells=grid, curves=curves)


def _thinned(history: History) -> History:
    if max(map(len, [history.starts, *history.curves.values()])) <= MAX_COLUMNS:
        return history
    # Powers of two, so that thinning again after the next fit merges whole columns.
    first = int(history.starts[0])
    width = 2 ** max(0, math.ceil(math.log2((history.last - first + 1) / MAX_COLUMNS)))
    _, firsts = np.unique((history.starts - first) // width, return_index=True)
    return replace(
        history,
        starts=history.starts[firsts],
        cells=np.maximum.reduceat(history.cells, firsts),
        curves={name: series.merged(points, first, width) for name, points in history.curves.items()},
    )
