"""What a callback keeps of a run, and how that gets back from a spawned process."""

from __future__ import annotations

import json
import os
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_gradguard.common.plain import from_plain, to_plain
from lightning_gradguard.findings import Finding, ProbeResult


class Results:
    """Findings and probe results.

    Lightning returns nothing of a callback from a spawned process, so the child leaves them in a file whose name was
    fixed before it started. That also works when the child raises.

    Attributes:
        original: The results of the callback that this one's was copied from, which get the same.
        in_child: This is a spawned process's copy, which must not take what is left for the parent.
    """

    def __init__(self) -> None:
        self.original: Results | None = None
        self.in_child = False
        self._findings: Sequence[Finding] = ()
        self._probes: Sequence[ProbeResult] = ()
        self._name = f"gradguard-{uuid.uuid4().hex}.json"
        weakref.finalize(self, _remove_if_parent, self._name, os.getpid())

    @property
    def findings(self) -> Sequence[Finding]:
        self._collect()
        return self._findings

    @property
    def probes(self) -> Sequence[ProbeResult]:
        self._collect()
        return self._probes

    def update(self, findings: Sequence[Finding], probes: Sequence[ProbeResult]) -> None:
        self._findings, self._probes = findings, probes
        if self.original is not None:
            self.original.update(findings, probes)

    def hand_over(self) -> None:
        """Leave the results for the parent. Without room for the file, they are still printed and logged."""
        with suppress(OSError):
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="gradguard-", delete=False) as file:
                json.dump(to_plain([self._findings, self._probes]), file)
            os.replace(file.name, _path(self._name))

    def _collect(self) -> None:
        if not self.in_child:
            with suppress(OSError):
                self._take(*json.loads(_path(self._name).read_text(encoding="utf-8")))
                _path(self._name).unlink()

    def state(self) -> dict[str, Any]:
        """Plain data, for a pickle."""
        return {"findings": to_plain(self.findings), "probes": to_plain(self.probes), "file": self._name}

    def restore(self, state: dict[str, Any]) -> None:
        self._name = state["file"]
        self._take(state["findings"], state["probes"])

    def _take(self, findings: list[Any], probes: list[Any]) -> None:
        self.update([from_plain(Finding, f) for f in findings], [from_plain(ProbeResult, p) for p in probes])


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _remove_if_parent(name: str, parent: int) -> None:
    if os.getpid() == parent:
        with suppress(OSError):
            _path(name).unlink()
