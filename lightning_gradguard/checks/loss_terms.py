"""Cuts that no missing gradient betrays: in one term of the loss, or on one rank of several."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lightning_gradguard.checks.gradient_symptoms import DETACHED_TERM, detached_term, explained
from lightning_gradguard.observe.observations import Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.tracing.causes import reached
from lightning_gradguard.tracing.cuts import causes_of_cuts
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.terms import detached_terms

# No gradient shows that a term is missing, so only a trace can find one that is added late.
_TRACE_INTERVAL = 1000
_SECOND_LOOK = 105


class TermWatch:
    """Reports what two traces in a row show."""

    def __init__(self) -> None:
        self._seen: set[object] = set()
        self._last_request: int | None = None

    def examine(self, window: Window) -> Iterator[Signal]:
        for trace in (trace for trace in window.traces if trace.passes):
            found = [*terms_in(trace, window.parameters.select(window.held)), *_cuts_on_this_rank(trace, window)]
            symptoms = {symptom.location: symptom for symptom in found}
            yield from (symptom for location, symptom in symptoms.items() if location in self._seen)
            if symptoms.keys() - self._seen:
                window.run.request_trace()
            if not symptoms:
                yield Recovery(DETACHED_TERM)
            self._seen = set(symptoms)
        if self._last_request is None:
            self._last_request = window.step + _SECOND_LOOK - _TRACE_INTERVAL
        elif window.step - self._last_request >= _TRACE_INTERVAL:
            self._last_request = window.step
            window.run.request_trace()


def _cuts_on_this_rank(trace: Trace, window: Window) -> Iterator[Symptom]:
    """With ``find_unused_parameters``, the other ranks' gradients stand in for the missing one."""
    if window.run.world_size > 1 and len(window.norms) and not window.run.manual:
        hidden = trace.mask(window.parameters.select(window.held & (window.norms > 0).all(axis=0))) & ~reached(trace)
        for cause in causes_of_cuts(trace, hidden) if hidden else ():
            if cause.certain:
                yield explained(cause, trace.names(cause.parameters), ["the other ranks still give them a gradient"])


def terms_in(trace: Trace, trainable: Sequence[str]) -> Iterator[Symptom]:
    connected = reached(trace)
    for cause in detached_terms(trace, trace.mask(trainable)):
        # A parameter that has no other gradient gets a finding of its own for this line.
        if not cause.parameters & ~connected:
            yield detached_term(cause, trace.names(cause.parameters))
