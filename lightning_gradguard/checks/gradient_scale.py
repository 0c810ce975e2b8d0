"""Gradients that vanish or explode."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.exploding import EXPLODING, Explosions
from lightning_gradguard.checks.vanishing import VANISHING, Vanishing
from lightning_gradguard.common.settings import positive_int
from lightning_gradguard.observe.observations import Backward, Run, Window
from lightning_gradguard.signals import Signal


class GradientScale(Check):
    """Reports gradients that vanish beside those of other layers, or explode beside the run's own past.

    A small gradient that the optimizer makes up for, and a large one that is clipped, are not reported.

    Args:
        patience: For how many batches a gradient must be vanishingly small.

    Raises:
        ValueError: If ``patience`` is not a whole number of at least 1.

    Example::

        from lightning import Trainer
        from lightning_gradguard import GradientScale

        trainer = Trainer(callbacks=[GradientScale()])
    """

    codes = (VANISHING, EXPLODING)

    def __init__(self, *, patience: int = 60) -> None:
        self.patience = positive_int("patience", patience)

    @override
    def start(self, run: Run) -> None:
        self._vanishing, self._explosions = Vanishing(self.patience), Explosions()
        run.alarming_norm = self._explosions.limit
        self._batches = 0

    @override
    def after_backward(self, backward: Backward) -> tuple[()]:
        self._explosions.notice(backward)
        return ()

    @override
    def sleeps_until(self) -> float:
        return math.inf

    @override
    def examine(self, window: Window) -> Iterator[Signal]:
        if len(window.norms):
            self._batches += int(window.spans.sum())
            yield from self._explosions.examine(window)
            window.run.alarming_norm = self._explosions.limit
            yield from self._vanishing.examine(window)

    @override
    def progress(self) -> tuple[int, int]:
        return self._batches, self.patience

    @override
    def memory(self) -> dict[str, Any]:
        return {"vanishing": self._vanishing.memory(), "exploding": self._explosions.memory(), "batches": self._batches}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._vanishing.recall(memory["vanishing"])
        self._explosions.recall(memory["exploding"])
        self._batches = int(memory["batches"])
