"""Writes through loggers that take little more than scalars."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning_gradguard.evidence.window import Window
from lightning_gradguard.reporting.curves import by_step
from lightning_gradguard.reporting.document import FILE_NAME, as_json
from lightning_gradguard.reporting.report import Report, Writer


class LoggerWriter(Writer):
    """Writes through one of Lightning's loggers.

    Args:
        logger: That logger.
        position: Where a step lies on the axis of the user's curves.
    """

    def __init__(self, logger: Any, position: Callable[[int], int]) -> None:
        self._logger, self._position = logger, position

    def _prefixed(self, tag: str) -> str:
        """The name that the logger's ``log_metrics`` would give it."""
        prefix = getattr(self._logger, "_prefix", "")
        return f"{prefix}{self._logger.LOGGER_JOIN_CHAR}{tag}" if prefix else tag


class AnyLogger(LoggerWriter):
    """Every logger takes scalars."""

    takes_parameter_curves = True
    _step = 0

    def folder(self) -> str | None:
        """Where this run's files go. For a logger that does not say, it is where Lightning puts checkpoints."""
        logger = self._logger
        if isinstance(logger.log_dir, str | os.PathLike):
            return str(logger.log_dir)
        if not isinstance(logger.save_dir, str | os.PathLike):
            return None
        version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
        return os.path.join(logger.save_dir, str(logger.name), version)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        # A probe's verdict arrives some steps late, and many loggers expect steps in order.
        self._step = max(self._step, step)
        self._logger.log_metrics(dict(values), step=self._position(self._step))


class Table(AnyLogger):
    """In a CSV file each curve is a column, which every row of the user's would have to carry."""

    takes_parameter_curves = False

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        table = self._logger.experiment
        rows, columns = list(table.metrics), list(table.metrics_keys)
        try:
            if local := local_path(table.log_dir):
                local.mkdir(parents=True, exist_ok=True)
            super().scalars(step, values)
            self._logger.save()
        except OSError:
            # Our row would stay in the buffer and fail again, inside Lightning.
            table.metrics, table.metrics_keys = rows, columns
            raise


class MLflow(AnyLogger):
    """It has no histograms."""

    def folder(self) -> None:
        return None

    def window(self, window: Window, values: Mapping[str, float]) -> None:
        for step, points in by_step(window, values).items():
            self._step = step  # MLflow takes steps in any order
            self.scalars(step, points)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        # Lightning warns about any other character, and MLflow rejects longer names.
        room = 250 - len(self._prefixed(""))
        super().scalars(step, {re.sub(r"[^\w/. -]", "_", tag, flags=re.ASCII)[:room]: x for tag, x in values.items()})


class MLflowArtifacts(LoggerWriter):
    """Training waits for an upload, so there is one only when a warning or an error changes, and at the end."""

    _alerts: frozenset[tuple[object, ...]] = frozenset()

    def publish(self, report: Report) -> None:
        alerts = frozenset(
            (f.code, f.severity, f.step, f.subjects, f.location, f.resolved_step)
            for f in report.findings
            if f.severity != "info"
        )
        if report.final or alerts != self._alerts:
            self._alerts = alerts
            self._logger.experiment.log_text(self._logger.run_id, as_json(report), FILE_NAME)
            self._logger.experiment.log_text(self._logger.run_id, report.in_full() + "\n", "gradguard.txt")


def local_path(location: str | os.PathLike[str]) -> Path | None:
    """None on another file system. As in Lightning, ``~`` is the home folder."""
    location = os.fspath(location).removeprefix("file://")
    return None if "://" in location else Path(os.path.expanduser(location))
