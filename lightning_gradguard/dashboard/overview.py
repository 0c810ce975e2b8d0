"""How a run stands, in few enough words to send for every run with every answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any


def standing(report: Mapping[str, Any]) -> dict[str, Any]:
    """static/verdict.js puts it into words."""
    findings = [finding for finding in report["findings"] if finding["severity"] != "info"]
    alerts = [finding for finding in findings if finding["resolved_step"] is None]
    severities = Counter(finding["severity"] for finding in alerts)
    outcomes = Counter(status["outcome"] for status in report["checks"])
    return {
        "step": report["step"],
        "final": report["final"],
        "ending": report.get("ending"),
        "errors": severities["error"],
        "warnings": severities["warning"],
        "resolved": len(findings) - len(alerts),
        "undecided": outcomes["too few steps"],
        "skipped": outcomes["skipped"],
        # A report has its findings worst first.
        "worst": _in_short(alerts[0]) if alerts else None,
    }


def _in_short(finding: Mapping[str, Any]) -> dict[str, Any]:
    place = finding["location"] and finding["location"]["short"]
    return {"severity": finding["severity"], "code": finding["code"], "message": finding["message"], "place": place}
