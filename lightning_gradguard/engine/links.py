"""Whether one fault explains another, so that the second is only a note on the first."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_gradguard.common.names import is_within
from lightning_gradguard.signals import Symptom

_STOP_LEARNING = frozenset({
    "no-gradient", "zero-gradient", "stale-weights", "non-finite", "vanishing-gradient", "exploding-gradient",
    "wrong-gradient", "uncleared-gradient", "batch-mixing", "loss-input", "loss-broadcast", "output-range",
    "learning-rate", "rising-loss", "bad-init", "input-scale", "sorted-data",
})  # fmt: skip
_STATISTICAL = frozenset({"exploding-gradient", "vanishing-gradient", "learning-rate"})


def explains(cause: Symptom, effect: Symptom) -> bool:
    if cause.code == effect.code or cause.severity == "info":
        return False
    if brings_about(cause, effect):
        return True
    if not (cause.code in effect.follows or ("*" in effect.follows and cause.code in _STOP_LEARNING)):
        return False
    if effect.via and cause.subjects:
        return _names_any(cause, effect.via)
    return not cause.contained


def brings_about(cause: Symptom, effect: Symptom) -> bool:
    """A symptom with a traced line of its own is another fault, unless the two share that line or a parameter."""
    if effect.code not in cause.explains:
        return False
    here, there = cause.location, effect.location
    same_line = here is not None and there is not None and (here.file, here.line) == (there.file, there.line)
    return effect.code in _STATISTICAL or same_line or _names_any(cause, effect.subjects)


def _names_any(cause: Symptom, parameters: Sequence[str]) -> bool:
    return any(is_within(name, subject) for subject in cause.subjects for name in parameters)
