"""Carries what the checks say to the casebook, on one rank or several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lightning_gradguard import consensus
from lightning_gradguard.casebook import Casebook
from lightning_gradguard.observe.ranks import Ranks
from lightning_gradguard.observe.schedule import Schedule
from lightning_gradguard.reporting.reporter import Reporter
from lightning_gradguard.signals import Histogram, Signal, Symptom


class Relay:
    """With several ranks, signals wait in an outbox until a window closes.

    All ranks then hear all of them, whatever has failed on any, and so they act together.

    Attributes:
        outbox: What has not been heard yet.
    """

    def __init__(self, casebook: Casebook, reporter: Reporter, ranks: Ranks, schedule: Schedule) -> None:
        self.outbox: list[consensus.Said] = []
        self._casebook, self._reporter, self._ranks, self._schedule = casebook, reporter, ranks, schedule

    def say(self, signals: Sequence[Signal]) -> None:
        if not signals:
            return
        step = self._schedule.step
        histograms = [signal for signal in signals if isinstance(signal, Histogram)]
        rest = [signal for signal in signals if not isinstance(signal, Histogram)]
        rest += self._reporter.histograms(step, histograms)
        if self._ranks.connected:
            self.post(step, rest)
        elif rest:
            self.say(self._casebook.hear(rest, step))

    def post(self, step: int, signals: Sequence[Signal]) -> None:
        """Keep signals for the end of the window, even on a single rank."""
        self.outbox += [(step, signal) for signal in signals if not isinstance(signal, Histogram)]

    def exchange(self) -> list[list[consensus.Said]]:
        """Empty the outbox, and return those of all ranks."""
        said, self.outbox = self.outbox, []
        return self._ranks.gather(said)

    def deliver(self, outboxes: Sequence[Sequence[consensus.Said]], patient: bool) -> None:
        """Have the casebook hear the outboxes; unless ``patient``, no symptom waits for its cause any longer."""
        for step, signals in consensus.merge(outboxes, first_rank=0 if len(outboxes) > 1 else self._ranks.rank):
            self.say(self._casebook.hear(signals, step))
        self.say(self._casebook.hear([], self._schedule.step, patient))

    def say_before_crash(self, signals: Sequence[Signal], step: int | None = None) -> None:
        """No window will close again, and the other ranks may already be waiting for this one."""
        symptoms = [signal for signal in signals if isinstance(signal, Symptom)]
        if not symptoms:
            return
        step = self._schedule.step if step is None else step
        event = f"{symptoms[0].code} at step {step}"
        ranks, first = self._ranks.those_who_meet(event)
        self._casebook.hear([replace(symptom, ranks=ranks) for symptom in symptoms], step, False, first)
        self._ranks.wait_until_told(event, teller=first)

    def say_unshared_errors(self) -> None:
        """They may be the reason for a crash, and only the first rank's would be printed otherwise."""
        errors = [(step, s) for step, s in self.outbox if isinstance(s, Symptom) and s.severity == "error"]
        errors = [(step, symptom) for step, symptom in errors if not symptom.tentative]
        self.outbox = [said for said in self.outbox if said not in errors]
        if errors:
            self.say_before_crash([symptom for _, symptom in errors], errors[0][0])
