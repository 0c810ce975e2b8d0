"""Cuts that no missing gradient betrays: in one term of the loss, one use of a weight, or on one rank of several."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lightning_gradguard.checks import gradient_symptoms as say
from lightning_gradguard.observe.observations import Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.tracing.causes import reached
from lightning_gradguard.tracing.cuts import causes_of_cuts
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.reuse import cut_lookups, cuts_under_penalty
from lightning_gradguard.tracing.terms import detached_terms

# No gradient shows such a cut, so only a trace can find one that is added late.
_TRACE_INTERVAL = 1000
_SECOND_LOOK = 105


class HiddenCuts:
    """Reports what a later trace confirms.

    Args:
        patience: For how many steps one use of a weight may be cut off, as when it is frozen at the start.

    Attributes:
        cut_off: The parameters that were last reported to lack a part of their gradient.
    """

    def __init__(self, patience: int) -> None:
        self.cut_off: set[str] = set()
        self._patience = patience
        self._confirmed_from: dict[object, int] = {}
        self._next_look: float = math.inf
        self._next_routine: int | None = None

    def examine(self, window: Window) -> Iterator[Signal]:
        for trace in window.traces:
            if trace.passes:
                yield from self._judge(trace, window)
        if self._next_routine is None:
            self._next_routine = window.step + _SECOND_LOOK
        elif window.step >= self._next_routine:
            self._next_routine = window.step + _TRACE_INTERVAL
            window.run.request_trace()
        if window.step + 1 >= self._next_look:
            self._next_look = math.inf
            window.run.request_trace()

    def _judge(self, trace: Trace, window: Window) -> Iterator[Signal]:
        trainable = trace.mask(window.parameters.select(window.held))
        terms = list(cut_terms(trace, trainable))
        # With several optimizers, a part may be cut off on purpose while it is another's turn.
        uses = list(cut_uses(trace, trainable)) if len(window.optimizers) == 1 else []
        waits = [(symptom, 1) for symptom in (*terms, *_cuts_on_this_rank(trace, window))]
        waits += [(symptom, self._patience) for symptom in uses]
        known = self._confirmed_from
        self._confirmed_from = {s.location: known.get(s.location, trace.step + wait) for s, wait in waits}
        # Under accumulation, the next batch may belong to the same step.
        confirmed = [s for s, wait in waits if s.location in known and (wait == 1 or trace.step >= known[s.location])]
        pending = [self._confirmed_from[symptom.location] for symptom, _ in waits if symptom not in confirmed]
        self._next_look = min(pending, default=math.inf)
        yield from confirmed
        if not terms:
            yield Recovery(say.DETACHED_TERM)
        still_cut = {name for symptom in uses for name in symptom.subjects}
        if mended := trace.names(trace.mask(self.cut_off - still_cut) & reached(trace)):
            yield Recovery(say.NO_GRADIENT, mended)
        self.cut_off -= set(mended)
        self.cut_off |= {name for symptom in uses if symptom in confirmed for name in symptom.subjects}


def cut_terms(trace: Trace, trainable: int) -> Iterator[Symptom]:
    connected = reached(trace)
    for cause in detached_terms(trace, trainable):
        # A parameter that has no other gradient gets a finding of its own for this line.
        if not cause.parameters & ~connected:
            yield say.detached_term(cause, trace.names(cause.parameters))


def cut_uses(trace: Trace, trainable: int) -> Iterator[Symptom]:
    penalised = 0
    for cause in cuts_under_penalty(trace, trainable):
        penalised |= cause.parameters
        yield say.only_penalised(cause, trace.names(cause.parameters))
    for cause, others_alive in cut_lookups(trace, trainable):
        if cause.parameters & ~penalised:
            yield say.cut_lookup(cause, trace.names(cause.parameters), others_alive)


def _cuts_on_this_rank(trace: Trace, window: Window) -> Iterator[Symptom]:
    """With ``find_unused_parameters``, the other ranks' gradients stand in for the missing one."""
    if window.run.world_size > 1 and len(window.norms) and not window.run.manual:
        hidden = trace.mask(window.parameters.select(window.held & (window.norms > 0).all(axis=0))) & ~reached(trace)
        for cause in causes_of_cuts(trace, hidden) if hidden else ():
            if cause.certain:
                notes = ["the other ranks still give them a gradient"]
                yield say.explained(cause, trace.names(cause.parameters), notes)
