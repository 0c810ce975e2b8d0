"""Carries what the rules say to the reports, so that all ranks reach the same findings on the same batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from lightning_gradguard.engine.failures import Failures
from lightning_gradguard.engine.joint_tracing import JointTracing, Wishes
from lightning_gradguard.engine.planner import Planner
from lightning_gradguard.engine.ranks import Ranks
from lightning_gradguard.engine.reports import Reports, Signal
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.signals import Symptom

Said = tuple[int, Signal]
"""A signal and its step."""

# Those of a rank whose engine has failed to start.
_NO_WISHES = Wishes(can_trace=False, suspicions=(), spoilt=None, found=False)
_VERDICTS = ("inconclusive", "passed", "failed")


class Exchange:
    """With several ranks, signals wait in an outbox until a window closes. Notices of failures go along with them."""

    def __init__(self, reports: Reports, ranks: Ranks, planner: Planner, failures: Failures) -> None:
        self._reports, self._ranks, self._planner, self._failures = reports, ranks, planner, failures
        self._outbox: list[Said] = []

    def say(self, signals: Sequence[Signal], step: int | None = None) -> None:
        step = self._planner.step if step is None else step
        while signals or self._failures.notices:
            signals, self._failures.notices = [*signals, *self._failures.notices], []
            if self._ranks.connected:
                self.post(step, signals)
            else:
                self._hear(signals, step)
            signals = ()

    def post(self, step: int, signals: Sequence[Signal]) -> None:
        """Keep signals for the end of the window, even on a single rank."""
        self._outbox += [(step, signal) for signal in signals]

    def gather(self, joint: JointTracing | None = None) -> list[list[Said]]:
        """Empty the outbox, and return those of all ranks. What they want traced goes along."""
        self.post(self._planner.step, self._failures.notices)
        said, self._outbox, self._failures.notices = self._outbox, [], []
        gathered = self._ranks.gather((said, joint and joint.wishes()))
        if joint is not None and self._ranks.connected:
            joint.agree([wishes or _NO_WISHES for _, wishes in gathered])
        return [outbox for outbox, _ in gathered]

    def deliver(self, outboxes: Sequence[Sequence[Said]], patient: bool) -> None:
        """Unless ``patient``, no symptom waits for its cause any longer."""
        for step, signals in _merge(outboxes, first_rank=0 if len(outboxes) > 1 else self._ranks.rank):
            self._hear(signals, step)
        self._hear([], self._planner.step, patient)
        self.say([])

    def say_before_crash(self, signals: Sequence[Signal], step: int | None = None) -> None:
        """No window will close again, and the other ranks may already be waiting for this one."""
        symptoms = [signal for signal in signals if isinstance(signal, Symptom)]
        if not symptoms:
            return
        step = self._planner.step if step is None else step
        event = f"{symptoms[0].code} at step {step}"
        ranks, first = self._ranks.those_who_meet(event)
        self._hear([replace(symptom, ranks=ranks) for symptom in symptoms], step, False, first)
        self._ranks.wait_until_told(event, teller=first)

    def say_unshared_errors(self) -> None:
        """They may be the reason for a crash, and only the first rank's would be printed otherwise."""
        errors = [(step, s) for step, s in self._outbox if isinstance(s, Symptom) and s.severity == "error"]
        errors = [(step, symptom) for step, symptom in errors if not symptom.tentative]
        self._outbox = [said for said in self._outbox if said not in errors]
        if errors:
            self.say_before_crash([symptom for _, symptom in errors], errors[0][0])

    def _hear(self, signals: Sequence[Signal], step: int, patient: bool = True, aloud: bool | None = None) -> None:
        with self._failures.undisturbed():
            self._failures.attempt("diagnosis", self._reports.hear, signals, step, patient, aloud)


def _merge(outboxes: Sequence[Sequence[Said]], first_rank: int) -> list[tuple[int, list[Signal]]]:
    """The signals of all ranks by step, each marked with the ranks that gave it."""
    said = [(step, rank, signal) for rank, outbox in enumerate(outboxes, first_rank) for step, signal in outbox]
    # Averaged gradients show a fault to all ranks, but only the one that caused it can say where.
    explained = {signal.code for _, _, signal in said if isinstance(signal, Symptom) and not signal.tentative}
    said = [
        entry
        for entry in said
        if not (isinstance(entry[2], Symptom) and entry[2].tentative and entry[2].code in explained)
    ]
    # A rank that holds no piece of a parameter does not see what is done to it.
    located = {_fault(step, s): s for step, _, s in said if isinstance(s, Symptom) and s.location is not None}
    said = [
        (step, rank, located.get(_fault(step, s), s) if isinstance(s, Symptom) and s.location is None else s)
        for step, rank, s in said
    ]
    merged = []
    for step, entries in groupby(sorted(said, key=lambda entry: entry[0]), key=lambda entry: entry[0]):
        probes: dict[str, ProbeResult] = {}
        signals: list[Signal] = []
        for _, rank, signal in entries:
            if isinstance(signal, ProbeResult):
                known = probes.get(signal.subject, signal)
                probes[signal.subject] = max(known, signal, key=lambda probe: _VERDICTS.index(probe.verdict))
            else:
                signals.append(replace(signal, ranks=(rank,)))
        merged.append((step, [*signals, *probes.values()]))
    return merged


def _fault(step: int, symptom: Symptom) -> tuple[object, ...]:
    return step, symptom.rule, symptom.code, symptom.message, symptom.subjects
