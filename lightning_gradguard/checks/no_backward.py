"""Backward passes that never run, or that are about to end the run with an error that names nothing."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.checks import gradient_symptoms as say
from lightning_gradguard.observe.observations import NO_GRADIENT, Backward, Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.source.locate import locate_function, locate_stack
from lightning_gradguard.tracing.causes import find_causes


class BackwardWatch:
    """Counts the batches with a backward pass, and the latest without."""

    def __init__(self, patience: int) -> None:
        self.batches = self.idle = 0
        self._patience = patience

    def examine(self, window: Window) -> Iterator[Signal]:
        held = window.parameters.select(window.held) if self.idle or window.idle else []
        # Once there has been a backward pass, a stretch without is likelier to be the data's doing.
        patience = self._patience * (3 if self.batches else 1)
        if len(window.norms):
            if self.idle >= patience:
                yield Recovery(say.NO_GRADIENT, held)
            self.batches, self.idle = self.batches + int(window.spans.sum()), 0
            return
        self.idle += window.idle
        if held and self.idle >= patience:
            manual = window.run.manual
            yield Symptom(
                code=say.NO_GRADIENT,
                severity="warning",
                message=f"{{subjects}} {{gets|get}} no gradient: no backward pass has run for {self.idle} batches",
                subjects=held,
                location=locate_function(getattr(type(window.run.module), "training_step", None)),
                label="this runs no backward pass" if manual else "this returns no loss",
                hint="call `self.manual_backward(loss)`" if manual else "return the loss from `training_step`",
                notes=[] if manual else ["Lightning skips the backward pass when `training_step` returns None"],
            )


def before_crash(backward: Backward) -> Iterator[Symptom]:
    """Name the parameters and lines that torch's own error leaves out."""
    remaining = backward.parameters.select(backward.norms == NO_GRADIENT)
    trace = backward.trace(False)
    if not remaining:
        location = locate_stack(trace.passes[-1].loss.site.stack) if trace and trace.passes else None
        yield say.all_frozen(location, [backward.crash])
        return
    causes = find_causes(trace, trace.mask(remaining)) if trace and trace.passes else []
    for cause in causes:
        assert trace is not None
        subjects = trace.names(cause.parameters)
        remaining = [name for name in remaining if not trace.bits.get(name, 0) & cause.parameters]
        # Without any graph, a layer that is merely unused is not the reason.
        if backward.ran or cause.kind in ("cut", "no_grad") or not any(c.kind in ("cut", "no_grad") for c in causes):
            yield say.explained(cause, subjects, [backward.crash], "error")
    if remaining:
        yield say.unexplained(True, remaining, [backward.crash], "error")
