"""Finds terms of the loss that have a graph, but only through operations without a slope, such as ``round``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lightning_gradguard.tracing.cause import Cause
from lightning_gradguard.tracing.cuts import Cut, blame
from lightning_gradguard.tracing.operations import is_flat
from lightning_gradguard.tracing.record import Trace, Value, ancestors, union
from lightning_gradguard.tracing.terms import Terms


def flat_terms(trace: Trace, trainable: int) -> Iterator[Cause]:
    """A cause for each such term, if its parameters have a slope in another one."""
    if not any(map(is_flat, trace.values)):
        return
    slopes = _slopes(trace)
    learning = union(slopes.get(loss, 0) for loss in trace.losses)
    for loss in trace.losses:
        terms = Terms(loss, under_roots=True)
        flat = [term for term in terms.graded if term.real & trainable and not slopes.get(term, term.real)]
        # A rounded target also feeds a term with a slope, and a straight-through estimator adds what it rounds.
        feeding = set(_flat_behind([term for term in terms.graded if slopes.get(term)]))
        cuts = [
            Cut(value, source, source.real & trainable, smooth=True, whole=True)
            for value in _flat_behind(flat)
            for source in value.inputs
            if source.real & trainable and value not in feeding and source not in terms.members
        ]
        yield from (cause for cause in blame(trace, cuts, [loss]) if not cause.parameters & ~learning)


def _slopes(trace: Trace) -> dict[Value, int]:
    """For each value, the parameters that autograd reaches on a way without a flat operation."""
    slopes: dict[Value, int] = {}
    for value in trace.values:
        given = sloped = 0
        for source in value.inputs:
            given, sloped = given | source.real, sloped | slopes[source]
        slopes[value] = 0 if is_flat(value) else value.real & (sloped | ~given)
    return slopes


def _flat_behind(starts: Sequence[Value]) -> Iterator[Value]:
    """The first flat operation on each way that a backward pass takes from some values."""
    ways = ancestors(starts, lambda value: [] if is_flat(value) else [each for each in value.inputs if each.real])
    return filter(is_flat, ways)
