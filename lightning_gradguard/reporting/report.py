"""Everything that is known at one step, and what a writer of it looks like."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lightning_gradguard.evidence.histograms import Histogram
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.findings import SEVERITY_RANK, CheckStatus, Finding, ProbeResult

PREFIX = "gradguard"

Ending = Literal["finished", "stopped", "interrupted", "crashed"]
_CUT_SHORT = {
    "stopped": "; `action` stopped the run",
    "interrupted": "; the run was interrupted",
    "crashed": "; the run crashed",
}


@dataclass(frozen=True, kw_only=True)
class Report:
    """The cumulative state of a run.

    Attributes:
        batches: How many batches this call of ``fit`` has seen.
        ending: How training has ended, if it has. It is ``"stopped"`` only by ``action``.
        frozen: The modules and parameters that require no gradient.
        trains: A line or two on which weights learn.
        remarks: Further lines for the summary.
    """

    step: int
    batches: int
    ending: Ending | None = None
    findings: Sequence[Finding] = ()
    probes: Sequence[ProbeResult] = ()
    checks: Sequence[CheckStatus] = ()
    frozen: Sequence[str] = ()
    trains: Sequence[str] = ()
    remarks: Sequence[str] = ()

    @property
    def final(self) -> bool:
        return self.ending is not None

    @property
    def errors(self) -> int:
        """How many are open."""
        return sum(finding.severity == "error" and finding.resolved_step is None for finding in self.findings)

    @property
    def worst_first(self) -> list[Finding]:
        return sorted(self.findings, key=lambda f: (f.resolved_step is not None, -SEVERITY_RANK[f.severity], f.step))

    @property
    def headline(self) -> str:
        counts = Counter(finding.severity for finding in self.findings if finding.resolved_step is None)
        parts = [f"{counts[kind]} {kind}{'s' * (counts[kind] > 1)}" for kind in ("error", "warning") if counts[kind]]
        resolved = sum(f.resolved_step is not None and f.severity != "info" for f in self.findings)
        batches = f"{self.batches} batch{'es' * (self.batches != 1)}"
        standing = " and ".join(parts) or f"no {'open ' * bool(resolved)}errors or warnings"
        undecided = sum(status.outcome == "too few steps" for status in self.checks)
        caveat = f"; too few steps for {undecided} check{'s' * (undecided > 1)}" if undecided and not parts else ""
        caveat = _CUT_SHORT.get(self.ending or "", "") + caveat
        return f"{standing} after {batches}" + f" ({resolved} resolved)" * bool(resolved) + caveat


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
