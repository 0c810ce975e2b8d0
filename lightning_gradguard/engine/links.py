"""Whether one fault explains another, so that the second is only a note on the first."""

from __future__ import annotations

from lightning_gradguard.common.names import is_within
from lightning_gradguard.signals import Symptom

_STOP_LEARNING = frozenset({
    "no-gradient", "zero-gradient", "stale-weights", "non-finite", "vanishing-gradient", "exploding-gradient",
    "wrong-gradient", "uncleared-gradient", "batch-mixing",
})  # fmt: skip


def explains(cause: Symptom, effect: Symptom) -> bool:
    fitting = cause.code in effect.follows or ("*" in effect.follows and cause.code in _STOP_LEARNING)
    if not fitting or cause.code == effect.code or cause.severity == "info":
        return False
    if effect.via and cause.subjects:
        return any(is_within(name, subject) for subject in cause.subjects for name in effect.via)
    return not cause.contained
