"""What a rule may say. The engine turns it into findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_gradguard.findings import SEVERITY_RANK, Location, Severity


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
        built: The user's own line that builds the layer there, if its arguments are likelier at fault than the call's.
        label: What happens at that line.
        hint: What to do.
        outside_hint: What to do instead if the line is a library's. ``{given}`` stands for what the user passes to it.
        notes: Further facts.
        cause: Tells apart symptoms of one code and line that are different faults.
        part: Joins symptoms of one code and message that are one fault although their lines differ.
        contained: The rest of the model can learn in spite of the fault, so it explains no flat loss.
        follows: The codes of findings that would explain this symptom, which then becomes a note on one of them.
            ``"*"`` stands for those of all built-in checks that can stop a model from learning.
        via: The parameters of which such a finding must name one, because the symptom depends on them.
        explains: The codes of symptoms that this fault brings about. Those that come after it become its notes.
        tentative: Another rank may know more, and then only its symptom counts.
        ranks: The ranks that gave it. The engine fills this in.
        rule: The rule that gave it; likewise.
    """

    code: str
    severity: Severity
    message: str
    subjects: Sequence[str] = ()
    location: Location | None = None
    call: Location | None = None
    built: Location | None = None
    label: str = ""
    hint: str = ""
    outside_hint: str = ""
    notes: Sequence[str] = ()
    cause: str = ""
    part: str = ""
    contained: bool = False
    follows: Sequence[str] = ()
    via: Sequence[str] = ()
    explains: Sequence[str] = ()
    tentative: bool = False
    ranks: Sequence[int] = ()
    rule: str = ""

    def __post_init__(self) -> None:
        """Fail in the check that made the mistake, and leave only plain strings for the checkpoint."""
        if self.severity not in SEVERITY_RANK:
            raise ValueError(f"`severity` must be one of {', '.join(SEVERITY_RANK)}, not {self.severity!r}")
        if not all(place is None or isinstance(place, Location) for place in (self.location, self.call)):
            raise TypeError("`location` and `call` must be a `Location` or None")
        for name in ("code", "message", "label", "hint", "outside_hint", "cause", "part"):
            object.__setattr__(self, name, str(getattr(self, name)))
        for name in ("subjects", "notes", "follows", "via", "explains"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(map(str, value)))


@dataclass(frozen=True)
class Recovery:
    """A symptom has stopped, for these subjects or, with none given, altogether.

    Only ``Check.examine`` yields it. For a rule, the engine derives it from what is no longer yielded.
    """

    code: str
    subjects: Sequence[str] = ()
    ranks: Sequence[int] = ()
    rule: str = ""


@dataclass(frozen=True)
class Unchanged:
    """What the rule has said before still stands, for these subjects or, with None, for all."""

    subjects: Sequence[str] | None = None


@dataclass(frozen=True)
class Undecided:
    """The evidence does not allow a verdict. What the rule has said before stands, and its check has not passed."""

    reason: str


@dataclass(frozen=True)
class TooEarly:
    """The rule's silence does not yet mean that all is well."""

    seen: int
    needed: int
