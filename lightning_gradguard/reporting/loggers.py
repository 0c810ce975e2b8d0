"""Writes through loggers that take little more than scalars."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from lightning_gradguard.reporting.document import FILE_NAME, as_json
from lightning_gradguard.reporting.report import Report, Writer
from lightning_gradguard.reporting.terminal import full_text


class AnyLogger(Writer):
    """Every logger takes scalars."""

    takes_parameter_curves = True

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._step = 0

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
        self._logger.log_metrics(dict(values), step=self._step)


class Table(AnyLogger):
    """In a CSV file each curve is a column, which every row of the user's would have to carry."""

    takes_parameter_curves = False

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        table = self._logger.experiment
        rows, columns = list(table.metrics), list(table.metrics_keys)
        try:
            super().scalars(step, values)
            self._logger.save()
        except OSError:
            # Our row would stay in the buffer and fail again, inside Lightning.
            table.metrics, table.metrics_keys = rows, columns
            raise


class MLflow(AnyLogger):
    """Gets the report as artifacts. It has no histograms."""

    def folder(self) -> None:
        return None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        # Lightning warns about any other character, and MLflow rejects longer names.
        super().scalars(step, {re.sub(r"[^\w/. -]", "_", tag, flags=re.ASCII)[:250]: x for tag, x in values.items()})

    def publish(self, report: Report) -> None:
        self._logger.experiment.log_text(self._logger.run_id, as_json(report), FILE_NAME)
        self._logger.experiment.log_text(self._logger.run_id, full_text(report), "gradguard.txt")
