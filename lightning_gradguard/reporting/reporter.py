"""Hands everything to each writer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter, methodcaller

from lightning_gradguard.evidence.histograms import Histogram
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.findings import Finding, ProbeResult
from lightning_gradguard.reporting.curves import ERRORS, Curves, model_points
from lightning_gradguard.reporting.report import Report, Writer
from lightning_gradguard.reporting.terminal import Terminal


class Reporter:
    """Writes to the terminal and to the host's writers.

    Args:
        writers: Those, by name.
        speaks: Whether this rank is the one that prints and logs.
        verbose: Whether it prints at all.
        attempt: Calls a function with arguments, and switches off the part of that name if it raises.
    """

    def __init__(
        self, writers: Mapping[str, Writer], speaks: bool, verbose: bool, attempt: Callable[..., object]
    ) -> None:
        self.takes_histograms = any(writer.takes_histograms for writer in writers.values())
        self._terminal, self._curves, self._attempt = Terminal(verbose), Curves(), attempt
        self._writers = {"terminal output": self._terminal, **writers} if speaks else {}
        self._speaks, self._logs = speaks, speaks and bool(writers)
        self._errors = self._step = 0
        self._published = False

    def announce(self, findings: Sequence[Finding], aloud: bool | None = None) -> None:
        """With ``aloud``, a rank prints that otherwise would not."""
        if aloud and not self._speaks:
            self._attempt("terminal output", self._terminal.announce, findings)
        if findings and aloud is not False:
            self._send(methodcaller("announce", findings))

    def publish(self, report: Report) -> None:
        self._published = True
        # TensorBoard erases a tag's later steps when it meets an earlier one.
        self._step = max(self._step, report.step)
        report = replace(report, step=self._step, remarks=[*report.remarks, *self._curves.remarks.values()])
        self._send(methodcaller("publish", report))
        if report.errors != self._errors:
            self._errors = report.errors
            self._send(methodcaller("scalars", self._step, {ERRORS: self._errors}))

    def measure(self, window: Window, each_parameter: bool) -> None:
        if not self._logs:
            return
        self._step = window.step
        few = {**model_points(window), ERRORS: self._errors}
        many = few | self._curves.parameter_points(window) if each_parameter else few
        self._send(lambda writer: writer.window(window, many if writer.takes_parameter_curves else few))
        if not self._published:
            # An earlier fit may have left its report in the same folder.
            self.publish(Report(step=window.step, batches=len(window.steps)))

    def histograms(self, histograms: Sequence[tuple[int, Histogram]]) -> None:
        for step, counted in groupby(sorted(histograms, key=itemgetter(0)), key=itemgetter(0)):
            self._send(methodcaller("histograms", step, [histogram for _, histogram in counted]))

    def probes(self, step: int, probes: Sequence[ProbeResult]) -> None:
        if probes and self._logs and (values := self._curves.probe_points(probes)):
            self._send(methodcaller("scalars", step, values))

    def close(self) -> None:
        self._writers = {}

    def _send(self, action: Callable[[Writer], None]) -> None:
        for name, writer in self._writers.items():
            self._attempt(name, action, writer)
