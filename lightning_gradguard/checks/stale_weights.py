"""Parameters that get a gradient but no update."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.ledger import Ledger
from lightning_gradguard.checks.rebuilt_layers import RebuiltLayers
from lightning_gradguard.checks.stale_reasons import CODE, Inquiry
from lightning_gradguard.observe.observations import FROZEN, NO_GRADIENT, Mask, Run, Window
from lightning_gradguard.settings import positive_int
from lightning_gradguard.signals import Recovery, Signal
from lightning_gradguard.tracing.record import Trace

_ERASED_INSPECTIONS = 3
_STUCK_SHARE = 1e-3


class StaleWeights(Check):
    """Reports parameters that get a gradient but do not change, and says why.

    Args:
        patience: For how many batches with a gradient the weights must stand still; twice as many if they once moved.

    Raises:
        ValueError: If ``patience`` is not a whole number of at least 1.

    Example::

        from lightning import Trainer
        from lightning_gradguard import StaleWeights

        trainer = Trainer(callbacks=[StaleWeights()])
    """

    codes = (CODE,)

    def __init__(self, *, patience: int = 30) -> None:
        self.patience = positive_int("patience", patience)

    @override
    def start(self, run: Run) -> None:
        run.request_trace()
        self._ledger = Ledger()
        self._trace: Trace | None = None
        self._rebuilt = RebuiltLayers()
        self._batches = self._idle = 0

    @override
    def examine(self, window: Window) -> Iterator[Signal]:
        self._idle += window.idle
        self._trace = next((trace for trace in reversed(window.traces) if trace.passes), self._trace)
        yield from self._rebuilt.examine(window)
        if not len(window.norms):
            return
        ledger = self._ledger
        ledger.align(window.parameters)
        self._batches += int(window.spans.sum())
        fed = self._fed(window)
        self._count(window, fed)

        # Weight decay moves weights whose gradient was erased, and a rate stuck near zero lets them creep.
        erased, stuck = ledger["erased"] >= _ERASED_INSPECTIONS, _at_stuck_rate(window, 3 * self.patience)
        learning = window.moved & ~ledger.flag("erased") & ~stuck
        recovered = ledger.flag("reported") & (learning | (window.norms == FROZEN).all(axis=0))
        if recovered.any():
            ledger["reported"][recovered] = 0
            yield Recovery(CODE, window.parameters.select(recovered))

        still = (window.still | window.final) & (ledger["waiting"] >= self.patience * (1 + ledger["has_moved"]))
        still &= ledger.flag("proven_still")
        erased &= ledger["erased_batches"] >= self.patience
        due = (still | erased | stuck) & fed.any(axis=0) & ~ledger.flag("reported")
        self._ask_for_trace(window)
        if due.any():
            inquiry = Inquiry(window, ledger, due, self.patience, self._trace)
            yield from inquiry.symptoms()
            ledger["reported"][inquiry.explained] = 1

    @override
    def progress(self) -> tuple[int, int]:
        return self._batches, self.patience

    @override
    def skipped(self) -> str:
        return "no backward pass ran" if self._idle and not self._batches else ""

    @override
    def memory(self) -> dict[str, Any]:
        return {"ledger": self._ledger.memory(), "batches": self._batches}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._ledger.recall(memory["ledger"])
        self._batches = int(memory["batches"])

    def _ask_for_trace(self, window: Window) -> None:
        """Only a trace shows where a gradient is erased, or where weights are overwritten."""
        ledger = self._ledger
        overwritten = window.still & (ledger["update_ratio"] > 0) & ledger.flag("waiting")
        suspect = (ledger["erased"] >= _ERASED_INSPECTIONS - 1) | overwritten
        if (suspect & ~ledger.flag("traced")).any():
            window.run.request_trace(deep=True)
        ledger["traced"] = suspect
        if not suspect.any() and not ledger.flag("proven_still").any() and self._batches > self.patience:
            self._trace = None

    def _fed(self, window: Window) -> Mask:
        """Where a parameter got a gradient. Nothing clears one that no optimizer holds, so there it must be new."""
        norms = np.nan_to_num(window.norms, nan=np.inf, posinf=np.inf)
        changed = norms != np.vstack([self._ledger["last_norm"], norms[:-1]])
        self._ledger["last_norm"] = norms[-1]
        fed: Mask = (norms > 0) & (window.held | changed | ~changed.any(axis=1, keepdims=True))
        return fed

    def _count(self, window: Window, fed: Mask) -> None:
        ledger = self._ledger
        ledger.extend_streak("waiting", window, holds=fed, breaks=np.broadcast_to(window.moved, fed.shape))
        ledger["has_moved"] = ledger.flag("has_moved") | window.moved
        ledger["was_held"] = ledger.flag("was_held") | window.held
        ledger["proven_still"] = (ledger.flag("proven_still") | window.still) & ~window.moved
        inspected = ~np.isnan(window.update_ratios)
        lost = ((window.applied == 0) | (window.applied == NO_GRADIENT)) & fed.all(axis=0)
        ledger["erased"] = np.where(inspected, (ledger["erased"] + 1) * lost, ledger["erased"])
        ledger["erased_batches"] = (ledger["erased_batches"] + window.spans.sum()) * ledger.flag("erased")
        ledger["applied"][inspected] = window.applied[inspected]
        ledger["update_ratio"][inspected] = window.update_ratios[inspected]


def _at_stuck_rate(window: Window, steps: int) -> Mask:
    """Parameters whose warm-up has stayed at a first rate far below the configured one."""
    stuck = np.zeros(len(window.parameters), dtype=bool)
    for optimizer in window.optimizers:
        for indices, rate in optimizer.groups:
            if len(rate.recent) == 1 and 0 < rate.value <= _STUCK_SHARE * rate.configured:
                stuck[indices] = optimizer.scheduler_steps == 0 and window.step - rate.since >= steps
    return stuck
