"""Keeps the heat map of one fit in a fixed number of columns, which widen as it goes on."""

from __future__ import annotations

import time

import numpy as np

from lightning_gradguard.dashboard import cells, records
from lightning_gradguard.evidence.numerics import FROZEN
from lightning_gradguard.evidence.window import Window

_COLUMNS = records.PAGES * records.PAGE_COLUMNS


class HeatMap:
    def __init__(self) -> None:
        self._began = time.time_ns()
        self._names: list[str] = []
        self._cells = np.zeros((_COLUMNS, len(cells.MEASURES), 0), np.uint8)
        self._first: int | None = None
        self._width = 1
        self._revision = 0

    def add(self, window: Window) -> dict[str, bytes]:
        """Take in a window, and return the records that it changed, by tag."""
        if not window.norms.size:
            return {}
        if self._first is None:
            self._first = int(window.steps[0])
        first, last, revision = self._first, int(window.steps[-1]), self._revision
        self._make_room(list(window.parameters.names), last - first)
        columns, fresh = self._summarise(window, (window.steps - first) // self._width)
        self._cells[columns] = np.maximum(self._cells[columns], fresh)

        stamp = {"began": self._began, "revision": self._revision}
        changed, begin, end = {}, int(columns[0]), int(columns[-1]) + 1
        if self._revision != revision:
            layout = {**stamp, "first": first, "width": self._width, "names": self._names}
            changed, begin = {records.layout_tag(first): records.pack(layout)}, 0
        for page in range(begin // records.PAGE_COLUMNS, (end - 1) // records.PAGE_COLUMNS + 1):
            body = self._cells[page * records.PAGE_COLUMNS : min(end, (page + 1) * records.PAGE_COLUMNS)]
            changed[records.page_tag(first, page)] = records.pack({**stamp, "last": last}, body.tobytes())
        return changed

    def _make_room(self, names: list[str], steps: int) -> None:
        if names != self._names:
            self._cells, self._names = cells.realigned(self._cells, self._names, names), names
            self._revision += 1
        while steps // self._width >= _COLUMNS:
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
        columns, starts = np.unique(columns, return_index=True)
        norms = np.maximum.reduceat(norms, starts)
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
        return columns, cells.grouped(fresh)
