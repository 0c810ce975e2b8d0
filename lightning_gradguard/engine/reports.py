"""What one run has found, and the way from a signal to everyone who is told of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_gradguard.common import names
from lightning_gradguard.common.plain import from_plain, to_plain
from lightning_gradguard.engine.advice import ruled_out
from lightning_gradguard.engine.diagnosis import Diagnosis
from lightning_gradguard.engine.failures import Failures, skipped
from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.ignore import IgnoreList
from lightning_gradguard.engine.judging import AnyCheck, Judge, name_of
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.planner import Planner
from lightning_gradguard.engine.results import Results
from lightning_gradguard.evidence.graph import Graphs
from lightning_gradguard.evidence.histograms import Histogram, HistogramReader
from lightning_gradguard.evidence.numerics import FROZEN
from lightning_gradguard.evidence.parameters import Mask, Parameters
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.findings import SEVERITY_RANK, CheckStatus, Finding, ProbeResult
from lightning_gradguard.reporting.report import Report
from lightning_gradguard.reporting.reporter import Reporter
from lightning_gradguard.reporting.summary import Ending, Summary
from lightning_gradguard.reporting.trainable import frozen_output, what_trains
from lightning_gradguard.signals import Recovery, Symptom

Signal = Symptom | Recovery | ProbeResult


class Reports:
    """Keeps the diagnosis, the callbacks' results and the writers in step.

    Attributes:
        batches: How many batches have begun.
        triggers: The findings that call for the action and have not had it.
    """

    def __init__(
        self,
        host: Host,
        options: Options,
        judge: Judge,
        failures: Failures,
        owners: Sequence[tuple[AnyCheck | None, Results]],
    ) -> None:
        self.batches = 0
        self.triggers: list[Finding] = []
        self._host, self._options, self._judge, self._failures, self._owners = host, options, judge, failures, owners
        self._reporter = Reporter(host.writers(), host.rank == 0, options.verbose, failures.attempt)
        self.takes_histograms = self._reporter.takes_histograms
        self._frozen: Sequence[str] = ()
        self._trainable: tuple[Parameters, Mask] | None = None
        self._output: Sequence[str] = ()
        self._errors = 0
        self.clear()

    def clear(self) -> None:
        self.diagnosis = Diagnosis(IgnoreList(self._options.ignore), self._host.world_size)
        self.diagnosis.ruled_out = lambda: ruled_out(self.statuses())
        self._probes: dict[str, ProbeResult] = {}
        self._published = 0
        self._outcomes: list[str] | None = None
        self._summary = Summary()
        self._share()

    def hear(self, signals: Sequence[Signal], step: int, patient: bool = True, aloud: bool | None = None) -> None:
        """Diagnose and report.

        Args:
            signals: What was said.
            step: When.
            patient: Whether a symptom may wait for its cause.
            aloud: Whether this rank prints; by default the first does.
        """
        probes = [signal for signal in signals if isinstance(signal, ProbeResult)]
        self._probes.update({probe.subject: probe for probe in probes})
        said = [self._reworded(s) if isinstance(s, Symptom) else s for s in signals if not isinstance(s, ProbeResult)]
        news = self.diagnosis.hear(said, step, patient)
        threshold = SEVERITY_RANK[self._options.action_on]
        self.triggers += [f for f in news if SEVERITY_RANK[f.severity] >= threshold and f.code != "check-failed"]
        self._reporter.probes(step, probes)
        self._reporter.announce(news, aloud)
        if probes or self.diagnosis.revision != self._published:
            self._published = self.diagnosis.revision
            self._publish(step, aloud=aloud)

    def measure(self, window: Window, graphs: Graphs | None, planner: Planner) -> None:
        if len(window.norms):
            frozen, parameters = window.norms.max(axis=0) == FROZEN, window.parameters
            self.diagnosis.parameters = parameters.select(~frozen)
            self._frozen = names.outermost(parameters.select(frozen), parameters.names)
            self._trainable = parameters, frozen
            if graphs is not None and graphs.fresh:
                self._output = frozen_output(parameters, frozen, graphs.fresh[-1]) if frozen.any() else ()
        self._reporter.measure(window, each_parameter=bool(len(window.norms) and planner.take("curves", ahead=1)))

    def histograms(self, histograms: Sequence[tuple[int, Histogram]], reader: HistogramReader) -> None:
        self._reporter.histograms(histograms)
        if reader.trainable > reader.max_parameters:
            message = (
                f"histograms are capped at {reader.max_parameters} of {reader.trainable} parameters, evenly spaced"
            )
            hint = "raise `GradientHistograms(max_parameters=...)` to see more; every check still covers all of them"
            self._failures.notices.append(skipped("histogram cap", message, subjects=["GradientHistograms"], hint=hint))

    def refresh(self, step: int) -> None:
        """Publish again if a check's outcome has changed, as from "too few steps" to "passed"."""
        statuses = self.statuses()
        outcomes: list[str] = [status.outcome for status in statuses]
        changed, self._outcomes = self._outcomes not in (None, outcomes), outcomes
        if changed:
            self._publish(step)
        else:
            self._summary = replace(self._summary, batches=self.batches, checks=statuses)
            self._share_summary()

    def statuses(self) -> list[CheckStatus]:
        diagnosis = self.diagnosis
        return self._judge.statuses(diagnosis.findings, diagnosis.explained, diagnosis.ignore.silenced)

    def summarise(self, step: int, ending: Ending, remarks: Sequence[str]) -> None:
        if inherited := self.diagnosis.inherited:
            self._reporter.announce(inherited)
            codes = ", ".join(dict.fromkeys(finding.code for finding in inherited))
            remarks = [*remarks, f"from before the resume, and neither seen again nor resolved since: {codes}"]
        self._publish(step, ending, remarks)

    def close(self) -> None:
        self._reporter.close()

    def state(self) -> dict[str, Any]:
        return {"diagnosis": self.diagnosis.state(), "probes": to_plain(list(self._probes.values()))}

    def restore(self, state: dict[str, Any]) -> None:
        self.diagnosis.restore(state["diagnosis"])
        self._probes = {data["subject"]: from_plain(ProbeResult, data) for data in state["probes"]}
        self._share()

    def _reworded(self, symptom: Symptom) -> Symptom:
        return replace(symptom, hint=self._host.reword(symptom.hint))

    def _share_summary(self) -> None:
        for check, results in self._owners:
            results.note_summary(self._summary, None if check is None else name_of(check))

    def _share(self, aloud: bool | None = None) -> None:
        findings, probes = self.diagnosis.findings, list(self._probes.values())
        self._share_summary()
        for check, results in self._owners:
            results.update([finding for finding in findings if check is None or _is_of(check, finding)], probes)
            if results.in_child and (self._host.rank == 0 if aloud is None else aloud):
                results.hand_over()

    def _publish(
        self, step: int, ending: Ending | None = None, remarks: Sequence[str] = (), aloud: bool | None = None
    ) -> None:
        report = Report(
            step=step,
            batches=self.batches,
            ending=ending,
            findings=self.diagnosis.findings,
            probes=list(self._probes.values()),
            checks=self.statuses() if self.batches else (),
            frozen=self._frozen,
            trains=what_trains(*self._trainable, self._output) if self._trainable else (),
            remarks=remarks,
        )
        self._summary = report
        self._share(aloud)
        self._reporter.publish(report)
        if report.errors != self._errors:
            self._errors = report.errors
            self._host.note_errors(report.errors)


def _is_of(check: AnyCheck, finding: Finding) -> bool:
    about_check = finding.code.startswith("check-") and any(
        names.is_within(s, name_of(check)) for s in finding.subjects
    )
    return finding.code in check.codes or about_check
