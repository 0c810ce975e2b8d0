"""What a user is shown, and can do, when the line at fault is unknown or not theirs to edit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lightning_gradguard.findings import CheckStatus, Location
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.frames import origin_of

_UPSTREAM = "try another version of the library, or tell its authors"
_OVERRIDE = "if the library has no setting for that, subclass its model and override this method"
# The other codes' own help is about rates, schedules and data, which the user controls anyway.
_FROM_OUTSIDE = {
    "no-gradient": "check {given}, and which methods and outputs you use",
    "zero-gradient": "check {given}, and the inputs",
    "detached-loss-term": "check {given}, and whether the library offers this value with a gradient",
    "non-finite": "check {given}, the data and masks, the learning rate and the precision",
    "vanishing-gradient": "check {given}: depth, activations, normalisation and initial scale",
    "loss-broadcast": "check the shapes of {given}: the labels need the shape of the predictions",
    "wrong-gradient": _UPSTREAM,
    "uncleared-gradient": _UPSTREAM,
    "batch-mixing": f"check {{given}}, and the order of the axes; if it is right, {_UPSTREAM}",
}
_LOOKED_FOR = {
    "MissingGradients": "missing gradients",
    "StaleWeights": "weights that stand still",
    "GradientScale": "vanishing or exploding gradients",
    "LossInputs": "wrong inputs to the loss",
    "LearningRate": "a rate far too high or low",
    "InitialScale": "a bad initial scale",
}


def ruled_out(statuses: Sequence[CheckStatus]) -> str:
    passed = {status.check for status in statuses if status.outcome == "passed" and "ignored" not in status.detail}
    faults = [words for check, words in _LOOKED_FOR.items() if check in passed]
    return f"looked for, and not found: {', '.join(faults)}" if faults else ""


def in_library(symptom: Symptom) -> bool:
    return symptom.location is not None and origin_of(symptom.location.file) == "library"


def as_shown(symptom: Symptom) -> Symptom:
    """The user's own line takes the place of a library's, which becomes a note."""
    if symptom.location is None or not in_library(symptom):
        return symptom
    own = symptom.built or symptom.call
    hint = symptom.outside_hint or _FROM_OUTSIDE.get(symptom.code, "")
    hint = hint.replace("{given}", "the arguments on this line" if own else "the settings that you give the library")
    if own is None:
        override = f"; {_OVERRIDE}" * (symptom.code == "stale-weights")
        return replace(symptom, hint=hint or symptom.hint + override)
    notes = [_quoted("in the library, at", symptom.location, symptom.label)]
    if symptom.built and symptom.call:
        notes.append(_quoted("your code calls it at", symptom.call))
    where = "in what this line sets up" if symptom.built else "inside this call"
    return replace(
        symptom,
        location=own,
        label=f"the fault is {'probably ' * ('probably' in symptom.label)}{where}",
        hint=hint or "; ".join(filter(None, ["check the arguments on this line", symptom.hint])),
        notes=[*notes, *symptom.notes],
    )


def _quoted(opening: str, location: Location, label: str = "") -> str:
    return f"{opening} {location} in {location.function}{': ' * bool(label)}{label}\n{location.source}".rstrip()
