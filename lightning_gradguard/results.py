"""What a callback keeps of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightning_gradguard.findings import Finding, ProbeResult


class Results:
    """Findings and probe results.

    Attributes:
        original: The results of the callback that this one's was copied from, which get the same.
    """

    def __init__(self) -> None:
        self.findings: Sequence[Finding] = ()
        self.probes: Sequence[ProbeResult] = ()
        self.original: Results | None = None

    def update(self, findings: Sequence[Finding], probes: Sequence[ProbeResult]) -> None:
        self.findings, self.probes = findings, probes
        if self.original is not None:
            self.original.update(findings, probes)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "original": None}
