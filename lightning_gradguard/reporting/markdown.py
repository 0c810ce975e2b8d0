"""The report for TensorBoard's Text tab. Whatever comes from the user's code is set as code, so it stays text."""

from __future__ import annotations

import textwrap

from lightning_gradguard.reporting.report import Report


def render(report: Report) -> str:
    parts = [f"## GradGuard: {report.headline}"]
    for finding in report.worst_first:
        state = "" if finding.resolved_step is None else ", resolved"
        parts += [f"**{finding.severity.capitalize()}** at step {finding.step}{state}", _block(str(finding))]
    parts += ["### Checks", _block("\n".join(report.coverage) or "none")]
    if report.probes:
        parts += ["### Probes", _block("\n".join(f"{probe} ({probe.seconds:.2f} s)" for probe in report.probes))]
    return "\n\n".join(parts)


def _block(text: str) -> str:
    """An indented block has no closing mark that the text could contain."""
    return textwrap.indent("\n".join(text.splitlines()), "    ", lambda line: True)
