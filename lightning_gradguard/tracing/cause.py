"""The answer to "where, and why"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lightning_gradguard.findings import Location
from lightning_gradguard.source.frames import Stack, origin_of, user_frame
from lightning_gradguard.source.locate import locate_frame, locate_stack

Kind = Literal["cut", "no_grad", "dropped", "uncalled", "routed", "zero", "noise", "zero weights", "satisfied"]


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Why some parameters lack a gradient, or a loss term has none.

    Attributes:
        parameters: Their bits in the trace.
        call: The user's own line, when ``location`` is inside a library.
        built: The user's own line that builds the layer there, if its arguments are likelier at fault than the call's.
        outside_hint, part: As in ``Symptom``.
        certain: It is traced, not guessed.
        factor: The bit of the parameter whose zeros multiply the gradient away.
        scheduled: It is a factor that the epoch or step switches.
    """

    kind: Kind
    parameters: int
    location: Location | None = None
    call: Location | None = None
    built: Location | None = None
    label: str = ""
    notes: Sequence[str] = ()
    hint: str = ""
    outside_hint: str = ""
    part: str = ""
    certain: bool = True
    factor: int = 0
    scheduled: bool = False

    @property
    def line(self) -> object:
        """Equal for causes that are one finding."""
        return self.location and (self.location.file, self.location.line, self.built)


def place(stack: Stack, location: Location | None = None) -> dict[str, Any]:
    """The ``location`` and ``call`` of a cause at the top of a stack, or at a given line near it."""
    location = location or locate_stack(stack)
    in_library = location is not None and origin_of(location.file) == "library"
    own = user_frame(stack) if in_library else None
    return {"location": location, "call": locate_frame(own) if own else None}
