"""Carries out the ``action`` setting, on all ranks together."""

from __future__ import annotations

from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.ranks import Ranks
from lightning_gradguard.engine.reports import Reports
from lightning_gradguard.findings import GradGuardError


class Action:
    """``taken`` says whether it has told the loop to stop, or made an error to raise."""

    def __init__(self, host: Host, options: Options, reports: Reports, ranks: Ranks) -> None:
        self._host, self._action, self._reports, self._ranks = host, options.action, reports, ranks
        self.taken = False

    def ends_on(self, code: str) -> bool:
        """Whether an error with this code would end the run."""
        return self._action != "warn" and not self._reports.diagnosis.ignore.drops_all(code)

    @property
    def needs_vote(self) -> bool:
        """Ranks that cannot share their findings can agree on the action only where a window closes."""
        return self._ranks.count > 1 and not (self._ranks.connected or self._ranks.parted)

    def take(self, step: int) -> GradGuardError | None:
        """Answer the findings that call for it. Returns the error to raise, if any."""
        triggers, self._reports.triggers = self._reports.triggers, []
        ranks = self._ranks
        if self._action == "warn" or not (self._host.any_rank(bool(triggers)) if self.needs_vote else triggers):
            return None
        self.taken = True
        # A rank that the others cannot join would wait for them forever if it only stopped.
        if self._action == "stop" and not ranks.stranded:
            self._host.stop()
            return None
        if ranks.connected and not ranks.stranded:
            ranks.end_together(f"raise at step {step}")
        return GradGuardError(triggers)
