"""Hands everything to each writer. One that raises is switched off; the others go on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter, methodcaller
from typing import Any

from lightning.pytorch import Trainer

from lightning_gradguard.common.names import class_names
from lightning_gradguard.findings import Finding, ProbeResult
from lightning_gradguard.interruptions import pass_on_interruption
from lightning_gradguard.observe.observations import Window
from lightning_gradguard.reporting.curves import ERRORS, Curves, model_points
from lightning_gradguard.reporting.event_files import TensorBoard
from lightning_gradguard.reporting.loggers import AnyLogger, MLflow, Table
from lightning_gradguard.reporting.monitor import Monitored
from lightning_gradguard.reporting.report import Report, Writer
from lightning_gradguard.reporting.report_file import ReportFile
from lightning_gradguard.reporting.terminal import Terminal
from lightning_gradguard.reporting.weights_and_biases import WeightsAndBiases
from lightning_gradguard.signals import Histogram, Symptom, failure

_WRITERS: dict[str, type[AnyLogger]] = {
    "TensorBoardLogger": TensorBoard,
    "WandbLogger": WeightsAndBiases,
    "MLFlowLogger": MLflow,
    "CSVLogger": Table,
}


class Reporter:
    """Each method returns a symptom for each writer that failed.

    Attributes:
        speaks: Whether this rank is the one that prints and logs.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.speaks = trainer.is_global_zero
        self._terminal = Terminal()
        loggers = {_writer_for(logger): f"logging to {type(logger).__name__}" for logger in trainer.loggers}
        writers = {self._terminal: "terminal output", ReportFile(list(loggers)): "report file"}
        writers.update(loggers.items())
        self.takes_histograms = any(writer.takes_histograms for writer in writers)
        self._writers = writers if self.speaks else {}
        self._logs = bool(loggers) and self.speaks
        self._curves, self._monitored = Curves(), Monitored(trainer)
        self._errors = self._step = 0
        self._published = False

    def announce(self, findings: Sequence[Finding], aloud: bool | None = None) -> list[Symptom]:
        """With ``aloud``, a rank prints that otherwise would not."""
        if aloud and not self.speaks:
            self._terminal.announce(findings)
        return self._send(methodcaller("announce", findings)) if findings and aloud is not False else []

    def publish(self, report: Report) -> list[Symptom]:
        self._published = True
        # TensorBoard erases a tag's later steps when it meets an earlier one.
        self._step = max(self._step, report.step)
        report = replace(report, step=self._step, remarks=[*report.remarks, *self._curves.remarks.values()])
        failures = self._send(methodcaller("publish", report))
        if report.errors != self._errors:
            self._errors = report.errors
            self._monitored.update(self._errors)
            failures += self._send(methodcaller("scalars", self._step, {ERRORS: self._errors}))
        return failures

    def measure(self, window: Window) -> list[Symptom]:
        if not self._logs:
            return []
        self._step = window.step
        failures = []
        for step, counted in groupby(sorted(window.histograms, key=itemgetter(0)), key=itemgetter(0)):
            failures += self.histograms(step, [histogram for _, histogram in counted])
        few = {**model_points(window), ERRORS: self._errors}
        many = few | self._curves.parameter_points(window)
        failures += self._send(lambda writer: writer.window(window, many if writer.takes_parameter_curves else few))
        if not self._published:
            # An earlier fit may have left its report in the same folder.
            failures += self.publish(Report(step=window.step, batches=len(window.steps)))
        return failures

    def histograms(self, step: int, histograms: Sequence[Histogram]) -> list[Symptom]:
        return self._send(methodcaller("histograms", step, histograms)) if histograms else []

    def probes(self, step: int, probes: Sequence[ProbeResult]) -> list[Symptom]:
        values = self._curves.probe_points(probes) if probes and self._logs else None
        return self._send(methodcaller("scalars", step, values)) if values else []

    def close(self) -> None:
        self._writers = {}

    def _send(self, action: Callable[[Writer], None]) -> list[Symptom]:
        failures = []
        for writer, name in list(self._writers.items()):
            try:
                action(writer)
            except Exception as error:
                pass_on_interruption(error)
                del self._writers[writer]
                failures.append(failure(name, error))
        return failures


def _writer_for(logger: Any) -> AnyLogger:
    known = (_WRITERS[name] for name in class_names(logger) if name in _WRITERS)
    return next(known, AnyLogger)(logger)
