"""How a run stands, in a few lines to act on. Needs no torch, so that a report file can be shown anywhere."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Literal

from lightning_gradguard.common.plain import from_plain
from lightning_gradguard.findings import SEVERITY_RANK, CheckStatus, Finding

Ending = Literal["finished", "stopped", "interrupted", "crashed"]
_CUT_SHORT = {
    "stopped": "; `action` stopped the run",
    "interrupted": "; the run was interrupted",
    "crashed": "; the run crashed",
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary:
    """It prints as text, and shows as HTML in a notebook.

    Attributes:
        batches: How many batches the run has seen; 0 if there was none, or it is not known.
        ending: How training has ended, if it has. It is ``"stopped"`` only by ``action``.
        findings: All of them, also those that have resolved.
        checks: How each check stands.
        trains: A line or two on which weights learn.
        remarks: Further lines.
    """

    batches: int = 0
    ending: Ending | None = None
    findings: Sequence[Finding] = ()
    checks: Sequence[CheckStatus] = ()
    trains: Sequence[str] = ()
    remarks: Sequence[str] = ()

    @property
    def errors(self) -> int:
        """How many are open."""
        return sum(finding.severity == "error" and finding.resolved_step is None for finding in self.findings)

    @property
    def worst_first(self) -> list[Finding]:
        return sorted(self.findings, key=lambda f: (f.resolved_step is not None, -SEVERITY_RANK[f.severity], f.step))

    @property
    def open_findings(self) -> list[Finding]:
        return [finding for finding in self.worst_first if finding.resolved_step is None]

    @property
    def headline(self) -> str:
        if not (self.batches or self.findings or self.ending):
            return "no training has been watched"
        counts = Counter(finding.severity for finding in self.open_findings)
        parts = [f"{counts[kind]} {kind}{'s' * (counts[kind] > 1)}" for kind in ("error", "warning") if counts[kind]]
        resolved = sum(f.resolved_step is not None and f.severity != "info" for f in self.findings)
        after = f" after {self.batches} batch{'es' * (self.batches != 1)}" * bool(self.batches or self.ending)
        standing = " and ".join(parts) or f"no {'open ' * bool(resolved)}errors or warnings"
        undecided = sum(status.outcome == "too few steps" for status in self.checks)
        caveat = f"; too few steps for {undecided} check{'s' * (undecided > 1)}" if undecided and not parts else ""
        caveat = _CUT_SHORT.get(self.ending or "", "") + caveat
        return standing + after + f" ({resolved} resolved)" * bool(resolved) + caveat

    @property
    def coverage(self) -> list[str]:
        """The lines below the open findings: what has resolved, what passed, what did not look, and what trains."""
        resolved = [f for f in self.findings if f.resolved_step is not None and f.severity != "info"]
        codes = ", ".join(dict.fromkeys(finding.code for finding in resolved))
        passed = ", ".join(
            status.check + f" ({status.detail})" * ("ignored" in status.detail)
            for status in self.checks
            if status.outcome == "passed"
        )
        unjudged = [
            f"{status.check}: {status}"
            for status in self.checks
            if status.applies and status.outcome in ("skipped", "too few steps")
        ]
        lines = [f"resolved: {codes}"] * bool(codes) + [f"passed: {passed}"] * bool(passed)
        return [*lines, *unjudged, *self.trains, *self.remarks]

    def __str__(self) -> str:
        lines = [*(finding.in_one_line() for finding in self.open_findings), *self.coverage]
        return printable("\n  ".join([f"GradGuard: {self.headline}", *lines]))

    __repr__ = __str__

    def in_full(self) -> str:
        """The summary and all findings, as the terminal shows them."""
        return printable("\n\n".join([str(self), *map(str, self.worst_first)]))

    def _repr_html_(self) -> str:
        findings = "".join(finding.as_html(unfolded=not rank) for rank, finding in enumerate(self.open_findings))
        lines = "".join(f"<div>{escape(line)}</div>" for line in self.coverage)
        # The classes keep MathJax from reading dollar signs.
        opening = '<div class="tex2jax_ignore mathjax_ignore" style="text-align:left">'
        return f"{opening}<p><b>GradGuard: {escape(self.headline)}</b></p>{findings}{lines}</div>"


def read_summary(data: Mapping[str, Any]) -> Summary:
    """From the keys of a report file. Those that an earlier release did not write are left empty."""
    return Summary(
        batches=data["batches"],
        ending=data.get("ending"),
        findings=[from_plain(Finding, each) for each in data["findings"]],
        checks=[from_plain(CheckStatus, each) for each in data["checks"]],
        trains=data.get("trains", ()),
        remarks=data["remarks"],
    )


def printable(text: str) -> str:
    """The user's names and lines must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
