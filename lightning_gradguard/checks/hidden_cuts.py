"""Cuts that no missing gradient betrays: in one term of the loss, one use of a weight, or on one rank of several."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lightning_gradguard.checks import gradient_symptoms as say
from lightning_gradguard.observe.observations import Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.tracing.causes import reached
from lightning_gradguard.tracing.cuts import causes_of_cuts
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.reuse import cut_uses
from lightning_gradguard.tracing.terms import detached_terms

# No gradient shows such a cut, so only a trace can find one that is added late.
_TRACE_INTERVAL = 1000
_SECOND_LOOK = 105


class HiddenCuts:
    """Reports what two traces in a row show.

    Attributes:
        cut_off: The parameters that were last seen without a part of their gradient.
    """

    def __init__(self) -> None:
        self._seen: set[object] = set()
        self.cut_off: set[str] = set()
        self._last_request: int | None = None

    def examine(self, window: Window) -> Iterator[Signal]:
        for trace in (trace for trace in window.traces if trace.passes):
            found = [*hidden_cuts(trace, window.parameters.select(window.held)), *_cuts_on_this_rank(trace, window)]
            symptoms = {symptom.location: symptom for symptom in found}
            yield from (symptom for location, symptom in symptoms.items() if location in self._seen)
            if symptoms.keys() - self._seen:
                window.run.request_trace()
            yield from self._recoveries(trace, found)
            self._seen = set(symptoms)
        if self._last_request is None:
            self._last_request = window.step + _SECOND_LOOK - _TRACE_INTERVAL
        elif window.step - self._last_request >= _TRACE_INTERVAL:
            self._last_request = window.step
            window.run.request_trace()

    def _recoveries(self, trace: Trace, found: Sequence[Symptom]) -> Iterator[Recovery]:
        if all(symptom.code != say.DETACHED_TERM for symptom in found):
            yield Recovery(say.DETACHED_TERM)
        cut_off = {name for symptom in found if symptom.code == say.NO_GRADIENT for name in symptom.subjects}
        mended = trace.names(trace.mask(self.cut_off - cut_off) & reached(trace))
        if mended:
            yield Recovery(say.NO_GRADIENT, mended)
        self.cut_off = (self.cut_off | cut_off) - set(mended)


def hidden_cuts(trace: Trace, trainable: Sequence[str]) -> Iterator[Symptom]:
    """Those that one trace of one rank can show."""
    connected, bits = reached(trace), trace.mask(trainable)
    for cause in detached_terms(trace, bits):
        # A parameter that has no other gradient gets a finding of its own for this line.
        if not cause.parameters & ~connected:
            yield say.detached_term(cause, trace.names(cause.parameters))
    for cause, modules in cut_uses(trace, bits):
        yield say.cut_use(cause, trace.names(cause.parameters), modules)


def _cuts_on_this_rank(trace: Trace, window: Window) -> Iterator[Symptom]:
    """With ``find_unused_parameters``, the other ranks' gradients stand in for the missing one."""
    if window.run.world_size > 1 and len(window.norms) and not window.run.manual:
        hidden = trace.mask(window.parameters.select(window.held & (window.norms > 0).all(axis=0))) & ~reached(trace)
        for cause in causes_of_cuts(trace, hidden) if hidden else ():
            if cause.certain:
                notes = ["the other ranks still give them a gradient"]
                yield say.explained(cause, trace.names(cause.parameters), notes)
