"""Hands everything to each writer. One that raises is switched off; the others go on."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from lightning.pytorch import Trainer

from lightning_gradguard.findings import Finding, ProbeResult
from lightning_gradguard.observe.observations import Window
from lightning_gradguard.reporting.curves import Curves, probe_curves
from lightning_gradguard.reporting.loggers import writer_for
from lightning_gradguard.reporting.report import Report, Writer
from lightning_gradguard.reporting.terminal import Terminal
from lightning_gradguard.signals import Histogram, Symptom, failure


class Reporter:
    """Each method returns a symptom for each writer that failed.

    Attributes:
        speaks: Whether this rank is the one that prints and logs.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.speaks = trainer.is_global_zero
        self._terminal = Terminal()
        writers: dict[Writer, str] = {self._terminal: "terminal output"}
        writers |= {writer_for(logger): f"logging to {type(logger).__name__}" for logger in trainer.loggers}
        self.takes_histograms = any(writer.takes_histograms for writer in writers)
        self._writers = writers if self.speaks else {}
        self._curves = Curves() if trainer.loggers and self.speaks else None

    def announce(self, findings: Sequence[Finding], aloud: bool | None = None) -> list[Symptom]:
        """With ``aloud``, a rank prints that otherwise would not."""
        if aloud and not self.speaks:
            self._terminal.announce(findings)
        return self._send("announce", findings) if findings and aloud is not False else []

    def publish(self, report: Report) -> list[Symptom]:
        return self._send("publish", report)

    def measure(self, window: Window) -> list[Symptom]:
        values = self._curves.points(window) if self._curves else None
        failures = self._send("scalars", int(window.steps[-1]), values) if values else []
        for step, counted in groupby(sorted(window.histograms, key=itemgetter(0)), key=itemgetter(0)):
            failures += self.histograms(step, [histogram for _, histogram in counted])
        return failures

    def histograms(self, step: int, histograms: Sequence[Histogram]) -> list[Symptom]:
        return self._send("histograms", step, histograms) if histograms else []

    def probes(self, step: int, probes: Sequence[ProbeResult]) -> list[Symptom]:
        return self._send("scalars", step, probe_curves(probes)) if probes else []

    def close(self) -> None:
        self._writers = {}

    def _send(self, method: str, *arguments: Any) -> list[Symptom]:
        failures = []
        for writer, name in list(self._writers.items()):
            try:
                getattr(writer, method)(*arguments)
            except Exception as error:
                del self._writers[writer]
                failures.append(failure(name, error))
        return failures
