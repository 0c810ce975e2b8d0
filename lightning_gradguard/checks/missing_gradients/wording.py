"""Puts what a trace found into words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_gradguard.findings import Location, Severity
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.frames import origin_of
from lightning_gradguard.tracing.cause import Cause
from lightning_gradguard.tracing.paths import cut_along_with, is_bypassed
from lightning_gradguard.tracing.record import Trace

NO_GRADIENT = "no-gradient"
_ZERO_GRADIENT = "zero-gradient"
_DETACHED_TERM = "detached-loss-term"

_MESSAGES = {
    "cut": "{subjects} {gets|get} no gradient",
    "dropped": "{subjects} {gets|get} no gradient: the result is dropped",
    "uncalled": "{subjects} {gets|get} no gradient: {it has|they have} not been used yet",
    "noise": "the gradient of {subjects} is almost zero",
    **dict.fromkeys(("zero", "zero weights", "satisfied"), "the gradient of {subjects} is zero"),
}


def _is_proven(cause: Cause) -> bool:
    """A traced cut in the user's own code. A library's authors may well have meant theirs."""
    own = cause.location is not None and origin_of(cause.location.file) == "user"
    return cause.kind == "cut" and cause.certain and own


def explained(
    cause: Cause, subjects: Sequence[str], notes: Sequence[str] = (), severity: Severity | None = None
) -> Symptom:
    """A missing gradient with its traced cause."""
    zero = cause.kind in ("zero", "noise", "zero weights", "satisfied")
    return Symptom(
        code=_ZERO_GRADIENT if zero else NO_GRADIENT,
        severity="info" if cause.scheduled else severity or ("error" if _is_proven(cause) else "warning"),
        message=_MESSAGES.get(cause.kind, _MESSAGES["cut"]),
        subjects=subjects,
        notes=[*cause.notes, *notes],
        **_line_and_help(cause),
        contained=cause.kind == "uncalled",
        follows=("stale-weights",) if cause.kind == "zero weights" else (),
    )


def linked(symptom: Symptom, cause: Cause, trace: Trace, stuck: int = 0) -> Symptom:
    """It may block the way to the loss together with other stuck parameters, unless it has no part in the loss."""
    contained = symptom.contained or is_bypassed(trace, cause.parameters | stuck * (cause.kind != "dropped"))
    # Where no operation is sure to have made the zero, a cut on another of their ways is the better cause.
    if cause.kind == "zero" and not cause.certain and (others := cut_along_with(trace, cause.parameters)):
        return replace(symptom, contained=contained, follows=(NO_GRADIENT,), via=trace.names(others))
    return replace(symptom, contained=contained, via=trace.names(cause.factor))


def no_longer_used(symptom: Symptom) -> Symptom:
    label = symptom.label.replace("has not been", "is no longer").replace("has not reached", "no longer reaches")
    message = "{subjects} {gets|get} no gradient: {it is|they are} no longer used"
    return replace(symptom, message=message, label=label.removesuffix(" yet"))


def unexplained(
    absent: bool, subjects: Sequence[str], notes: Sequence[str] = (), severity: Severity = "warning"
) -> Symptom:
    """A gradient that is None, or else zero, for a reason that no trace has shown."""
    if absent:
        hint = "look for a layer that is never called, a result that is dropped, a `detach` or a `no_grad`"
        return Symptom(
            code=NO_GRADIENT, severity=severity, message=_MESSAGES["cut"], subjects=subjects, notes=notes, hint=hint
        )
    return Symptom(
        code=_ZERO_GRADIENT,
        severity="warning",
        message=_MESSAGES["zero"],
        subjects=subjects,
        notes=notes,
        hint="look for a dead ReLU, a saturated clamp, rounding, or a product with zero",
    )


def all_frozen(location: Location | None, notes: Sequence[str]) -> Symptom:
    return Symptom(
        code=NO_GRADIENT,
        severity="error",
        message="the loss has no gradient, because every parameter is frozen",
        location=location,
        notes=notes,
        hint="call `requires_grad_(True)` on the parameters that should learn",
    )


def only_penalised(cause: Cause, subjects: Sequence[str]) -> Symptom:
    message = "{subjects} {gets|get} no gradient from the data, only from a penalty on the weights"
    return replace(explained(cause, subjects, severity="warning"), message=message)


def cut_lookup(cause: Cause, subjects: Sequence[str], others_alive: bool) -> Symptom:
    """Where two networks share a table, one of them is often meant to leave it alone."""
    if others_alive:
        message = "{subjects} {gets|get} no gradient from one of {its|their} lookups"
    else:
        message = "{subjects} {gets|get} no gradient as an embedding, only from the layer that is tied to {it|them}"
    return replace(explained(cause, subjects, severity="info" if others_alive else "warning"), message=message)


def detached_term(cause: Cause, subjects: Sequence[str]) -> Symptom:
    return Symptom(
        code=_DETACHED_TERM,
        severity="error" if _is_proven(cause) else "warning",
        message="a term of the loss depends on {subjects} but carries no gradient",
        subjects=subjects,
        notes=[*cause.notes, "the term changes the logged loss, but not what the model learns"],
        contained=True,
        **_line_and_help(cause),
    )


def _line_and_help(cause: Cause) -> dict[str, Any]:
    fields = ("location", "call", "built", "label", "hint", "outside_hint", "part")
    return {name: getattr(cause, name) for name in fields}
