"""The rule for missing gradients that are about to end the run."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.checks.missing_gradients import wording as say
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.crashes import NO_GRAPH, Crash
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.numerics import NO_GRADIENT
from lightning_gradguard.signals import Symptom, Unchanged
from lightning_gradguard.source.locate import locate_stack
from lightning_gradguard.tracing.causes import find_causes


class BeforeCrash(Rule):
    """A loss without a graph, and DDP's error about unused parameters, get their names and line before torch raises."""

    code = "no-gradient"
    needs = (Crash | None, Gradients | None)
    crashed: bool = unsaved(bool)

    def judge(self, crash: Crash | None, gradients: Gradients | None) -> Iterator[Verdict]:
        if crash is not None:
            self.crashed = True
            yield from _symptoms(crash)
        elif self.crashed or gradients is None or not len(gradients.norms):
            yield Unchanged()
        elif self.reported:  # in a resumed run
            yield Unchanged(gradients.parameters.select((gradients.norms == NO_GRADIENT).all(axis=0)))


def _symptoms(crash: Crash) -> Iterator[Symptom]:
    trace = crash.trace if crash.trace and crash.trace.passes else None
    remaining, notes = crash.missing, [crash.reason] * bool(crash.reason)
    if not remaining:
        yield say.all_frozen(locate_stack(trace.losses[-1].site.stack) if trace else None, notes)
        return
    if trace is not None:
        causes = find_causes(trace, trace.mask(remaining))
        cuts = [cause for cause in causes if cause.kind in ("cut", "no_grad")]
        # Without any graph, a layer that is merely unused is not the reason.
        for cause in cuts if cuts and crash.reason == NO_GRAPH else causes:
            yield say.explained(cause, trace.names(cause.parameters), notes, "error")
        remaining = [name for name in remaining if not any(trace.mask([name]) & cause.parameters for cause in causes)]
    if remaining:
        yield say.unexplained(True, remaining, notes, "error")
