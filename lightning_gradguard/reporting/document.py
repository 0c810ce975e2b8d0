"""The report as JSON. docs/report.md describes the format."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from lightning_gradguard.common.plain import to_plain
from lightning_gradguard.findings import Finding

if TYPE_CHECKING:
    from lightning_gradguard.reporting.report import Report

FORMAT = 1
FILE_NAME = "gradguard.json"


def document(report: Report) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "headline": report.headline,
        "step": int(report.step),
        "batches": report.batches,
        "final": report.final,
        "ending": report.ending,
        "findings": [_finding(finding) for finding in report.worst_first],
        "probes": to_plain(list(report.probes)),
        "checks": to_plain(list(report.checks)),
        "frozen": list(report.frozen),
        "trains": list(report.trains),
        "remarks": list(report.remarks),
    }


def as_json(report: Report) -> str:
    return json.dumps(document(report), indent=2) + "\n"


def _finding(finding: Finding) -> dict[str, Any]:
    data: dict[str, Any] = to_plain(finding)
    if finding.location is not None:
        data["location"]["short"] = str(finding.location)
    return data
