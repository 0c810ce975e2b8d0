"""Who still holds a finding. Several rules and ranks may, and a recovery speaks only for the one that gives it."""

from __future__ import annotations

from collections.abc import Collection

from lightning_gradguard.signals import Recovery, Symptom


class Claims:
    """The ranks that hold each subject, for each rule. ``""`` is the subject of a symptom that has none."""

    def __init__(self) -> None:
        self._ranks: dict[tuple[str, str], set[int]] = {}
        self._symptoms: dict[str, Symptom] = {}

    def __bool__(self) -> bool:
        return bool(self._ranks)

    @property
    def subjects(self) -> list[str]:
        return list(dict.fromkeys(subject for _, subject in self._ranks if subject))

    @property
    def symptoms(self) -> dict[str, Symptom]:
        """The latest of each rule that still holds a subject."""
        return {rule: self._symptoms[rule] for rule, _ in self._ranks}

    def add(self, symptom: Symptom, subjects: Collection[str]) -> None:
        self._symptoms[symptom.rule] = symptom
        for subject in subjects or [""]:
            self._ranks.setdefault((symptom.rule, subject), set()).update(symptom.ranks)

    def withdraw(self, recovery: Recovery) -> bool:
        """Says whether a rule has let go of a subject altogether."""
        before, recovered = len(self._ranks), set(recovery.subjects)
        for (rule, subject), ranks in list(self._ranks.items()):
            # 0.1.0 did not store which of the user's checks gave a symptom.
            if rule in (recovery.rule, "") and (not recovered or subject in recovered):
                ranks.difference_update(recovery.ranks or set(ranks))
                if not ranks:
                    del self._ranks[rule, subject]
        return len(self._ranks) < before
