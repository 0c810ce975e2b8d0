"""Keeps the heat map of one fit in a fixed number of columns, which widen as it goes on."""

from __future__ import annotations

import time

import numpy as np

from lightning_gradguard.dashboard import cells, records, series
from lightning_gradguard.evidence.numerics import FROZEN
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.reporting.map_curves import MapCurves, points_in


class HeatMap:
    def __init__(self) -> None:
        self._began = time.time_ns()
        self._names: list[str] = []
        self._cells = np.zeros((records.COLUMNS, len(cells.MEASURES), 0), np.uint8)
        self._curves = MapCurves()
        self._first: int | None = None
        self._width = 1
        self._revision = 0

    def add(self, window: Window) -> dict[str, bytes]:
        """Take in a window, and return the records that it changed, by tag."""
        points = points_in(window)
        steps = np.concatenate([window.steps, *(each[:, series.FIRST] for each in points.values())])
        if not steps.size or not len(window.parameters):
            return {}
        earliest, last, revision = int(steps.min()), int(steps.max()), self._revision
        first = self._first = earliest if self._first is None else self._first
        self._make_room(list(window.parameters.names), last - first)
        self._curves.add(points, first, self._width)
        if window.norms.size:
            columns, fresh = self._summarise(window, (window.steps - first) // self._width)
            self._cells[columns] = np.maximum(self._cells[columns], fresh)

        stamp, size = {"began": self._began, "revision": self._revision}, records.page_columns(len(self._names))
        changed, begin, end = {}, (earliest - first) // self._width, (last - first) // self._width + 1
        if self._revision != revision:
            layout = {**stamp, "first": first, "width": self._width, "page": size, "names": self._names}
            changed, begin = {records.layout_tag(first): records.pack(layout)}, 0
        for page in range(begin // size, (end - 1) // size + 1):
            span = page * size, min(end, (page + 1) * size)
            changed[records.page_tag(first, page)] = self._page({**stamp, "last": last}, first, *span)
        return changed

    def _page(self, header: dict[str, int], first: int, begin: int, end: int) -> bytes:
        """The record of the columns from ``begin`` up to ``end``."""
        curves = self._curves.between(first + begin * self._width, first + end * self._width)
        contents = {"columns": end - begin, "curves": {name: len(points) for name, points in curves.items()}}
        arrays = [self._cells[begin:end], *(points.astype(series.STORED) for points in curves.values())]
        return records.pack({**header, **contents}, b"".join(array.tobytes() for array in arrays))

    def _make_room(self, names: list[str], steps: int) -> None:
        if names != self._names:
            self._cells, self._names = cells.realigned(self._cells, self._names, names), names
            self._revision += 1
        while steps // self._width >= records.COLUMNS:
            pairs = np.maximum(self._cells[0::2], self._cells[1::2])
            self._cells, self._width = np.concatenate([pairs, np.zeros_like(pairs)]), 2 * self._width
            self._revision += 1

    def _summarise(self, window: Window, columns: np.ndarray) -> tuple[np.ndarray, cells.Cells]:
        """The columns that the window touches, and their cells."""
        norms = window.norms
        if window.loss_scale is not None and window.lost_at is None:
            # A scaler overflows now and then by design, which would paint every wide column as NaN.
            finite = np.isfinite(norms).all(axis=1)
            norms, columns = (norms[finite], columns[finite]) if finite.any() else (norms, columns)
        starts = series.starts_of(columns)
        columns, norms = columns[starts], np.maximum.reduceat(norms, starts)
        fresh = np.empty((len(columns), len(cells.MEASURES), norms.shape[1]), np.uint8)
        gradient, update = fresh[:, 0], fresh[:, 1]
        gradient[:] = cells.encode(window.parameters.per_element(norms))
        gradient[norms < 0] = cells.NO_GRADIENT
        gradient[norms == FROZEN] = cells.FROZEN

        # One update is inspected per window, and stands for all its columns.
        ratios = np.where(window.still, 0, window.update_ratios)
        update[:] = np.where(np.isfinite(ratios), cells.encode(ratios), cells.UNMEASURED)
        explained = (update <= cells.ZERO) & ((gradient < cells.ZERO) | (gradient == cells.NOT_FINITE))
        np.copyto(update, gradient, where=explained)
        return columns, fresh
