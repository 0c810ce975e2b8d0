"""The norm of each parameter's gradient, step by step."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_gradguard.common.devices import Pending, results
from lightning_gradguard.evidence.numerics import (
    FROZEN,
    Norms,
    correct_underflows,
    gradient_norms,
    gradient_norms_later,
)
from lightning_gradguard.evidence.parameters import Floats, Mask, Parameters, ParameterTable, realign


@dataclass(frozen=True)
class Gradients:
    """The gradients of a window. Arrays have one row per reading and one column per parameter.

    Attributes:
        step: The last step of the window.
        steps: The step of each row.
        spans: How many batches each row stands for; more than one under accumulation or ``every_n_steps``.
        norms: L2 norms before clipping and free of loss scaling, or ``NO_GRADIENT`` or ``FROZEN``. The largest, where
            a batch had several backward passes.
        held: The parameters that some optimizer holds.
        idle: How many batches had no backward pass.
        loss_scale: The scaler's factor, if there is one.
        final: Training has ended.
        averaged: Each gradient is the mean over several ranks, whose graphs may differ.
    """

    step: int
    parameters: Parameters
    steps: NDArray[np.int64]
    spans: Floats
    norms: Floats
    held: Mask
    idle: int = 0
    loss_scale: float | None = None
    final: bool = False
    averaged: bool = False

    @cached_property
    def batches(self) -> int:
        """How many batches the rows stand for."""
        return int(self.spans.sum())

    @cached_property
    def relative_sizes(self) -> Floats:
        """Each gradient's root mean square as a share of its row's largest; NaN where there is no finite one."""
        finite = np.isfinite(self.norms) & (self.norms >= 0)
        sizes = self.parameters.per_element(np.where(finite, self.norms, 0))
        largest = (sizes * self.held).max(axis=1, keepdims=True, initial=0)
        return np.where(finite, sizes / np.where(largest > 0, largest, 1), np.nan)

    @property
    def to_learn(self) -> Mask:
        """The parameters that an optimizer holds; all of them where updates are written by hand."""
        return self.held if self.held.any() else self.parameters.registered

    def extend_streak(self, length: Floats, since: Floats, holds: Mask, breaks: Mask) -> None:
        """Count, in place, the batches in which something has held since it last broke.

        Args:
            length: The count for each parameter.
            since: The step at which each count began.
            holds: Where it held.
            breaks: Where it broke. A row that is in neither mask changes nothing.
        """
        if not holds.any():
            length[breaks.any(axis=0)] = 0
            return
        counted = holds & ~np.logical_or.accumulate(breaks[::-1])[::-1]
        length[breaks.any(axis=0)] = 0
        begins = (length == 0) & counted.any(axis=0)
        since[begins] = self.steps[counted.argmax(axis=0)][begins]
        length += self.spans @ counted


class GradientReader:
    """Keeps one row of norms for each step.

    Attributes:
        row: The present batch's norms, once they are read.
        loss_scale: The scaler's factor at the last reading, if there is one.
        idle: As in ``Gradients``, so far.
        unreadable: The parameters whose gradient has had no norm.
    """

    def __init__(self) -> None:
        self.row: Floats | None = None
        self.loss_scale: float | None = None
        self.idle = 0
        self._rows: list[tuple[int, int, Floats]] = []
        self._underflows = False
        self.unreadable: dict[str, None] = {}
        self._later: list[tuple[Floats, list[int], Pending[Floats]]] = []

    def read(self, table: ParameterTable, loss_scale: Tensor | None, thorough: bool) -> Norms:
        norms = gradient_norms(table.tensors, loss_scale)
        # A second read is spent on zeros once a window, and more often only if that found some to be false.
        if thorough or self._underflows:
            self._underflows = correct_underflows(table.tensors, norms)
        self.loss_scale = None if loss_scale is None else norms.scale
        self.row = norms.each.copy() if self.row is None else np.maximum(self.row, norms.each, out=self.row)
        for index in norms.unreadable:
            self.unreadable[table.names[index]] = None
        return norms

    def read_later(self, table: ParameterTable, indices: list[int]) -> None:
        """Add some norms to the present row when the window ends, so that they cost no wait now."""
        assert self.row is not None
        self._later.append((self.row, indices, gradient_norms_later([table.tensors[index] for index in indices])))

    def unfrozen(self, count: int) -> Mask:
        """The parameters that required a gradient at some reading of this window."""
        rows = np.array([row for _, _, row in self._rows]).reshape(len(self._rows), count)
        return np.asarray((rows != FROZEN).any(axis=0))

    def keep_row(self, step: int, span: int) -> None:
        if self.row is not None:
            self._rows.append((step, span, self.row))
            self.row = None

    def follow(self, old: ParameterTable, new: ParameterTable) -> None:
        self._fill_rows()
        self._rows = [(step, span, realign(row, old.names, new.names, FROZEN)) for step, span, row in self._rows]

    def take(self, step: int, parameters: Parameters, held: Mask, final: bool, averaged: bool) -> Gradients:
        self._fill_rows()
        rows, idle, self._rows, self.idle = self._rows, self.idle, [], 0
        return Gradients(
            step=step,
            parameters=parameters,
            steps=np.array([step for step, _, _ in rows], dtype=np.int64),
            spans=np.array([span for _, span, _ in rows], dtype=np.float64),
            norms=np.array([norms for _, _, norms in rows]).reshape(len(rows), len(parameters)),
            held=held,
            idle=idle,
            loss_scale=self.loss_scale,
            final=final,
            averaged=averaged,
        )

    def _fill_rows(self) -> None:
        later, self._later = self._later, []
        for (row, indices, _), norms in zip(later, results([norms for _, _, norms in later]), strict=True):
            row[indices] = np.maximum(row[indices], norms)
