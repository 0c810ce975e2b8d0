"""The base of the rules for faults that no gradient shows."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import ClassVar

from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import Graphs, LossGraph
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.signals import Symptom, Unchanged, Undecided
from lightning_gradguard.tracing.record import Trace

# A model whose graph differs from batch to batch must not be traced for ever.
_MAX_HARMLESS = 4
_WARMED_UP = 108


class SignRule(Rule):
    """Looks for a sign in the finished graph. Correct recipes show it too, so one trace gives the verdict.

    Attributes:
        suspected: What the sign may mean, for the summary.
        wait: For how many steps after the sign the fault must last.
    """

    needs = (Graphs, Traces, Gradients, Optimizers)
    suspected: ClassVar[str]
    signs: frozenset[Hashable] = unsaved(frozenset)
    since: int = unsaved(int)
    traced: frozenset[Hashable] = unsaved(frozenset)
    harmless: set[Hashable] = unsaved(set)
    confirmed: frozenset[Hashable] = unsaved(frozenset)

    @property
    def wait(self) -> int:
        return 1

    def sign(self, graph: LossGraph, gradients: Gradients, optimizers: Optimizers) -> Hashable:
        """Something false if the graph shows none. Signs that are equal share a trace."""
        raise NotImplementedError

    def explain(self, trace: Trace, gradients: Gradients) -> Iterable[Symptom]:
        raise NotImplementedError

    def is_placeholder(self, trace: Trace) -> bool:
        """Whether what caused the sign is harmless only until a warm-up is over."""
        return False

    def judge(self, graphs: Graphs, traces: Traces, gradients: Gradients, optimizers: Optimizers) -> Iterator[Verdict]:
        if traces.only is not None:
            yield from self.explain(traces.only, gradients)
        if graphs.fresh:
            signs = frozenset(filter(None, (self.sign(graph, gradients, optimizers) for graph in graphs.fresh)))
            signs -= self.harmless if len(self.harmless) < _MAX_HARMLESS else signs - self.confirmed
            self.since = self.since if self.signs and signs <= self.signs else graphs.fresh[0].step
            self.signs, self.confirmed = signs, self.confirmed & signs
        if not self.signs:
            return
        suspicion = Suspicion(after=self.since + self.wait)
        trace = traces.of(suspicion)
        if self.signs == self.confirmed:
            yield Unchanged()
        elif trace is None:
            unsettled = f"the graph shows a sign of {self.suspected}, and no step has been traced to settle it"
            yield from (suspicion, Unchanged() if self.signs <= self.traced else Undecided(unsettled))
        elif symptoms := list(self.explain(trace, gradients)):
            self.confirmed = self.signs
            yield from symptoms
        elif self.since < _WARMED_UP and self.is_placeholder(trace):
            self.since, self.traced = _WARMED_UP, self.signs
            yield Suspicion(after=self.since + self.wait)
        else:
            self.harmless |= self.signs
            self.signs = self.confirmed = frozenset()
