"""What a callback keeps of a run, and how that gets back from a spawned process."""

from __future__ import annotations

import json
import os
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_gradguard.common.plain import from_plain, to_plain
from lightning_gradguard.findings import Finding, ProbeResult
from lightning_gradguard.reporting.summary import Summary, read_summary


class Results:
    """Findings and probe results.

    Lightning returns nothing of a callback from a spawned process, so the child leaves them in a file whose name was
    fixed before it started. That also works when the child raises.

    A fit of a copy of the callback, or one that overlaps another, has a branch, so that no model hides another's fault.

    Attributes:
        model: The name of the trained module's class, if it is known.
        in_child: This is a spawned process's copy, which must not take what is left for the parent.
    """

    def __init__(self) -> None:
        self.model = ""
        self._branches: list[Results] = []
        self._is_of_fit = False
        self.in_child = False
        self._findings: Sequence[Finding] = ()
        self._probes: Sequence[ProbeResult] = ()
        self.note_summary(Summary())
        self._name = f"gradguard-{uuid.uuid4().hex}.json"
        weakref.finalize(self, _remove_if_parent, self._name, os.getpid())

    @property
    def findings(self) -> Sequence[Finding]:
        fits = self._fits() or [self]
        return [
            replace(finding, notes=(*finding.notes, f"this is in a fit of `{fit.model}`"))
            if len(fits) > 1 and fit.model
            else finding
            for fit in fits
            for finding in fit._findings
        ]

    @property
    def probes(self) -> Sequence[ProbeResult]:
        return [probe for fit in self._fits() or [self] for probe in fit._probes]

    @property
    def summary(self) -> Summary:
        """With the findings of all fits, and the checks of the latest."""
        return replace((self._fits() or [self])[-1]._summary, findings=self.findings)

    def note_summary(self, summary: Summary, check: str | None = None) -> None:
        """With the name of a check, only its part counts."""
        self._whole, self._check = summary, check

    @property
    def _summary(self) -> Summary:
        """Without the findings, which are kept by themselves."""
        whole = self._whole
        checks = [status for status in whole.checks if self._check in (None, status.check)]
        return Summary(
            batches=whole.batches, ending=whole.ending, checks=checks, trains=whole.trains, remarks=whole.remarks
        )

    def branch(self) -> Results:
        """It shows what these do until it has a fit of its own."""
        branch = Results()
        branch.in_child = self.in_child
        self._collect()
        branch._findings, branch._probes = self._findings, self._probes
        branch.note_summary(self._summary)
        self._branches.append(branch)
        return branch

    def enter_child(self) -> None:
        self.in_child = True
        for branch in self._branches:
            branch.enter_child()

    def start_afresh(self) -> Results:
        for fit in self._fits():
            fit._is_of_fit = False
        return self

    def _fits(self) -> list[Results]:
        self._collect()
        return [self] * self._is_of_fit + [fit for branch in self._branches for fit in branch._fits()]

    def update(self, findings: Sequence[Finding], probes: Sequence[ProbeResult]) -> None:
        self._findings, self._probes, self._is_of_fit = findings, probes, True

    def hand_over(self) -> None:
        """Leave the results for the parent. Without room for the file, they are still printed and logged."""
        with suppress(OSError):
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="gradguard-", delete=False) as file:
                json.dump(to_plain([self._findings, self._probes, self._summary]), file)
            os.replace(file.name, _path(self._name))

    def _collect(self) -> None:
        if not self.in_child:
            with suppress(OSError):
                self._take(*json.loads(_path(self._name).read_text(encoding="utf-8")))
                _path(self._name).unlink()

    def state(self) -> dict[str, Any]:
        """Plain data, for a pickle."""
        parts = {"findings": self.findings, "probes": self.probes, "summary": replace(self.summary, findings=())}
        return {**to_plain(parts), "file": self._name}

    def restore(self, state: dict[str, Any]) -> None:
        self._name = state["file"]
        self._take(state["findings"], state["probes"], state.get("summary"))
        self._is_of_fit = False

    def _take(self, findings: list[Any], probes: list[Any], summary: dict[str, Any] | None) -> None:
        self.note_summary(read_summary(summary) if summary else Summary())
        self.update([from_plain(Finding, f) for f in findings], [from_plain(ProbeResult, p) for p in probes])


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _remove_if_parent(name: str, parent: int) -> None:
    if os.getpid() == parent:
        with suppress(OSError):
            _path(name).unlink()
