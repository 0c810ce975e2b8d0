"""What a check may say. Diagnosis turns symptoms into findings; the rest goes straight to the report."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_gradguard.findings import SEVERITY_RANK, Location, ProbeResult, Severity


@dataclass(frozen=True, kw_only=True)
class Symptom:
    """Something that a check found wrong. Saying it again while it is open changes nothing.

    Attributes:
        code: One of the check's ``codes``.
        severity: ``"info"``, ``"warning"`` or ``"error"``.
        message: One lower-case line. ``{subjects}`` stands for the subjects that ``ignore`` leaves, and
            ``{gets|get}`` for the word that fits one or several of them.
        subjects: Dotted names of parameters or modules.
        location: The line to blame.
        call: The user's own line that leads there, when that is inside a library.
        label: What happens at that line.
        hint: What to do.
        notes: Further facts.
        cause: Tells apart symptoms of one code and line that are different faults.
        contained: The fault cannot explain trouble elsewhere, as an unused layer cannot explain a flat loss.
        follows: The codes of findings that would explain this symptom, which then becomes a note on one of them.
            ``"*"`` stands for any code.
        tentative: Another rank may know more, and then only its symptom counts.
        ranks: The ranks that gave it. Checks leave this alone.
    """

    code: str
    severity: Severity
    message: str
    subjects: Sequence[str] = ()
    location: Location | None = None
    call: Location | None = None
    label: str = ""
    hint: str = ""
    notes: Sequence[str] = ()
    cause: str = ""
    contained: bool = False
    follows: Sequence[str] = ()
    tentative: bool = False
    ranks: Sequence[int] = ()

    def __post_init__(self) -> None:
        """Fail in the check that made the mistake, and leave only plain strings for the checkpoint."""
        if self.severity not in SEVERITY_RANK:
            raise ValueError(f"`severity` must be one of {', '.join(SEVERITY_RANK)}, not {self.severity!r}")
        if not all(place is None or isinstance(place, Location) for place in (self.location, self.call)):
            raise TypeError("`location` and `call` must be a `Location` or None")
        for name in ("code", "message", "label", "hint", "cause"):
            object.__setattr__(self, name, str(getattr(self, name)))
        for name in ("subjects", "notes", "follows"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(map(str, value)))


@dataclass(frozen=True)
class Recovery:
    """A symptom has stopped, for these subjects or, with none given, altogether."""

    code: str
    subjects: Sequence[str] = ()
    ranks: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Histogram:
    """The finite values of one tensor, counted in buckets that end at ``edges``."""

    name: str
    minimum: float
    maximum: float
    total: float
    total_of_squares: float
    edges: Sequence[float]
    counts: Sequence[float]


Signal = Symptom | Recovery | ProbeResult | Histogram


def failure(part: str, error: BaseException) -> Symptom:
    """What to say when a part of GradGuard raised."""
    return Symptom(
        code="check-failed",
        severity="warning",
        message=f"`{part}` raised {type(error).__name__} and is switched off; training goes on",
        subjects=[part],
        notes=["".join(traceback.format_exception(error)).rstrip()],
        cause=part,
        contained=True,
    )


def skipped(what: str, message: str) -> Symptom:
    """What to say when a part of GradGuard cannot work in this run."""
    return Symptom(code="check-skipped", severity="info", message=message, cause=what)


def untraced(reason: object) -> Symptom:
    return skipped("tracing", f"steps are not traced, so findings come without lines: {reason}")
