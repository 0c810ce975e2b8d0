"""Gradient histograms for TensorBoard."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from typing_extensions import override

from lightning_gradguard.cadence import Cadence, evenly
from lightning_gradguard.checks.base import Check
from lightning_gradguard.common.settings import positive_int
from lightning_gradguard.observe.observations import FROZEN, NO_GRADIENT, Backward, Run
from lightning_gradguard.signals import Signal, Symptom


class GradientHistograms(Check):
    """Logs a histogram of each parameter's gradient, unscaled and before clipping.

    Args:
        every_n_steps: The interval. Until it is first reached, histograms are written at steps 0, 10, 20, 40 and so on.
        max_parameters: A model with more parameter tensors gets histograms for this many, evenly spaced.

    Raises:
        ValueError: If an argument is not a whole number of at least 1.

    Example::

        from lightning_gradguard import GradGuard, GradientHistograms

        guard = GradGuard(histograms=GradientHistograms(every_n_steps=100))
    """

    def __init__(self, *, every_n_steps: int = 500, max_parameters: int = 256) -> None:
        self.every_n_steps = positive_int("every_n_steps", every_n_steps)
        self.max_parameters = positive_int("max_parameters", max_parameters)

    @override
    def start(self, run: Run) -> None:
        self._cadence = Cadence(self.every_n_steps)
        self._step = -1
        self._written: set[int] = set()

    @override
    def after_backward(self, backward: Backward) -> Iterable[Signal]:
        step = backward.batch.step
        if step != self._step:
            if not (self._cadence.due(step) and backward.batch.run.takes_histograms):
                return ()
            self._step, self._written = step, set()
        return self._histograms(backward)

    @override
    def sleeps_until(self) -> float:
        return self._cadence.next

    def _histograms(self, backward: Backward) -> Iterator[Signal]:
        trainable = np.flatnonzero(backward.norms != FROZEN)
        # A batch with several backward passes gives each parameter's gradient in one of them.
        chosen = [int(index) for index in evenly(trainable, self.max_parameters) if index not in self._written]
        chosen = [index for index in chosen if backward.norms[index] != NO_GRADIENT]
        self._written.update(chosen)
        yield from backward.histograms(chosen)
        if len(trainable) > self.max_parameters:
            yield Symptom(
                code="check-skipped",
                severity="info",
                message=f"histograms are capped at {self.max_parameters} of {len(trainable)} parameters, evenly spaced",
                subjects=[type(self).__name__],
                hint="raise `GradientHistograms(max_parameters=...)` to see more; every check still covers all of them",
                cause="histogram cap",
            )
