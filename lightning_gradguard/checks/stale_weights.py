"""Parameters that get a gradient but no update.

The ledger's columns:
    waiting, longest_wait: For how many batches with a gradient the weights have not moved; the longest that ended.
    first_norm, last_norm: The gradient's norm when that wait began, and at the last reading.
    has_moved, was_held, proven_still: They have moved; an optimizer has held them; a checksum shows them unchanged.
    applied, update_ratio: From the last inspected optimizer step.
    erased, erased_batches: How many inspected steps in a row found the gradient gone, over how many batches.
    coarse, fine: For how many batches only few elements in half precision have moved; many have.
    replacements: In how many windows in a row the tensor was a new one.
    traced, reported: A trace was asked for; a finding is open.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.ledger import Ledger
from lightning_gradguard.checks.rates import warming_up
from lightning_gradguard.checks.rebuilt_layers import RebuiltLayers
from lightning_gradguard.checks.stale_reasons import CODE, Inquiry
from lightning_gradguard.common.names import parent
from lightning_gradguard.common.settings import positive_int
from lightning_gradguard.observe.observations import FROZEN, Mask, Run, Window
from lightning_gradguard.observe.parameters import Parameters
from lightning_gradguard.signals import Recovery, Signal
from lightning_gradguard.tracing.record import Trace

_ERASED_INSPECTIONS = 3
_STUCK_SHARE = 1e-3
_NOTHING = 1e-10
_COARSE_SHARE = 0.15
_REPLACEMENTS = 5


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
        self._identities: dict[str, weakref.ref[Tensor]] = {}
        self._names: list[str] = []
        self._batches = self._idle = self._pending = 0

    @override
    def examine(self, window: Window) -> Iterator[Signal]:
        self._idle += window.idle
        self._trace = next((trace for trace in reversed(window.traces) if trace.passes), self._trace)
        ledger = self._ledger
        ledger.align(window.parameters)
        for symptom in self._rebuilt.examine(window):
            ledger["reported"][np.isin(window.parameters.names, symptom.subjects)] = 1
            yield symptom
        if not len(window.norms):
            return
        self._batches += int(window.spans.sum())
        fed = self._fed(window)
        self._count(window, fed)

        # Weight decay moves weights whose gradient was erased, and a rate stuck near zero lets them creep.
        erased, stuck = ledger["erased"] >= _ERASED_INSPECTIONS, _at_stuck_rate(window, 3 * self.patience)
        coarse = ledger["coarse"] >= 2 * self.patience
        learning = window.moved & ~ledger.flag("erased") & ~stuck & ~ledger.flag("coarse")
        recovered = ledger.flag("reported") & (learning | (window.norms == FROZEN).all(axis=0))
        if recovered.any():
            ledger["reported"][recovered] = 0
            yield Recovery(CODE, window.parameters.select(recovered))

        wait = np.maximum(self.patience * (1 + ledger["has_moved"]), 2 * ledger["longest_wait"])
        still = (window.still | window.final) & (ledger["waiting"] >= wait) & ledger.flag("proven_still")
        replaced = (ledger["replacements"] >= _REPLACEMENTS) & (self._batches >= self.patience) & ~window.held
        erased &= ledger["erased_batches"] >= self.patience
        due = (still | erased | stuck | coarse | replaced) & fed.any(axis=0) & ~ledger.flag("reported")
        self._ask_for_trace(window)
        self._pending = 0
        if due.any():
            inquiry = Inquiry(window, ledger, due, self.patience, self._trace)
            yield from inquiry.symptoms()
            ledger["reported"][inquiry.explained] = 1
            self._pending = inquiry.pending

    @override
    def progress(self) -> tuple[int, int]:
        return self._batches, self._batches + self._pending if self._pending else self.patience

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
        if window.run.drops_non_finite_updates and window.loss_scale is None:
            fed &= np.isfinite(window.norms).all(axis=1, keepdims=True)  # those updates are dropped on purpose
        return fed

    def _count(self, window: Window, fed: Mask) -> None:
        ledger = self._ledger
        ledger["longest_wait"] = np.maximum(
            ledger["longest_wait"], ledger["waiting"] * (window.moved & ~ledger.flag("reported"))
        )
        ledger["first_norm"] = np.where(window.moved | ~ledger.flag("waiting"), window.norms[0], ledger["first_norm"])
        ledger.extend_streak("waiting", window, holds=fed, breaks=np.broadcast_to(window.moved, fed.shape))
        ledger["has_moved"] = ledger.flag("has_moved") | window.moved
        ledger["was_held"] = ledger.flag("was_held") | window.held
        ledger["proven_still"] = (ledger.flag("proven_still") | window.still) & ~window.moved
        inspected = ~np.isnan(window.update_ratios)
        with np.errstate(invalid="ignore"):
            lost = (window.applied < np.minimum(_NOTHING, 1e-6 * window.norms.min(axis=0))) & fed.all(axis=0)
        lost &= window.applied != FROZEN
        for optimizer in window.optimizers if window.passes > 1 and lost.any() else ():
            # The gradient may have come from another player's pass, and be truly zero in this one's.
            if (window.applied[optimizer.members & ~lost] > 0).any():
                lost &= ~optimizer.members
        ledger["erased"] = np.where(inspected, (ledger["erased"] + 1) * lost, ledger["erased"])
        ledger["erased_batches"] = (ledger["erased_batches"] + window.spans.sum()) * ledger.flag("erased")
        ledger["applied"][inspected] = window.applied[inspected]
        ledger["update_ratio"][inspected] = window.update_ratios[inspected]
        self._count_coarse(window, fed)
        self._count_replacements(window.parameters)

    def _count_coarse(self, window: Window, fed: Mask) -> None:
        """In half precision, elements near zero keep moving while all the others round back."""
        ledger = self._ledger
        ledger["fine"] = ledger.flag("fine") | (window.moved_share > _COARSE_SHARE)
        ledger["coarse"] *= ~ledger.flag("fine")
        suspects = ~ledger.flag("fine") & (window.moved_share >= 0) & fed.all(axis=0) & window.held
        halves = [index for index in np.flatnonzero(suspects) if window.parameters.tensors[index].element_size() == 2]
        if halves and not warming_up(window):
            modules = window.run.modules()
            for index in halves:
                table = isinstance(modules.get(parent(window.parameters.names[index])), nn.Embedding | nn.EmbeddingBag)
                ledger["coarse"][index] += 0 if table else window.spans.sum()

    def _count_replacements(self, parameters: Parameters) -> None:
        """A tensor that is another in every window cannot be compared with itself."""
        replaced = np.zeros(len(parameters), dtype=bool)
        if parameters.names is not self._names:
            known, self._names = self._identities, parameters.names
            named = list(zip(parameters.names, parameters.tensors, strict=True))
            replaced[:] = [name in known and known[name]() is not tensor for name, tensor in named]
            self._identities = {name: weakref.ref(tensor) for name, tensor in named}
        self._ledger["replacements"] = (self._ledger["replacements"] + 1) * (replaced & parameters.registered)


def _at_stuck_rate(window: Window, steps: int) -> Mask:
    """Parameters whose warm-up has stayed at a first rate far below the configured one."""
    stuck = np.zeros(len(window.parameters), dtype=bool)
    for optimizer in window.optimizers:
        for indices, rate in optimizer.groups:
            # A warm-up over epochs is meant to stay at its first rate for a while.
            share = _STUCK_SHARE / 5 if optimizer.scheduler_per_epoch else _STUCK_SHARE
            if len(rate.recent) == 1 and 0 < rate.value <= share * rate.configured:
                stuck[indices] = optimizer.scheduler_steps == 0 and window.step - rate.since >= steps
    return stuck
