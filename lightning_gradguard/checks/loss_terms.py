"""Terms of the loss that carry no gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lightning_gradguard.checks.gradient_symptoms import DETACHED_TERM, detached_term
from lightning_gradguard.observe.observations import Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.tracing.causes import reached
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.terms import detached_terms

# No gradient shows that a term is missing, so only a trace can find one that is added late.
_TRACE_INTERVAL = 1000


class TermWatch:
    """Reports a term that two traces in a row show."""

    def __init__(self) -> None:
        self._seen: set[object] = set()
        self._last_request: int | None = None

    def examine(self, window: Window) -> Iterator[Signal]:
        for trace in (trace for trace in window.traces if trace.passes):
            symptoms = {symptom.location: symptom for symptom in terms_in(trace, window.parameters.select(window.held))}
            yield from (symptom for location, symptom in symptoms.items() if location in self._seen)
            if symptoms.keys() - self._seen:
                window.run.request_trace()
            if not symptoms:
                yield Recovery(DETACHED_TERM)
            self._seen = set(symptoms)
        if self._last_request is None:
            self._last_request = window.step
        elif window.step - self._last_request >= _TRACE_INTERVAL:
            self._last_request = window.step
            window.run.request_trace()


def terms_in(trace: Trace, trainable: Sequence[str]) -> Iterator[Symptom]:
    connected = reached(trace)
    for cause in detached_terms(trace, trace.mask(trainable)):
        # A parameter that has no other gradient gets a finding of its own for this line.
        if not cause.parameters & ~connected:
            yield detached_term(cause, trace.names(cause.parameters))
