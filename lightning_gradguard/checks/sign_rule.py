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
_MAX_MISSES = 3
_CLEAN_GRAPHS = 4
_FIRST_GAP, _LONGEST_GAP = 108, 1000


class SignRule(Rule):
    """Looks for a sign in the finished graph. Correct recipes show it too, so one trace gives the verdict.

    Attributes:
        suspected: What the sign may mean, for the summary.
        wait: For how many steps after the sign the fault must last.
        signs, settled, harmless: Those of the latest graphs; of the last trace; those that a trace has cleared.
        next_look: The first step that may be traced.
    """

    needs = (Graphs, Traces, Gradients, Optimizers)
    suspected: ClassVar[str]
    signs: frozenset[Hashable] = unsaved(frozenset)
    settled: frozenset[Hashable] = unsaved(frozenset)
    harmless: set[Hashable] = unsaved(set)
    next_look: int = unsaved(int)
    # Graphs in a row without a sign, and traces of batches that turned out to have none.
    clean: int = unsaved(int)
    misses: int = unsaved(int)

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
        suspicion = Suspicion(after=self.next_look)
        trace, suspected = traces.of(suspicion), self.signs
        if graphs.fresh:
            self._note_signs(graphs, gradients, optimizers)
        if trace is not None and not self.signs:
            self.misses += 1
            if self.misses >= _MAX_MISSES and not self.reported:
                self.harmless |= suspected
        elif trace is not None and suspicion.after == self.next_look:
            symptoms = list(self.explain(trace, gradients))
            yield from symptoms
            # The graph looks the same whatever number is added, so what may change unseen is traced again.
            self.settled, self.next_look = self.signs, trace.step + min(max(trace.step, _FIRST_GAP), _LONGEST_GAP)
            if not symptoms and not self.is_placeholder(trace):
                self.harmless |= self.signs
                self.signs = frozenset()
            if self.signs:
                yield Suspicion(after=self.next_look)
            return
        if self.signs:
            unsettled = f"the graph shows a sign of {self.suspected}, and no step has been traced to settle it"
            yield Suspicion(after=self.next_look)
            yield Unchanged() if self.signs <= self.settled else Undecided(unsettled)
        elif self.reported and self.clean < _CLEAN_GRAPHS:  # the fault may be in some batches only
            yield Unchanged()

    def _note_signs(self, graphs: Graphs, gradients: Gradients, optimizers: Optimizers) -> None:
        signs = frozenset(filter(None, (self.sign(graph, gradients, optimizers) for graph in graphs.fresh)))
        signs -= self.harmless if len(self.harmless) < _MAX_HARMLESS else signs - self.settled
        if not signs <= self.signs | (self.settled if self.reported else frozenset()):
            self.next_look = graphs.fresh[0].step + self.wait
        self.signs, self.clean = signs, 0 if signs else self.clean + len(graphs.fresh)
