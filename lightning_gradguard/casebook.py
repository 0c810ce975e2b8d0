"""What one ``fit`` has found, and the way from a signal to everyone who is told of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_gradguard.common.plain import from_plain, to_plain
from lightning_gradguard.diagnosis import Diagnosis
from lightning_gradguard.findings import SEVERITY_RANK, CheckStatus, Finding, ProbeResult
from lightning_gradguard.ignore import IgnoreList
from lightning_gradguard.options import Options
from lightning_gradguard.panel import Panel, name_of
from lightning_gradguard.reporting.report import Report
from lightning_gradguard.reporting.reporter import Reporter
from lightning_gradguard.results import Results
from lightning_gradguard.signals import Recovery, Signal, Symptom

if TYPE_CHECKING:
    from lightning_gradguard.checks.base import Check


class Casebook:
    """Keeps the diagnosis, the callbacks' results and the reports in step.

    Args:
        options: The settings.
        panel: The checks, for their status.
        reporter: The writers.
        owners: Where results go, each with the check whose findings it takes, or None for all.
        world_size: The number of ranks.
        in_child: Results must also be left for a parent process.

    Attributes:
        batches: How many batches have begun.
        frozen: The modules and parameters that require no gradient.
        triggers: The findings that call for the action and have not had it.
    """

    def __init__(
        self,
        options: Options,
        panel: Panel,
        reporter: Reporter,
        owners: Sequence[tuple[Check | None, Results]],
        world_size: int,
        in_child: bool,
    ) -> None:
        self.batches = 0
        self.frozen: Sequence[str] = ()
        self.triggers: list[Finding] = []
        self._options, self._panel, self._reporter, self._owners = options, panel, reporter, owners
        self._world_size = world_size
        for _, results in owners:
            results.in_child = in_child
        self.clear()

    def clear(self) -> None:
        self.diagnosis = Diagnosis(IgnoreList(self._options.ignore), self._world_size)
        self._probes: dict[str, ProbeResult] = {}
        self._published = 0
        self._outcomes: list[str] | None = None
        self._share()

    def hear(
        self, signals: Sequence[Signal], step: int, patient: bool = True, aloud: bool | None = None
    ) -> list[Symptom]:
        """Diagnose and report. Returns a symptom for each writer that failed.

        Args:
            signals: What was said.
            step: When.
            patient: Whether a symptom may wait for its cause.
            aloud: Whether this rank prints; by default the first does.
        """
        probes = [signal for signal in signals if isinstance(signal, ProbeResult)]
        self._probes.update({probe.subject: probe for probe in probes})
        news = self.diagnosis.hear((s for s in signals if isinstance(s, Symptom | Recovery)), step, patient)
        threshold = SEVERITY_RANK[self._options.action_on]
        self.triggers += [f for f in news if SEVERITY_RANK[f.severity] >= threshold and f.code != "check-failed"]
        failures = self._reporter.probes(step, probes) + self._reporter.announce(news, aloud)
        if probes or self.diagnosis.revision != self._published:
            self._published = self.diagnosis.revision
            self._share(aloud)
            failures += self._reporter.publish(self._report(step))
        return failures

    def refresh(self, step: int) -> list[Symptom]:
        """Publish again if a check's outcome has changed, as from "too few steps" to "passed"."""
        outcomes: list[str] = [status.outcome for status in self.statuses()]
        changed, self._outcomes = self._outcomes not in (None, outcomes), outcomes
        return self._reporter.publish(self._report(step)) if changed else []

    def statuses(self) -> list[CheckStatus]:
        return self._panel.statuses(self.diagnosis.findings, self.diagnosis.explained)

    def summarise(self, step: int, remarks: Sequence[str]) -> list[Symptom]:
        return self._reporter.publish(self._report(step, final=True, remarks=remarks))

    def memory(self) -> dict[str, Any]:
        return {"diagnosis": self.diagnosis.memory(), "probes": to_plain(list(self._probes.values()))}

    def recall(self, memory: dict[str, Any]) -> None:
        self.diagnosis.recall(memory["diagnosis"])
        self._probes = {data["subject"]: from_plain(ProbeResult, data) for data in memory["probes"]}
        self._share()

    def _share(self, aloud: bool | None = None) -> None:
        findings, probes = self.diagnosis.findings, list(self._probes.values())
        for check, results in self._owners:
            own = [f for f in findings if check is None or f.code in check.codes or f.subjects == (name_of(check),)]
            results.update(own, probes)
            if results.in_child and (self._reporter.speaks if aloud is None else aloud):
                results.hand_over()

    def _report(self, step: int, final: bool = False, remarks: Sequence[str] = ()) -> Report:
        findings = self.diagnosis.findings
        return Report(
            step=step,
            batches=self.batches,
            final=final,
            findings=findings,
            probes=list(self._probes.values()),
            checks=self.statuses(),
            frozen=self.frozen,
            remarks=remarks,
        )
