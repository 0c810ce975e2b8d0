"""What GradGuard tells its user, as plain data that every other module may import."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import Any, Literal

Severity = Literal["info", "warning", "error"]
Verdict = Literal["passed", "failed", "inconclusive"]

SEVERITY_RANK: dict[str, int] = {"info": 0, "warning": 1, "error": 2}
_COLOURS = {"info": "#888", "warning": "#d98e04", "error": "#d33"}


@dataclass(frozen=True)
class Location:
    """A place in source code.

    Attributes:
        file: The path of the file, or the name of a notebook cell.
        line: The line number, from 1.
        function: The qualified name of the enclosing function.
        source: The text of the line without its indentation; empty if the code that ran cannot be recovered.
        span: The start and end of the expression within ``source``, where Python gives columns.
    """

    file: str
    line: int
    function: str = ""
    source: str = ""
    span: tuple[int, int] | None = None

    def __str__(self) -> str:
        return f"{_short_path(self.file)}:{self.line}"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One diagnosis. ``str(finding)`` is the block that the terminal shows.

    Attributes:
        code: The kind of fault, such as ``"no-gradient"``.
        severity: ``"info"``, ``"warning"`` or ``"error"``. It never drops.
        message: What is wrong, in one line.
        subjects: The dotted names of the parameters or modules concerned.
        step: When it was found, on the axis of Lightning's logged scalars.
        location: The line to blame, if one is known.
        label: What happens at that line.
        hint: What to do.
        notes: Further facts, among them the symptoms that follow from this cause.
        resolved_step: When it stopped being true, if it has.
    """

    code: str
    severity: Severity
    message: str
    subjects: tuple[str, ...] = ()
    step: int = 0
    location: Location | None = None
    label: str = ""
    hint: str = ""
    notes: tuple[str, ...] = ()
    resolved_step: int | None = None

    def __str__(self) -> str:
        when = f"step {self.step}"
        if self.resolved_step is not None:
            when += f", resolved at step {self.resolved_step}"
        lines = [f"{self.severity}[{self.code}]: {self.message} ({when})"]
        margin = " " * (len(str(self.location.line)) if self.location else 1)
        if self.location:
            lines += _excerpt(self.location, self.label, margin)
        remarks = [("note", note) for note in self.notes] + [("help", self.hint)] * bool(self.hint)
        for kind, text in remarks:
            lines.append(f"{margin} = {kind}: " + text.replace("\n", f"\n{margin}         "))
        return "\n".join(lines)

    def in_one_line(self) -> str:
        """In the form that editors turn into a link."""
        place = f"{self.location}: " if self.location else ""
        return f"{place}{self.severity}: {' '.join(self.message.split())} ({self.code})"

    def as_html(self, unfolded: bool) -> str:
        """One line, which unfolds to the rest of the terminal's block."""
        style = f"border-left:4px solid {_COLOURS[self.severity]};padding:2px 8px;margin:6px 0;text-align:left"
        return (
            f'<details class="tex2jax_ignore mathjax_ignore" style="{style}"{" open" * unfolded}>'
            f'<summary style="display:list-item;cursor:pointer">{escape(self.in_one_line())}</summary>'
            f'<pre style="overflow-x:auto;white-space:pre;margin:6px 0">{escape(str(self))}</pre></details>'
        )

    def _repr_html_(self) -> str:
        return self.as_html(unfolded=True)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython shows the items of a list, such as ``guard.findings``, with this."""
        printer.text(str(self))


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """The outcome of comparing one backward with float64 finite differences. It is true only if it passed.

    Attributes:
        subject: The name of the module or function.
        verdict: ``"passed"``, ``"failed"`` or ``"inconclusive"``.
        reason: Why, in a sentence.
        seconds: How long the probe took.
    """

    subject: str
    verdict: Verdict
    reason: str
    seconds: float

    def __bool__(self) -> bool:
        return self.verdict == "passed"

    def __str__(self) -> str:
        return f"`{self.subject}` {self.verdict}: {self.reason}"


@dataclass(frozen=True)
class CheckStatus:
    """How a check stands. One that was skipped since there is nothing for it to find has ``applies`` off."""

    check: str
    outcome: Literal["passed", "found", "skipped", "too few steps"]
    detail: str = ""
    applies: bool = True

    def __str__(self) -> str:
        if self.outcome == "found":
            return f"found {self.detail}"
        return f"{self.outcome} ({self.detail})" if self.detail else self.outcome


class GradGuardError(RuntimeError):
    """Ends ``fit`` under ``action="raise"``.

    Attributes:
        findings: The findings that triggered the action.
    """

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__("\n\n".join(map(str, self.findings)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.findings,)


def _excerpt(location: Location, label: str, margin: str) -> list[str]:
    lines = [f"{margin}--> {location}" + (f" in {location.function}" if location.function else "")]
    if not location.source:
        return lines + [f"{margin} | {label}"] * bool(label)
    source = location.source.replace("\t", " ")
    start, end = location.span or (0, len(source))
    carets = " " * _width(source[:start]) + "^" * max(1, _width(source[start:end]))
    bar = f"{margin} |"
    return [*lines, bar, f"{location.line} | {source}", f"{bar} {carets} {label}".rstrip(), bar]


def _width(text: str) -> int:
    """Count terminal columns, so that carets stay under the expression in any script."""
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _short_path(file: str) -> str:
    try:
        relative = os.path.relpath(file)
    except (ValueError, OSError):  # another drive, or the working directory is gone
        return file
    return file if relative.startswith("..") else relative
