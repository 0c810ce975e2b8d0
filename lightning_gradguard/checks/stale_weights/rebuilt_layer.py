"""The rule for layers that are built anew on every step, and so forget their update."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.sign_rule import SignRule
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import LossGraph
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.record import BATCH, Trace


class RebuiltLayer(SignRule):
    """A layer that is built anew on every step is an error as soon as a trace shows where."""

    code = "stale-weights"
    suspected = "a layer that is built anew"

    def sign(self, graph: LossGraph, gradients: Gradients, optimizers: Optimizers) -> Hashable:
        # An inner loop with its own optimizer makes parameters that are meant to last for one batch.
        managed = all(optimizer.managed for optimizer in optimizers)
        return managed and sum(each.name == "Parameter" and not each.parameter for each in graph.operations)

    def explain(self, trace: Trace, gradients: Gradients) -> Iterator[Symptom]:
        made: dict[Stack, list[str]] = {}
        # A copy of the model's own values is a cut, and reported as one.
        for name, value in trace.created:
            if value.flow <= BATCH and value.site.stack:
                made.setdefault(value.site.stack, []).append(name or value.site.module or "")
        for stack, subjects in made.items():
            yield self.error(
                "a layer gets a gradient but no update: it is built anew on every step",
                filter(None, dict.fromkeys(subjects)),
                hint="build it once, in `__init__` or `setup`",
                **at(stack, "this makes new random weights each time"),
            )
