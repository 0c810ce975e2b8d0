"""Everything that is known at one step, and what a writer of it looks like."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_gradguard.evidence.histograms import Histogram
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.findings import Finding, ProbeResult
from lightning_gradguard.reporting.summary import Summary

PREFIX = "gradguard"


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Summary):
    """The cumulative state of a run.

    Attributes:
        frozen: The modules and parameters that require no gradient.
    """

    step: int
    probes: Sequence[ProbeResult] = ()
    frozen: Sequence[str] = ()

    @property
    def final(self) -> bool:
        return self.ending is not None


class Writer:
    """A destination. Each method does nothing unless overridden."""

    takes_histograms = False
    takes_parameter_curves = False

    def announce(self, findings: Sequence[Finding]) -> None:
        """These findings are new, or worse than before."""

    def publish(self, report: Report) -> None:
        """The report has changed."""

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """One point on each of several curves, by full tag."""

    def window(self, window: Window, values: Mapping[str, float]) -> None:
        """A window has closed, and gave these points."""
        self.scalars(window.step, values)

    def histograms(self, step: int, histograms: Sequence[Histogram]) -> None:
        """Gradient histograms."""
