"""When the checks that work on a copy of the model take their turn."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_gradguard.observe.observations import Batch, Run
from lightning_gradguard.probing import internals

# Weights that start at zero hide a fault at first, and have moved by now.
_SECOND_LOOK = 100
_LONG_INTERVAL = 1000
_MAX_SHARE = 0.001


class Rounds:
    """Due in one of the first batches, once more a little later, and then at the interval.

    Args:
        first: The batch of the first round, counted from 0.
        every_n_steps: The interval.

    Attributes:
        batches: How many it was asked about.
        affordable: Whether the present round may do all its work. At a long interval, the last that did must be at
            most a thousandth of the CPU time since; whoever sets a short one wants the rounds more than the speed.
        recompiled: Whether a function was compiled in a hooked batch, which the hooks may have caused.
    """

    def __init__(self, first: int, every_n_steps: int) -> None:
        self.batches = 0
        self.recompiled, self.affordable = False, True
        self._opening = (first, _SECOND_LOOK)
        self._every_n_steps, self._thrifty = every_n_steps, every_n_steps >= _LONG_INTERVAL
        self._next_step = 0
        self._began = self._seconds = 0.0

    def due(self, step: int) -> bool:
        """Call once for each batch, from ``sleeps_until`` on."""
        batch, self.batches = self.batches, self.batches + 1
        if batch not in self._opening and (step < self._next_step or batch < self._opening[0]):
            return False
        self._next_step = (step // self._every_n_steps + 1) * self._every_n_steps
        now = time.process_time()
        earned = self._seconds <= _MAX_SHARE * (now - self._began)
        self.affordable = earned or batch in self._opening or not self._thrifty
        if self.affordable:
            self._began, self._seconds = now, 0.0
        return True

    def sleeps_until(self) -> int:
        """The first step on which ``due`` must be called again."""
        return self._next_step if self.batches > _SECOND_LOOK else 0

    @contextmanager
    def charging(self) -> Iterator[None]:
        """Add the block to the cost of the present round."""
        began = time.process_time()
        yield
        self._seconds += time.process_time() - began

    def note_hooks(self, batch: Batch) -> None:
        """Call for a batch that gets hooks. A compiled helper that meets them is compiled anew for each set."""
        before = internals.compilations()

        def compare() -> None:
            self.recompiled |= internals.compilations() > before

        batch.cleanup.callback(compare)

    def obstacle(self, run: Run) -> str:
        """Why modules cannot be watched and copied without changing how the run goes; empty if they can."""
        if run.compiled or self.recompiled:
            return "the model is compiled, and watching its modules would run it uncompiled or compile it again"
        return "the weights are sharded across ranks, and a copy would have to gather them" if run.sharded else ""
