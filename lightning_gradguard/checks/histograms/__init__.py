"""Gradient histograms for TensorBoard."""

from __future__ import annotations

from typing import Any

from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.common.settings import Count, positive_int
from lightning_gradguard.evidence.histograms import HistogramSettings


class GradientHistograms(Check):
    """Logs a histogram of each parameter's gradient, unscaled and before clipping.

    Args:
        every_n_steps: The interval. Until it is first reached, histograms are written at steps 0, 10, 20, 40 and so on.
        max_parameters: A model with more parameter tensors gets histograms for this many, evenly spaced.

    Raises:
        ValueError: If an argument is not a whole number of at least 1.

    Example::

        from lightning_gradguard import GradGuard, GradientHistograms

        guard = GradGuard(histograms=GradientHistograms(every_n_steps=100))
    """

    def __init__(self, *, every_n_steps: Count = 500, max_parameters: Count = 256) -> None:
        self.every_n_steps = positive_int("every_n_steps", every_n_steps)
        self.max_parameters = positive_int("max_parameters", max_parameters)

    @override
    def _requests(self) -> dict[str, Any]:
        return {"histograms": HistogramSettings(self.every_n_steps, self.max_parameters)}
