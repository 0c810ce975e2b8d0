"""Writes to a W&B run without getting in the way of the user's own steps."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_gradguard.evidence.histograms import Histogram
from lightning_gradguard.findings import Finding
from lightning_gradguard.reporting.loggers import AnyLogger
from lightning_gradguard.reporting.report import PREFIX, Report

_AXIS = f"{PREFIX}/step"
_COLUMNS = ["severity", "code", "step", "resolved_step", "text"]
_MAX_BUCKETS = 512


class WeightsAndBiases(AnyLogger):
    """W&B counts rows, and drops whatever is logged for a row before the present one.

    So our values have an axis of their own and join the user's next row. They get a row to themselves only if the user
    has logged nothing by the time we have values for a later step; the count thus never overtakes the training step.
    """

    takes_histograms = True

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._defined: set[str] = set()
        self._row: int | None = None
        self._findings: list[Finding] = []

    def folder(self) -> str | None:
        folder = self._logger.experiment.dir
        return folder if isinstance(folder, str) else None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._log(step, values)

    def histograms(self, step: int, histograms: Sequence[Histogram]) -> None:
        make = importlib.import_module("wandb").Histogram
        values = {
            f"{PREFIX}/gradients/{one.name}": make(np_histogram=(list(one.counts), [one.minimum, *one.edges]))
            for one in histograms
            if len(one.counts) <= _MAX_BUCKETS
        }
        self._log(step, values)

    def publish(self, report: Report) -> None:
        if report.worst_first != self._findings:
            self._findings = report.worst_first
            rows = [[f.severity, f.code, f.step, f.resolved_step, str(f)] for f in self._findings]
            table = importlib.import_module("wandb").Table(columns=_COLUMNS, data=rows)
            self._log(report.step, {f"{PREFIX}/findings": table})

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        run = self._logger.experiment
        for tag in values.keys() - self._defined:
            run.define_metric(tag, step_metric=_AXIS)
            self._defined.add(tag)
        if step > self._step and run.step == self._row:
            run.log({}, commit=True)
        self._step = max(self._step, step)
        run.log({**values, _AXIS: self._step}, commit=False)
        self._row = run.step
