"""The rule for a cut that the other ranks hide."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from lightning_gradguard.checks.missing_gradients import wording as say
from lightning_gradguard.checks.sign_rule import SignRule
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import LossGraph
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.signals import Symptom
from lightning_gradguard.tracing.cuts import causes_of_cuts
from lightning_gradguard.tracing.record import Trace


class CutOnOneRank(SignRule):
    """With `find_unused_parameters`, a cut on some ranks is found although the others still give a gradient."""

    code = "no-gradient"
    suspected = "a cut on this rank"

    def sign(self, graph: LossGraph, gradients: Gradients, optimizers: Optimizers) -> Hashable:
        if not gradients.averaged or not graph.complete:
            return None
        return frozenset(_fed(gradients)) - {operation.parameter for operation in graph.operations}

    def explain(self, trace: Trace, gradients: Gradients) -> Iterator[Symptom]:
        hidden = trace.mask(_fed(gradients)) & ~trace.reached
        for cause in causes_of_cuts(trace, hidden) if hidden and gradients.averaged else ():
            if cause.certain:
                notes = ["the other ranks still give them a gradient"]
                yield replace(say.explained(cause, trace.names(cause.parameters), notes), contained=True)


def _fed(gradients: Gradients) -> list[str]:
    return gradients.parameters.select(gradients.held & (gradients.norms > 0).all(axis=0))
