"""Puts the origin of a NaN into words."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import field

from lightning_gradguard.checks.lines import Lines, Place, at
from lightning_gradguard.common import names
from lightning_gradguard.common.records import record
from lightning_gradguard.findings import Severity
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.locate import locate_function
from lightning_gradguard.tracing.nonfinite import Birth

_HINTS = (
    (
        r"(^|_)(eig|svd)",
        "its derivative is infinite where two eigenvalues are equal; add a little noise to the diagonal",
    ),
    (r"weight_norm", "it divides by the norm of the weights, so do not initialise them with zeros"),
    (r"^exp", "subtract the maximum first, or use `logsumexp`, `softmax` or `softplus`"),
    (r"^log(2|10|1p|it)?_?$", "use `log_softmax` or `logsigmoid`, or keep the argument above zero with a clamp"),
    (
        r"^(r?sqrt|pow|std|norm|linalg_(vector_)?norm)",
        "keep the argument away from zero and below, with a small epsilon or a clamp",
    ),
    (r"^(a|arc)(cos|sin|tanh)", "clamp the argument to just inside (-1, 1)"),
    (r"^(true)?div|^reciprocal|^mean", "guard against a denominator of zero, and against an empty selection"),
)


@record
class Account:
    """What was born where. ``what`` can be the subject of a sentence."""

    what: str
    hint: str
    place: Place = field(default_factory=dict)
    notes: Sequence[str] = ()
    may_be_divergence: bool = False
    unexplained: bool = False
    cause: str = ""


def account_of(birth: Birth | None, bad: Sequence[str] = (), lines: Lines | None = None) -> Account:
    kind = "a NaN or Inf" if birth is None else "a NaN" if birth.is_nan else "an Inf"
    if birth is None or birth.place == "batch":
        if bad or birth is not None:
            where = f" ({names.listing(bad)})" if bad else ""
            hint = "clean the data, or mask it before it enters the model"
            return Account(f"{kind} from the batch{where}", hint, cause=f"batch{where}")
        return Account(
            kind, "`torch.autograd.detect_anomaly()` can show the operation", may_be_divergence=True, unexplained=True
        )
    value = birth.value
    if birth.place == "weights":
        if not value.real:
            return Account(f"{kind} from a buffer or another stored tensor", "check where the model's state is updated")
        place = lines.first_optimizer("this optimizer updates them") if lines else {}
        hint = "check the initial weights, the learning rate, and an optimizer's `eps`, which float16 rounds to zero"
        return Account(f"{kind} that was already in the weights", hint, place, may_be_divergence=True)
    hint = next((text for pattern, text in _HINTS if re.search(pattern, value.name)), "")
    notes = [f"the operation runs in `{value.site.module}`"] if value.site.module else []
    if birth.masked:
        label = f"`{value.name}` turns a mask's infinity into NaN"
        hint = "make sure that no row is masked entirely, and that no masked value is multiplied by zero"
        return Account(f"{kind} from the forward pass", hint, at(value.site.stack, label), notes)
    if birth.place == "forward":
        place = at(value.site.stack, f"`{value.name}` gives {kind} from finite inputs")
        generic = "check the range of its inputs"
        return Account(f"{kind} from the forward pass", hint or generic, place, notes, may_be_divergence=True)
    place = at(value.site.stack, f"the derivative of `{value.name}` is not finite here")
    if birth.backward is not None:
        place = {"location": locate_function(birth.backward), "label": f"this gives {kind} from a finite gradient"}
    if math.isnan(value.largest or 0):
        notes.append("its result has NaNs too; `where` or a mask keeps them out of the loss, but not of the gradient")
        hint = "make the input safe before the operation, not the output after it"
    hint = hint or "keep its input away from the point where the slope is infinite"
    return Account(f"{kind} from the backward pass", hint, place, notes, may_be_divergence=True)


def divergence(account: Account, growth: float, lines: Lines) -> Account:
    """The operation that overflowed first is not at fault, so it is only a note."""
    notes = [f"the gradient norm had grown by a factor of {growth:.0e}"]
    if account.place.get("location"):
        notes.append(f"the first operation to fail is at {account.place['location']}")
    place = lines.first_optimizer("its steps are too large")
    return Account("an overflow from divergence", "lower the learning rate, or set `gradient_clip_val`", place, notes)


def symptom_of(account: Account, severity: Severity, message: str, subjects: Sequence[str]) -> Symptom:
    return Symptom(
        code="non-finite",
        severity=severity,
        message=message,
        subjects=subjects,
        notes=account.notes,
        hint=account.hint,
        cause=account.cause,
        tentative=account.unexplained,
        **account.place,
    )
