"""Reads the gradients, and keeps one row of norms for each step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lightning_gradguard.observe import buckets
from lightning_gradguard.observe.numerics import Norms, correct_underflows, gradient_norms
from lightning_gradguard.observe.observations import FROZEN, Floats, Run, Sample
from lightning_gradguard.observe.parameters import Parameters, realign
from lightning_gradguard.observe.schedule import Schedule
from lightning_gradguard.observe.unregistered import find_unregistered
from lightning_gradguard.observe.weights import Movement, Moves
from lightning_gradguard.signals import Histogram

_MAX_SEARCH_INTERVAL = 500


class Readings:
    """What has been read since the last window.

    Attributes:
        parameters: The table that the rows are aligned with. It is brought up to date once a window.
        row: The present batch's norms, once they are read; the largest, after several backward passes.
        rows: The step, span and norms of each earlier batch.
        loss_scale: The scaler's factor at the last reading, if there is one.
        moves: How the weights have changed, once that is measured.
        samples: Pieces of sharded gradients, which are counted when the ranks next meet.
    """

    def __init__(self, run: Run, schedule: Schedule) -> None:
        self.parameters = Parameters(run.module)
        self.row: Floats | None = None
        self.rows: list[tuple[int, int, Floats]] = []
        self.loss_scale: float | None = None
        self.moves: Moves | None = None
        self.samples: list[Sample] = []
        self._run, self._schedule = run, schedule
        self._movement = Movement()
        self._unregistered: dict[str, Tensor] = {}
        self._next_search = 1
        self._underflows = False

    def read(self, loss_scale: Tensor | None) -> Norms:
        closing = self._schedule.closing
        if closing and self.row is None:
            self._refresh_parameters()
            # Taken here, these are the weights that the forward pass used, whatever overwrote them before it.
            self.moves = self._movement.measure(self.parameters)
        norms = gradient_norms(self.parameters.tensors, loss_scale)
        # A second read is spent on zeros once a window, and more often only if that found some to be false.
        if closing or self._underflows:
            self._underflows = correct_underflows(self.parameters.tensors, norms)
        self.loss_scale = None if loss_scale is None else norms.scale
        self.row = norms.each if self.row is None else np.maximum(self.row, norms.each)
        return norms

    def keep_row(self) -> None:
        if self.row is not None:
            self.rows.append((self._schedule.step, self._schedule.span, self.row))
            self.row = None

    def clear(self) -> None:
        self.rows, self.moves, self.samples = [], None, []

    def histograms(self, indices: Sequence[int]) -> list[Histogram]:
        named = ((self.parameters.names[index], self.parameters.tensors[index].grad) for index in indices)
        gradients = {name: gradient for name, gradient in named if gradient is not None}
        pieces = self._run.world_size if self._run.sharded else 1
        samples = buckets.samples(gradients, self._schedule.step, self.loss_scale or 1.0, pieces)
        if pieces == 1:
            return [histogram for _, histogram in buckets.merged(samples)]
        self.samples += samples
        return []

    def _refresh_parameters(self) -> None:
        batches = self._schedule.batches
        # Sharding keeps tensors of its own beside the parameters.
        if batches >= self._next_search and not self._run.sharded:
            self._next_search = min(2 * batches, batches + _MAX_SEARCH_INTERVAL)
            self._unregistered = find_unregistered(self._run.module)
        old, new = self.parameters, Parameters(self._run.module, self._unregistered)
        if not new.same_as(old):
            self.rows = [(step, span, realign(row, old.names, new.names, FROZEN)) for step, span, row in self.rows]
            self.parameters = new
