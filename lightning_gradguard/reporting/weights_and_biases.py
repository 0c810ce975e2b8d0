"""Writes to a W&B run without getting in the way of the user's own steps."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lightning_gradguard.evidence.histograms import Histogram
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.findings import Finding
from lightning_gradguard.reporting.curves import MEDIAN_RATIO, by_step
from lightning_gradguard.reporting.loggers import AnyLogger, LoggerWriter
from lightning_gradguard.reporting.report import PREFIX, Report

_COLUMNS = ["severity", "code", "step", "resolved_step", "text"]
_MAX_BUCKETS = 512


class _OpenRow(LoggerWriter):
    """W&B counts rows, and drops whatever is logged for a row before the present one.

    Any row that we ended could be one that the user has yet to name with ``step=``. So our values only join the open
    row, where a later value replaces an earlier one.
    """

    def __init__(self, logger: Any, position: Callable[[int], int]) -> None:
        super().__init__(logger, position)
        self._wandb = importlib.import_module("wandb")
        self._defined: set[str] = set()

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        run, position = self._logger.experiment, self._position(step)
        row: dict[str, Any] = {}
        # The error says that the user has finished the run.
        with suppress(self._wandb.errors.UsageError):
            for tag, value in values.items():
                name, axis = self._prefixed(tag), self._prefixed(_axis_of(tag))
                if name not in self._defined:
                    run.define_metric(name, step_metric=axis)
                    self._defined.add(name)
                row |= {name: value, axis: position}
            run.log(row, commit=False)


class WeightsAndBiases(_OpenRow, AnyLogger):
    takes_histograms = True

    def folder(self) -> str | None:
        folder = self._logger.experiment.dir
        return folder if isinstance(folder, str) else None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._log(step, values)

    def window(self, window: Window, values: Mapping[str, float]) -> None:
        for step, points in by_step(window, values).items():
            self._log(step, points)

    def histograms(self, step: int, histograms: Sequence[Histogram]) -> None:
        make = self._wandb.Histogram
        values = {
            f"{PREFIX}/gradients/{one.name}": make(np_histogram=(list(one.counts), [one.minimum, *one.edges]))
            for one in histograms
            if len(one.counts) <= _MAX_BUCKETS
        }
        self._log(step, values)


class FindingsTable(_OpenRow):
    """A table is stored as files, which can fail while the curves go on."""

    _findings: Sequence[Finding] = ()

    def publish(self, report: Report) -> None:
        if report.worst_first != list(self._findings):
            self._findings = report.worst_first
            rows = [[f.severity, f.code, f.step, f.resolved_step, str(f)] for f in self._findings]
            self._log(report.step, {f"{PREFIX}/findings": self._wandb.Table(columns=_COLUMNS, data=rows)})


def _axis_of(tag: str) -> str:
    """One row holds values of different steps, so each kind of curve that has its own rhythm has its own axis."""
    _, kind, *name = tag.split("/")
    return f"{PREFIX}/step_of_{kind}" if name or tag == MEDIAN_RATIO else f"{PREFIX}/step"
