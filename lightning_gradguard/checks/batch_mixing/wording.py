"""Puts a leak between samples into words."""

from __future__ import annotations

from collections.abc import Mapping

from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.frames import user_frame
from lightning_gradguard.source.locate import locate_frame, locate_stack
from lightning_gradguard.source.search import definition_of
from lightning_gradguard.tracing.mixing import Leak

_COPIED = "on a copy in eval mode, replacing one sample changed the outputs of others"
_TRACED = "in a traced step, the batch axis was followed from the batch to this operation"
_LABELS_AND_HINTS = {
    "reshape": (
        "`{}` deals one sample's values out to others",
        "a reshape keeps the order of the values; move the batch axis with `permute` or `transpose` first",
    ),
    "normalisation": ("`{}` normalises across the samples", "give it the axis of the features or of the time steps"),
    "sequence": (
        "this layer reads the samples as the steps of one sequence",
        "build the layer with `batch_first=True`, or transpose its input",
    ),
    "statistic": ("`{}` is taken across the samples", "if each sample should have its own, leave out the batch axis"),
}


def symptom_of(leak: Leak, classes: Mapping[str, type], traced: bool = False) -> Symptom:
    label, hint = _LABELS_AND_HINTS[leak.kind]
    own = user_frame(leak.stack)
    function = leak.stack[0].code.co_name if traced and leak.stack else "forward"
    place = "{subjects}" if leak.module else f"`{function}`"
    return Symptom(
        code="batch-mixing",
        severity="info" if leak.kind == "statistic" else "warning",
        message=f"in {place}, one sample's output depends on the other samples",
        subjects=[leak.module] if leak.module else [],
        # One of torch's layers that the step calls directly has no line of its own but where it is built.
        location=locate_stack(leak.stack) or definition_of(leak.module, classes),
        call=locate_frame(own) if own is not None and own is not leak.stack[0] else None,
        label=label.format(leak.operation),
        notes=[_TRACED if traced else _COPIED],
        hint=hint,
    )
