"""The base of the rules that judge the numbers in a loss's graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.looks.look import Look, Looks, LossLooks
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.signals import Symptom, TooEarly, Unchanged, Undecided

# Losses may take turns, so one batch without the fault does not end it.
_CLEAN_BATCHES = 4
_MAX_TRACES = 3


@dataclass
class _Fault:
    symptom: Symptom
    hits: int = 0
    misses: int = 0
    clean: int = 0
    traces: int = 0
    confirmed: bool = False


class LookRule(Rule):
    """Reading shows the fault. A traced batch is read in the same way, and then the symptom has its line.

    Attributes:
        confirmations: In how many batches it must show, and in two of every three.
        unseen: Why the latest batch could not be read; empty if it could, and None before the first.
    """

    needs: ClassVar[Any] = (LossLooks, Traces)
    confirmations: ClassVar[int] = 1
    faults: dict[str, _Fault] = unsaved(dict)
    unseen: str | None = unsaved(lambda: None)

    def symptoms(self, look: Look) -> Iterable[Symptom]:
        """Those with the same ``cause`` are one fault."""
        raise NotImplementedError

    def judge(self, looks: Looks, traces: Traces) -> Iterator[Verdict]:
        return self.follow(looks, traces)

    def follow(self, looks: Looks, traces: Traces) -> Iterator[Verdict]:
        for _, of_batch in groupby(looks.fresh, key=lambda look: look.batch):
            self._count(list(of_batch))
        waiting = False
        for cause, fault in self.faults.items():
            if suspicion := self._next_suspicion(cause, fault, traces):
                waiting = True
                yield suspicion
            elif fault.confirmed:
                yield fault.symptom
        if self.unseen is None or waiting:
            yield from (Unchanged(), TooEarly(0, 1))
        elif self.unseen and not any(fault.confirmed for fault in self.faults.values()):
            yield Undecided(self.unseen)

    def _next_suspicion(self, cause: str, fault: _Fault, traces: Traces) -> Suspicion | None:
        """A fault gets one trace to confirm it, and then a few to find its line."""
        if fault.confirmed:
            allowed, batches = _MAX_TRACES if fault.symptom.location is None else 0, 1
        else:
            allowed, batches = 0 if fault.clean else 1, self.confirmations - 1
        while fault.traces < allowed:
            if traces.awaited(suspicion := Suspicion((cause, fault.traces), batches=batches)):
                return suspicion
            fault.traces += 1
        return None

    def _count(self, looks: list[Look]) -> None:
        found = {symptom.cause: symptom for look in reversed(looks) for symptom in self.symptoms(look)}
        self.unseen = next((look.unseen for look in looks if look.unseen), "")
        for cause, symptom in found.items():
            fault = self.faults.setdefault(cause, _Fault(symptom))
            fault.hits, fault.clean = fault.hits + 1, 0
            if fault.symptom.location is None:
                fault.symptom = symptom
            fault.confirmed |= fault.hits >= self.confirmations and (
                self.confirmations == 1 or fault.hits > 2 * fault.misses
            )
        for cause in () if self.unseen else self.faults.keys() - found:
            fault = self.faults[cause]
            fault.misses, fault.clean = fault.misses + 1, fault.clean + 1
            if fault.clean >= _CLEAN_BATCHES:
                fault.hits, fault.misses, fault.confirmed = 0, 0, False
