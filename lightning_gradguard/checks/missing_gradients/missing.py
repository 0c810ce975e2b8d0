"""What the rules for absent and for zero gradients share: the counting, the trace and the waiting."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lightning_gradguard.checks.missing_gradients import wording as say
from lightning_gradguard.checks.missing_gradients.exemptions import cancelled_biases, idle_experts
from lightning_gradguard.engine.rule import Rule, Verdict, per_parameter, setting
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.numerics import FROZEN, NO_GRADIENT
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Floats, Mask, Parameters
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.findings import Severity
from lightning_gradguard.signals import Symptom, Unchanged
from lightning_gradguard.tracing.cause import Cause
from lightning_gradguard.tracing.causes import cut_off, find_causes
from lightning_gradguard.tracing.record import Trace

# A gradient this much smaller than the largest may be rounding noise.
_TINY = 1e-4
# The share of the patience after which a step is traced.
_TRACE_AHEAD = 0.6
_TRACED_AFTER, _PROVEN_AFTER = 2, 5


class MissingRule(Rule):
    """Judges the parameters that an optimizer holds and whose gradient is None or zero.

    Attributes:
        missing, faint: For how many batches the gradient has been None or zero; that, or tiny.
        absent: It has been None on all those on which it is missing.
        gaps: In how many batches it was missing altogether.
        pausing, longest_pause: A trace has shown that it is not called; the longest such time that has ended.
        alive, once_real: It has been above zero; it has been more than tiny.
        noise: What was reported is a tiny gradient.
        returns: It has come back after a report.
        excused, routed, by_hand: A trace found no fault; a router passes it over; the weights are set without one.
        loss_is_zero: It was so throughout the last window that had any loss.
    """

    needs = (Gradients, Traces, Optimizers, Updates | None, Losses | None)
    every_window = True
    patience: int = setting(50)
    missing: Floats = per_parameter()
    missing_since: Floats = per_parameter()
    faint: Floats = per_parameter()
    faint_since: Floats = per_parameter()
    gaps: Floats = per_parameter()
    longest_pause: Floats = per_parameter()
    pausing: Mask = per_parameter(bool)
    alive: Mask = per_parameter(bool)
    once_real: Mask = per_parameter(bool)
    absent: Mask = per_parameter(bool)
    noise: Mask = per_parameter(bool)
    returns: Mask = per_parameter(bool)
    excused: Mask = per_parameter(bool)
    routed: Mask = per_parameter(bool)
    by_hand: Mask = per_parameter(bool)
    loss_is_zero: bool = False

    def own(self, missing: Mask, faint: Mask) -> tuple[Mask, Mask]:
        """Of the parameters whose gradient is missing, and of those where it may be noise, the ones that it judges."""
        raise NotImplementedError

    def judge(
        self,
        gradients: Gradients,
        traces: Traces,
        optimizers: Optimizers,
        updates: Updates | None,
        losses: Losses | None,
    ) -> Iterator[Verdict]:
        parameters = gradients.parameters
        reported = parameters.mask(self.reported)
        if len(gradients.norms):
            reported &= self._count(gradients, updates, reported)
        if losses is not None and len(losses.values):
            self.loss_is_zero = bool((np.abs(losses.values) < 1e-6).all())
        yield Unchanged(parameters.select(reported))
        missing, noisy = self._suspects(gradients, traces, reported)
        if not (missing | noisy).any():
            return
        idle = self._idle(parameters, missing)
        suspicions, trace = self._suspicions(traces, parameters, missing, noisy, idle)
        yield from suspicions
        if trace is None:
            if not any(map(traces.awaited, suspicions)):
                yield from self._without_cause(gradients, updates, missing & ~idle)
            return
        # Under layer drop every layer seems to take turns, but an idle one has no say in the loss.
        missing &= ~idle | parameters.mask(trace.names(cut_off(trace)))
        # Biases and gains may share a matrix's cause, but healthy ones are often noise.
        tiny = (self.faint >= _TRACE_AHEAD * self.patience) & ~(missing | self.absent | reported) & noisy.any()
        missing_bits = trace.mask(parameters.select(missing))
        stuck = trace.mask(parameters.select(self.missing >= _TRACED_AFTER))
        explained = np.zeros_like(missing)
        for cause in find_causes(trace, missing_bits, trace.mask(parameters.select(tiny))):
            caused = parameters.mask(trace.names(cause.parameters))
            explained |= caused
            # Weights that start at zero hold back the others for one step only, unless they get no gradient either.
            passing = cause.kind == "zero weights" and traces.only and not cause.factor & missing_bits
            if (caused & (missing | parameters.matrices)).any() and not passing:
                symptoms = self._with_cause(gradients, optimizers, cause, caused)
                yield from (say.linked(symptom, cause, trace, stuck) for symptom in symptoms)
        self.excused |= noisy & ~explained
        yield from self._without_cause(gradients, updates, missing & ~explained)

    @property
    def _ripe(self) -> Mask:
        return self.missing >= self.patience * (1 + self.alive)

    def _count(self, gradients: Gradients, updates: Updates | None, reported: Mask) -> Mask:
        """Returns where the gradient has not come back in this window."""
        norms, held = gradients.norms, gradients.to_learn
        missing = ((norms == NO_GRADIENT) | (norms == 0)) & held
        faint = missing | ((gradients.relative_sizes < _TINY) & held)
        # A streak counts as one of None only if all of it was.
        self.absent = (self.absent | (self.missing == 0) | ~missing.all(axis=0)) & (norms[-1] == NO_GRADIENT)
        self.absent &= ~((norms == 0) & np.logical_and.accumulate(missing[::-1])[::-1]).any(axis=0)
        back = self.pausing & ~missing.all(axis=0)
        self.longest_pause = np.maximum(self.longest_pause, (self.missing + gradients.batches) * back)
        self.pausing &= ~back
        gradients.extend_streak(self.missing, self.missing_since, holds=missing, breaks=~missing)
        gradients.extend_streak(self.faint, self.faint_since, holds=faint, breaks=~faint)
        self.alive |= ~(norms <= 0).all(axis=0)
        self.once_real |= (~faint & (norms != FROZEN) & held).any(axis=0)
        self.gaps += gradients.spans @ missing
        # No optimizer moves weights without a gradient, so these are kept up by hand, like a moving average.
        by_hand = (norms == NO_GRADIENT).all(axis=0) & ((self.missing > gradients.batches) | ~self.alive)
        by_hand &= updates is not None and updates.moved
        self.by_hand = (self.by_hand | by_hand) & (self.missing > 0)
        lasts: Mask = np.where(self.noise, faint, missing).all(axis=0) & ~by_hand
        self.returns |= reported & ~lasts
        self.noise &= lasts
        self.excused &= faint.all(axis=0) & ~(reported & ~lasts)
        return lasts

    def _suspects(self, gradients: Gradients, traces: Traces, reported: Mask) -> tuple[Mask, Mask]:
        """Those whose gradient has been missing, or possibly noise, long enough for a closer look."""
        parameters, lead = gradients.parameters, _TRACE_AHEAD * self.patience
        free = ~(reported | self.excused | self.by_hand | self.routed) & (self.missing >= self.longest_pause)
        missing = free & (self.missing >= np.where(self.absent & ~self.alive, min(_TRACED_AFTER, lead), lead))
        noisy = free & ~missing & (self.faint >= lead) & ~self.once_real & ~self.absent & parameters.matrices
        # Only a trace tells noise from a gradient that is just small.
        traceable = (traces.possible or bool(traces.answers or traces.only)) and not traces.compiled
        missing, noisy = self.own(missing, noisy & traceable)
        if missing.any():
            missing &= ~cancelled_biases(parameters, missing & ~self.absent, self.alive & (self.missing < lead))
            # A margin loss that every sample satisfies is zero, and so are its gradients.
            if self.loss_is_zero:
                missing &= self.absent | ~self.alive
        return missing, noisy

    def _idle(self, parameters: Parameters, missing: Mask) -> Mask:
        learning = self.alive & (self.missing < _TRACE_AHEAD * self.patience)
        return idle_experts(parameters, missing, learning & (self.gaps >= 3), learning)

    def _suspicions(
        self, traces: Traces, parameters: Parameters, missing: Mask, noisy: Mask, idle: Mask
    ) -> tuple[list[Suspicion], Trace | None]:
        """What to ask for, and the trace that can speak of all the suspects, if it is there."""
        # Experts that rest now and then are no reason to trace again and again.
        onsets = np.where(noisy, self.faint_since, self.missing_since)[missing & ~idle | noisy]
        onset = float(onsets.max(initial=-1))
        if traces.compiled:
            # Tracing compiled code takes an eager step, which only a certain fault justifies.
            suspicions = [Suspicion(onset, deep=True, certain=True)] * bool((missing & self._ripe).any())
        else:
            suspicions = [Suspicion(onset, deep=not self.absent[missing | noisy].all())]
            trace = traces.of(suspicions[0])
            if trace is not None and not trace.deep and trace.reached & trace.mask(parameters.select(missing)):
                suspicions.append(Suspicion(onset, deep=True))
        return suspicions, traces.of(suspicions[-1]) if suspicions else None

    def _with_cause(
        self, gradients: Gradients, optimizers: Optimizers, cause: Cause, caused: Mask
    ) -> Iterator[Symptom]:
        if cause.kind == "routed":
            self.routed |= caused
            return
        if cause.kind == "satisfied":
            self.excused |= caused & self.alive
            caused &= ~self.alive
        if cause.kind == "uncalled":
            self.pausing |= caused
            # What has come back before takes turns, like the head of one task among several.
            caused &= ~self.returns
        # With several optimizers, a part may be cut off on purpose while it is another's turn.
        steady = cause.kind == "cut" and cause.certain and len(optimizers) == 1
        wait: Floats = self.patience * np.where(self.alive & (cause.kind not in ("cut", "zero", "noise")), 2.0, 1.0)
        wait[~self.alive & steady] = 1 if gradients.final else min(_PROVEN_AFTER, self.patience)
        streak = np.maximum(self.missing, self.faint * (cause.kind in ("zero", "noise")))
        if (caused & (streak >= wait)).any():
            self.noise[caused] = self.missing[caused] < self.faint[caused]
            nothing_trains = (caused & ~self.alive)[gradients.to_learn].all()
            severity: Severity | None = "error" if nothing_trains else None
            symptom = say.explained(cause, gradients.parameters.select(caused), self._onset(caused), severity)
            yield say.no_longer_used(symptom) if cause.kind == "uncalled" and self.alive[caused].all() else symptom

    def _without_cause(self, gradients: Gradients, updates: Updates | None, missing: Mask) -> Iterator[Symptom]:
        if (ripe := missing & self._ripe).any():
            absent, fed = self.code == say.NO_GRADIENT, np.asarray((gradients.norms > 0).any(axis=0))
            symptom = say.unexplained(absent, gradients.parameters.select(ripe), self._onset(ripe))
            all_stale = not absent and fed.any() and updates is not None and updates.still[fed].all()
            if all_stale:
                symptom = replace(symptom, follows=("stale-weights",), via=gradients.parameters.select(fed))
            # Nothing is known of the ways through the model, so only a large part of it explains a flat loss.
            yield replace(symptom, contained=2 * int(ripe.sum()) < int(gradients.to_learn.sum()))

    def _onset(self, chosen: Mask) -> list[str]:
        late = chosen & self.once_real & (self.missing > 0)
        return [f"this began at step {self.missing_since[late].min():.0f}"] if late.any() else []
