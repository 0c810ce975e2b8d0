"""Carries out the ``action`` setting, on all ranks together."""

from __future__ import annotations

import weakref

from lightning.pytorch import Trainer

from lightning_gradguard.casebook import Casebook
from lightning_gradguard.findings import GradGuardError
from lightning_gradguard.observe.ranks import Ranks
from lightning_gradguard.options import Options


class Action:
    def __init__(self, trainer: Trainer, options: Options, casebook: Casebook, ranks: Ranks) -> None:
        self._trainer = weakref.ref(trainer)
        self._action, self._casebook, self._ranks = options.action, casebook, ranks

    def ends_on(self, code: str) -> bool:
        """Whether an error with this code would end the run."""
        return self._action != "warn" and not self._casebook.diagnosis.ignore.drops_all(code)

    @property
    def needs_vote(self) -> bool:
        """Ranks that cannot share their findings can agree on the action only where a window closes."""
        return self._ranks.count > 1 and not (self._ranks.connected or self._ranks.parted)

    def take(self, step: int) -> GradGuardError | None:
        """Answer the findings that call for it. Returns the error to raise, if any."""
        triggers, self._casebook.triggers = self._casebook.triggers, []
        trainer, ranks = self._trainer(), self._ranks
        if self._action == "warn" or trainer is None:
            return None
        decided = bool(triggers)
        if not (trainer.strategy.reduce_boolean_decision(decided, all=False) if self.needs_vote else decided):
            return None
        # A rank that the others cannot join would wait for them forever if it only stopped.
        if self._action == "stop" and not ranks.stranded:
            trainer.should_stop = True
            return None
        if ranks.connected and not ranks.stranded:
            ranks.end_together(f"raise at step {step}")
        return GradGuardError(triggers)
