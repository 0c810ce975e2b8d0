"""Writes through the Trainer's own loggers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_gradguard.reporting.markdown import render
from lightning_gradguard.reporting.report import PREFIX, Report, Writer
from lightning_gradguard.signals import Histogram


class AnyLogger(Writer):
    """Every logger takes scalars."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._logger.log_metrics(dict(values), step=step)


class TensorBoard(AnyLogger):
    takes_histograms = True

    def histograms(self, step: int, histograms: Sequence[Histogram]) -> None:
        for histogram in histograms:
            self._logger.experiment.add_histogram_raw(
                f"{PREFIX}/gradients/{histogram.name}",
                min=histogram.minimum,
                max=histogram.maximum,
                num=sum(histogram.counts),
                sum=histogram.total,
                sum_squares=histogram.total_of_squares,
                bucket_limits=histogram.edges,
                bucket_counts=histogram.counts,
                global_step=step,
            )

    def publish(self, report: Report) -> None:
        # One tag holds the whole report, because TensorBoard keeps only a sample of a tag's steps.
        self._logger.experiment.add_text(f"{PREFIX}/report", render(report), global_step=report.step)
        self._logger.experiment.flush()


def writer_for(logger: Any) -> Writer:
    # By name, since `lightning` and `pytorch_lightning` each have their own classes.
    kinds = {kind.__name__ for kind in type(logger).__mro__}
    return TensorBoard(logger) if "TensorBoardLogger" in kinds else AnyLogger(logger)
