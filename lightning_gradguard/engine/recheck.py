"""Tells whether a fault from before a resume is still there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lightning_gradguard.engine.running_rule import RunningRule
from lightning_gradguard.signals import Recovery, Symptom


class Recheck:
    """What a restored rule remembers is of code that may have been repaired, so a new one must find the fault again.

    Attributes:
        fresh: The new one.
        unconfirmed: The subjects that it has yet to report.
    """

    def __init__(self, restored: RunningRule, fresh: RunningRule, subjects: Iterable[str]) -> None:
        self._restored, self.fresh, self.unconfirmed = restored, fresh, set(subjects)

    def combine(
        self, of_restored: Sequence[Symptom | Recovery], of_fresh: Sequence[Symptom | Recovery]
    ) -> list[Symptom | Recovery]:
        """All that the restored rule says, but that of the unconfirmed subjects only the new one may speak."""
        self.unconfirmed &= self._restored.rule.reported
        kept = [each for each in of_restored if isinstance(each, Recovery) or _subjects(each) - self.unconfirmed]
        alerts = [each for each in of_fresh if isinstance(each, Symptom) and each.severity != "info"]
        confirming = [symptom for symptom in alerts if _subjects(symptom) & self.unconfirmed]
        for symptom in confirming:
            self._restored.note(symptom)
            self.unconfirmed -= _subjects(symptom)
        return [*kept, *confirming]


def _subjects(symptom: Symptom) -> set[str]:
    return set(symptom.subjects or [""])
