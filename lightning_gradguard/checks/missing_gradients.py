"""Parameters that are meant to learn but get no gradient, or a gradient of zero.

The ledger's columns:
    missing, faint: For how many batches the gradient has been None or zero; or that, or tiny.
    gaps: In how many batches it was missing altogether.
    absent: It was last None rather than zero.
    alive, once_real: It has been above zero; it has been more than tiny.
    reported, noise, returns: A finding is open; that is about a tiny gradient; how many have been resolved.
    requests: How many traces were asked for.
    excused, routed, by_hand: A trace found no fault; a router passes it over; the weights are set without a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from typing_extensions import override

from lightning_gradguard.checks import gradient_symptoms as say
from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.excuses import cancelled_biases, idle_experts, matrices
from lightning_gradguard.checks.hidden_cuts import HiddenCuts
from lightning_gradguard.checks.ledger import Ledger
from lightning_gradguard.checks.no_backward import BackwardWatch, before_crash
from lightning_gradguard.common.settings import positive_int
from lightning_gradguard.observe.observations import FROZEN, NO_GRADIENT, Backward, Floats, Mask, Run, Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.tracing.cause import Cause
from lightning_gradguard.tracing.causes import cut_off, find_causes, reached
from lightning_gradguard.tracing.record import Trace

TINY = 1e-4
"""A gradient this much smaller than the largest may be rounding noise."""
_PROVEN_AFTER = 5
_TRACE_AHEAD = 0.6
_MAX_REQUESTS = 2


class MissingGradients(Check):
    """Reports parameters whose gradient is None or zero, and loss terms that have none, with the line at fault.

    Only parameters that an optimizer holds are judged. A traced cut is reported after five batches.

    Args:
        patience: For how many batches a gradient must otherwise be missing; up to twice as many if there once was one.

    Raises:
        ValueError: If ``patience`` is not a whole number of at least 1.

    Example::

        from lightning import Trainer
        from lightning_gradguard import MissingGradients

        trainer = Trainer(callbacks=[MissingGradients(patience=200)])
    """

    codes = (say.NO_GRADIENT, say.ZERO_GRADIENT, say.DETACHED_TERM)

    def __init__(self, *, patience: int = 50) -> None:
        self.patience = positive_int("patience", patience)

    @override
    def start(self, run: Run) -> None:
        run.request_trace()
        self._ledger = Ledger()
        self._backwards = BackwardWatch(self.patience)
        self._hidden = HiddenCuts(self.patience)
        self._trace: Trace | None = None
        self._crash_step = -1

    @override
    def after_backward(self, backward: Backward) -> Iterable[Signal]:
        if not backward.crash:
            return ()
        self._crash_step = backward.batch.step
        self._ledger.align(backward.parameters)
        self._ledger["reported"][backward.norms == NO_GRADIENT] = 1
        return before_crash(backward)

    @override
    def sleeps_until(self) -> float:
        return math.inf

    @override
    def examine(self, window: Window) -> Iterator[Signal]:
        yield from self._backwards.examine(window)
        yield from self._hidden.examine(window)
        self._trace = next((trace for trace in reversed(window.traces) if trace.passes), self._trace)
        if len(window.norms):
            self._ledger.align(window.parameters)
            yield from self._count(window)
        if self._backwards.batches:
            self._ledger.align(window.parameters)
            yield from self._judge(window)

    @override
    def progress(self) -> tuple[int, int]:
        return self._backwards.batches, self.patience

    @override
    def memory(self) -> dict[str, Any]:
        counts = {"batches": self._backwards.batches, "idle": self._backwards.idle}
        return {"ledger": self._ledger.memory(), "cut_off": sorted(self._hidden.cut_off), **counts}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._ledger.recall(memory["ledger"])
        self._ledger["requests"] = 0
        self._hidden.cut_off = set(memory.get("cut_off", ()))
        self._backwards.batches, self._backwards.idle = int(memory["batches"]), int(memory["idle"])

    def _count(self, window: Window) -> Iterator[Recovery]:
        ledger, norms = self._ledger, window.norms
        missing = ((norms == NO_GRADIENT) | (norms == 0)) & window.held
        faint = missing | ((window.relative_sizes < TINY) & window.held)
        real = ~faint & (norms != FROZEN) & window.held
        ledger.extend_streak("missing", window, holds=missing, breaks=~missing)
        ledger.extend_streak("faint", window, holds=faint, breaks=~faint)
        ledger["absent"] = norms[-1] == NO_GRADIENT
        ledger["alive"] = ledger.flag("alive") | ~(norms <= 0).all(axis=0)
        ledger["once_real"] = ledger.flag("once_real") | real.any(axis=0)
        ledger["gaps"] += window.spans @ missing
        # No optimizer moves weights without a gradient, so these are kept up by hand, like a moving average.
        settled = (ledger["missing"] > window.spans.sum()) | ~ledger.flag("alive")
        by_hand = window.moved & (norms == NO_GRADIENT).all(axis=0) & settled
        ledger["by_hand"] = (ledger.flag("by_hand") | by_hand) & ledger.flag("missing")
        # The gradients from before a crash are no recovery from it.
        flows = ~np.where(ledger.flag("noise"), faint, missing)[window.steps > self._crash_step].all(axis=0)
        recovered = ledger.flag("reported") & (flows | by_hand)
        ledger["returns"] += recovered
        for column in ("reported", "noise"):
            ledger[column][recovered] = 0
        for column in ("requests", "excused"):
            ledger[column][(~faint).any(axis=0) | recovered] = 0
        if recovered.any():
            subjects = window.parameters.select(recovered)
            yield from (Recovery(code, subjects) for code in (say.NO_GRADIENT, say.ZERO_GRADIENT))

    def _judge(self, window: Window) -> Iterator[Symptom]:
        ledger = self._ledger
        missing, noisy = self._suspects(window)
        if not (missing | noisy).any():
            self._trace = self._trace if ledger["missing"].any() else None
            return
        traced = self._covered(window, missing, noisy)
        without_cause = missing.copy()
        if self._trace is not None and traced.any():
            trace, select = self._trace, window.parameters.select
            # Biases and gains may share a matrix's cause, but healthy ones are often noise.
            tiny = (ledger["faint"] >= _TRACE_AHEAD * self.patience) & ~missing & ~ledger.flag("reported")
            tiny &= (noisy & traced).any()
            bits = trace.mask(select(missing & traced)), trace.mask(select(tiny))
            for cause in find_causes(trace, *bits):
                caused = np.isin(window.parameters.names, trace.names(cause.parameters))
                without_cause &= ~caused
                noisy &= ~caused
                if (caused & (missing | matrices(window.parameters))).any():
                    yield from self._report_cause(window, cause, caused)
            ledger["excused"][noisy & traced] = 1
            noisy &= ~traced
        yield from self._without_cause(window, without_cause, noisy, traced)

    def _suspects(self, window: Window) -> tuple[Mask, Mask]:
        """Those whose gradient has been missing, or possibly noise, long enough for a closer look."""
        ledger = self._ledger
        alive, lead = ledger.flag("alive"), _TRACE_AHEAD * self.patience
        free = ~(ledger.flag("reported") | ledger.flag("excused") | ledger.flag("by_hand") | ledger.flag("routed"))
        soonest = 1 if window.final else min(_PROVEN_AFTER, lead)
        missing = free & (ledger["missing"] >= np.where(ledger.flag("absent") & ~alive, soonest, lead))
        noisy = free & ~missing & (ledger["faint"] >= lead) & ~ledger.flag("once_real") & ~ledger.flag("absent")
        if noisy.any():
            noisy &= matrices(window.parameters) & (window.run.can_trace and not window.run.compiled)
        if missing.any():
            learning = alive & (ledger["missing"] < lead)
            missing &= ~cancelled_biases(window.parameters, missing & ~ledger.flag("absent"), learning)
            idle = idle_experts(window.parameters, missing, learning & (ledger["gaps"] >= 3), learning)
            if idle.any() and self._trace is not None:
                # Under layer drop every layer seems to take turns, but an idle one has no say in the loss.
                idle &= ~np.isin(window.parameters.names, self._trace.names(cut_off(self._trace)))
            missing &= ~idle
            # A margin loss that every sample satisfies is zero, and so are its gradients.
            if len(window.losses) and (np.abs(window.losses) < 1e-6).all():
                missing &= ledger.flag("absent") | ~alive
        return missing, noisy

    def _covered(self, window: Window, missing: Mask, noisy: Mask) -> Mask:
        """The suspects about which the latest trace can speak."""
        trace, ledger = self._trace, self._ledger
        if trace is None:
            return np.zeros_like(missing)
        connected = np.isin(window.parameters.names, trace.names(reached(trace)))
        recent = trace.step >= np.where(noisy, ledger["faint_since"], ledger["missing_since"])
        covered: Mask = (missing | noisy) & recent & (not trace.opaque) & (trace.deep | (~connected & missing))
        return covered

    def _report_cause(self, window: Window, cause: Cause, caused: Mask) -> Iterator[Symptom]:
        ledger = self._ledger
        alive = ledger.flag("alive")
        if cause.kind == "routed":
            ledger["routed"][caused] = 1
            return
        if cause.kind == "satisfied":
            ledger["excused"][caused & alive] = 1
            caused &= ~alive
        if cause.kind == "uncalled":
            # What has come back before takes turns, like the head of one task among several.
            caused &= ~ledger.flag("returns")
        # With several optimizers, a part may be cut off on purpose while it is another's turn.
        steady = cause.kind == "cut" and cause.certain and len(window.optimizers) == 1
        soonest = 1 if window.final else min(_PROVEN_AFTER, self.patience)
        wait: Floats = self.patience * np.where(alive & (cause.kind not in ("cut", "zero", "noise")), 2.0, 1.0)
        wait[~alive & steady] = soonest
        streak = np.maximum(ledger["missing"], ledger["faint"] * (cause.kind in ("zero", "noise")))
        if (caused & (streak >= wait)).any():
            ledger["reported"][caused] = 1
            ledger["noise"][caused] = ledger["missing"][caused] < ledger["faint"][caused]
            symptom = say.explained(cause, window.parameters.select(caused), self._onset(caused))
            yield say.no_longer_used(symptom) if cause.kind == "uncalled" and alive[caused].all() else symptom

    def _without_cause(self, window: Window, missing: Mask, noisy: Mask, traced: Mask) -> Iterator[Symptom]:
        """Ask for a trace; when none will help, report what is known."""
        ledger, run = self._ledger, window.run
        ripe = missing & (ledger["missing"] >= self.patience * (1 + ledger["alive"]))
        # Tracing compiled code takes an eager step, which only a confirmed fault justifies.
        compiled = run.can_trace and (run.compiled or (self._trace is not None and self._trace.opaque))
        askable = (ripe if compiled else missing | noisy) & (ledger["requests"] < _MAX_REQUESTS) & ~traced
        if run.can_trace and not window.final and askable.any():
            ledger["requests"][askable] += 1
            connected = self._trace is not None and reached(self._trace) & self._trace.mask(
                window.parameters.select(askable)
            )
            run.request_trace(
                deep=compiled or bool(connected) or not ledger.flag("absent")[askable].all(), confirmed=compiled
            )
            ripe &= ~askable
        ledger["reported"][ripe] = 1
        fed = (window.norms > 0).any(axis=0)
        for absent in (True, False):
            chosen = ripe & (ledger.flag("absent") == absent)
            if chosen.any():
                symptom = say.unexplained(absent, window.parameters.select(chosen), self._onset(chosen))
                all_stale = not absent and fed.any() and window.still[fed].all()
                yield replace(symptom, follows=("stale-weights",)) if all_stale else symptom

    def _onset(self, chosen: Mask) -> list[str]:
        late = chosen & self._ledger.flag("once_real") & self._ledger.flag("missing")
        return [f"this began at step {self._ledger['missing_since'][late].min():.0f}"] if late.any() else []
