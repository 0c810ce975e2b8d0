"""What a user can do about a line that is not theirs to edit."""

from __future__ import annotations

from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.frames import origin_of

_FREEZE = "if you do not need this part, freeze it with `requires_grad_(False)`"
_UPSTREAM = "try another version of the library, or tell its authors"
_OVERRIDE = "if the library has no setting for that, subclass its model and override this method"
# The other codes' own help is about rates, schedules and data, which the user controls anyway.
_FROM_OUTSIDE = {
    "no-gradient": f"check the settings that you give the library, and which methods and outputs you use; {_FREEZE}",
    "zero-gradient": f"check the settings and the inputs that you give the library; {_FREEZE}",
    "detached-loss-term": "check whether the library offers this value with a gradient",
    "non-finite": "check the data and masks that you give the library, the learning rate and the precision",
    "vanishing-gradient": "check the library's settings for depth, activations, normalisation and initial scale",
    "wrong-gradient": _UPSTREAM,
    "uncleared-gradient": _UPSTREAM,
    "batch-mixing": f"check the order of the axes that you give the library; if it is right, {_UPSTREAM}",
}


def in_library(symptom: Symptom) -> bool:
    return symptom.location is not None and origin_of(symptom.location.file) == "library"


def advice(symptom: Symptom) -> str:
    if not in_library(symptom):
        return symptom.hint
    if symptom.code == "stale-weights":
        return f"{symptom.hint}; {_OVERRIDE}"
    return _FROM_OUTSIDE.get(symptom.code, symptom.hint)
