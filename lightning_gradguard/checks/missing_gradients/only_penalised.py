"""The rule for weights that have a gradient only because the loss holds a penalty on them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lightning_gradguard.checks.missing_gradients import wording as say
from lightning_gradguard.checks.missing_gradients.exemptions import idle_experts
from lightning_gradguard.checks.missing_gradients.penalties import reached_by
from lightning_gradguard.common import names
from lightning_gradguard.engine.rule import Rule, Verdict, per_parameter, setting, unsaved
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import Graphs
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Floats, Mask, Parameters
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.signals import Symptom, Unchanged, Undecided
from lightning_gradguard.source.search import methods_of
from lightning_gradguard.tracing.causes import find_causes
from lightning_gradguard.tracing.penalties import with_gradient, without_penalties
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.reuse import cuts_under_penalty

# The gradient from data jumps from batch to batch. That of a penalty follows the weights, and mostly shrinks.
_RISE, _FALL = 0.1, 0.5
_MAX_HARMLESS = 4


class OnlyPenalised(Rule):
    """Behind a weight penalty, an unused layer, a dropped result and a zero gradient are warnings after about 60."""

    code = "no-gradient"
    needs = (Graphs, Traces, Gradients, Optimizers)
    patience: int = setting(50)
    # What a penalty and the data reach in the latest graphs, and what the data has reached in any.
    penalised: Mask = per_parameter(bool)
    on_data: Mask = per_parameter(bool)
    used: Mask = per_parameter(bool)
    # For how many batches the gradient's norm has not jumped; its latest and its largest value in that time.
    steady: Floats = per_parameter()
    last: Floats = per_parameter()
    peak: Floats = per_parameter()
    # It has jumped before; it has been traced since; it has jumped after a report.
    jumped: Mask = per_parameter(bool)
    settled: Mask = per_parameter(bool)
    returns: Mask = per_parameter(bool)
    looks: int = unsaved(int)
    harmless: int = unsaved(int)

    def judge(self, graphs: Graphs, traces: Traces, gradients: Gradients, optimizers: Optimizers) -> Iterator[Verdict]:
        parameters = gradients.parameters
        if found := [reached_by(graph) for graph in graphs.fresh if graph.complete]:
            self.on_data = parameters.mask({name for on_data, _ in found for name in on_data})
            self.penalised = parameters.mask({name for _, penalised in found for name in penalised})
            self.used |= self.on_data
        if not (self.penalised.any() or self.reported):
            return
        reported = parameters.mask(self.reported)
        lasting = reported & ~self._count(gradients) & self.penalised
        self.returns |= reported & ~lasting
        yield Unchanged(parameters.select(lasting))
        free = self.penalised & gradients.held & ~(lasting | self.settled)
        ripe = free & (self.steady >= self.patience * (1 + self.jumped))
        # Healthy biases and gains often get nothing from the data.
        leading = ripe & (self.peak > 0) & (~self.on_data | parameters.matrices & (self.harmless < _MAX_HARMLESS))
        suspicion = Suspicion(self.looks, deep=True)
        if leading.any() and (trace := traces.of(suspicion)) is not None:
            symptoms = list(self._explain(trace, parameters, ripe, leading, len(optimizers) > 1))
            self.looks, self.harmless = self.looks + 1, self.harmless + (not symptoms)
            self.settled |= ripe
            yield from symptoms
            return
        if leading.any():
            yield suspicion
        unseen = free & ~self.used & parameters.matrices & (self.batches >= self.patience)
        if not self.reported and (doubtful := parameters.select(leading | unseen)):
            listed = names.describe(doubtful, parameters.names)
            yield Undecided(f"a penalty on {listed} hides whether the data gives any gradient")

    def _count(self, gradients: Gradients) -> Mask:
        """Returns where the norm has jumped in this window."""
        jumps = np.zeros_like(self.jumped)
        for norms, span in zip(gradients.norms, gradients.spans, strict=True):
            read = np.isfinite(norms) & (norms >= 0)
            change = np.where(read & (self.steady > 0), norms - self.last, 0)
            jump = (change > _RISE * self.peak) | (-change > _FALL * self.peak)
            self.last = np.where(read, norms, self.last)
            self.peak = np.maximum(self.peak * ~jump, self.last)
            self.steady = self.steady * ~jump + span * read
            jumps |= jump
        self.jumped |= jumps
        self.settled &= ~jumps
        return jumps

    def _explain(
        self, trace: Trace, parameters: Parameters, ripe: Mask, leading: Mask, taking_turns: bool
    ) -> Iterator[Symptom]:
        data = without_penalties(trace)
        suspects = trace.mask(parameters.select(ripe)) & trace.reached & ~with_gradient(data)
        absent = suspects & ~data.reached & trace.mask(parameters.select(~self.on_data))
        learning = self.on_data & ~ripe
        chains = {name for name, kind in trace.classes.items() if kind.__name__ == "Sequential"}
        idle = trace.mask(parameters.select(idle_experts(parameters, ripe, learning, learning, chains)))
        wanted = {
            "dropped": absent,
            "uncalled": absent & _in_idle_layers(trace) & ~trace.mask(parameters.select(self.returns)),
            "zero": suspects & ~idle,
        }
        causes = find_causes(data, absent | suspects & data.reached)
        causes = [cause for cause in causes if cause.parameters & wanted.get(cause.kind, 0)]
        # With one optimizer, the graph alone gives a cut away.
        for cause in [*causes, *(cuts_under_penalty(trace, absent) if taking_turns else ())]:
            if cause.parameters & trace.mask(parameters.select(leading)):
                yield say.linked(say.only_penalised(cause, trace.names(cause.parameters)), cause, trace)


def _in_idle_layers(trace: Trace) -> int:
    """The parameters of torch's layers that never ran. Any other may be meant for the penalty alone, as a prior's."""
    kinds = {name: kind for name, kind in trace.classes.items() if name not in trace.calls}
    layers = {name for name, kind in kinds.items() if "Parameter" not in kind.__name__ and not any(methods_of(kind))}
    return trace.mask(name for name in trace.bits if names.parent(name) in layers - {""})
