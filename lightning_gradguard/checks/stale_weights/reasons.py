"""Why weights stand still: each reason in turn claims the parameters that it explains."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_gradguard.checks.lines import Lines, Place, at, scheduler_name
from lightning_gradguard.checks.rates import decayed_as_planned, too_few_updates
from lightning_gradguard.checks.stale_weights.stillness import Stillness
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.numerics import NO_GRADIENT
from lightning_gradguard.evidence.optimizers import Optimizers, OptimizerState, Rate
from lightning_gradguard.evidence.parameters import HALVES, Mask
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.findings import Severity
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.calls import sets_rate, statements_in
from lightning_gradguard.source.conditions import longest_accumulation, runs_for_a_while, steps_in_phases
from lightning_gradguard.tracing.record import Trace

_REAL_GRADIENT = 1e-3
# By hand, gradients may well be accumulated over 128 batches.
_LONGEST_ACCUMULATION = 138
_LONGEST_WRITTEN_ACCUMULATION = 1100  # if the source shows that it is meant
_FIRST_UPDATES = 3
_FIRST_EPOCH = 100
_REBINDS = re.compile(r"^(\w+) = \1\b.*\.grad\b")
_RESOLUTION = {"bfloat16": 1e-2, "float16": 1e-3}


class Reasons:
    """Looks for the reasons behind one window's stale parameters.

    Attributes:
        pending: How many more batches a verdict would take on those for which ``symptoms`` has given no reason yet.
    """

    def __init__(
        self,
        counts: Stillness,
        stale: Mask,
        gradients: Gradients,
        updates: Updates,
        optimizers: Optimizers,
        model: Model,
        trace: Trace | None,
    ) -> None:
        self._counts, self._patience, self._open = counts, counts.patience, stale.copy()
        self._gradients, self._updates, self._optimizers, self._model = gradients, updates, optimizers, model
        self._lines = Lines(model, optimizers, trace)
        self.pending = 0

    def symptoms(self) -> Iterator[Symptom]:
        yield from self._unregistered()
        yield from self._in_no_optimizer()
        yield from self._skipped_by_scaler()
        for optimizer in self._optimizers if self._model.manual else ():
            self._await_step(optimizer)
        for optimizer in self._optimizers:
            yield from self._never_stepped(optimizer)
        for optimizer in self._optimizers:
            yield from self._swapped(optimizer)
            yield from self._stepped_too_soon(optimizer)
        yield from self._erased()
        # A warm-up from zero moves nothing with its first update.
        if too_few_updates(self._optimizers, self._model, enough=_FIRST_UPDATES):
            self._wait_for_more(self._open & ~self._counts.has_moved)
        for optimizer in self._optimizers:
            for indices, rate in optimizer.groups:
                yield from self._without_rate(optimizer, self._mask(indices), rate)
        yield from self._overwritten()
        for optimizer in self._optimizers:
            yield from self._not_applied(optimizer)
        yield from self._rounded_away()

    def _claim(
        self,
        mask: Mask,
        severity: Severity,
        reason: str,
        *,
        effect: str = "no update",
        notes: Sequence[str] = (),
        cause: str = "",
        contained: bool = False,
        may_pass: bool = False,
        **details: Any,
    ) -> Iterator[Symptom]:
        """A symptom for those of ``mask`` that have no reason yet. A fault that ``may_pass`` by itself is no error."""
        mask = mask & self._open
        if not mask.any():
            return
        self._open &= ~mask
        counts = self._counts
        if severity == "warning" and not may_pass and self._is_whole_network(mask):
            severity, contained = "error", False
        if counts.has_moved[mask].all() and (counts.waiting > 0)[mask].all():
            notes = [*notes, f"the weights have stood still since about step {counts.waiting_since[mask].min():.0f}"]
        yield Symptom(
            code="stale-weights",
            severity=severity,
            message=f"{{subjects}} {{gets|get}} a gradient but {effect}: {reason}",
            subjects=self._gradients.parameters.select(mask),
            notes=notes,
            cause=cause or reason,
            contained=contained,
            **details,
        )

    def _is_whole_network(self, mask: Mask) -> bool:
        """Whether it is all that one optimizer is there to train, and has never moved."""
        fed = (self._gradients.norms > 0).any(axis=0)
        networks = [optimizer.members & fed for optimizer in self._optimizers]
        return any(each.any() and mask[each].all() and not self._counts.has_moved[each].any() for each in networks)

    def _name(self, optimizer: OptimizerState) -> str:
        number = next(index for index, other in enumerate(self._optimizers) if other is optimizer)
        return f"`{optimizer.name}`" + f" (optimizer {number})" * (len(self._optimizers) > 1)

    def _wait(self, mask: Mask, batches: float) -> bool:
        """Put off the verdict if the parameters have not yet stood still for this long."""
        remaining = int(batches - self._counts.waiting[mask & self._open].max(initial=0))
        if remaining > 0 and (mask & self._open).any():
            self._open &= ~mask
            self.pending = max(self.pending, remaining)
        return remaining > 0

    def _mask(self, indices: Sequence[int]) -> Mask:
        mask = np.zeros_like(self._open)
        mask[list(indices)] = True
        return mask

    def _unregistered(self) -> Iterator[Symptom]:
        unregistered = ~self._gradients.held & ~self._gradients.parameters.registered & self._open
        self._open &= ~(unregistered & self._lines.differentiated())
        for place, assigned in self._lines.assignments(unregistered):
            yield from self._claim(
                assigned,
                "error",
                "{it is|they are} not registered with the model",
                notes=["`parameters()` and the checkpoint miss whatever is kept in a plain list, dict or tensor"],
                hint="use `nn.ModuleList`, `nn.ModuleDict` or `nn.Parameter`, and convert a tensor before wrapping it",
                **place,
            )

    def _in_no_optimizer(self) -> Iterator[Symptom]:
        loose = ~self._gradients.held
        for optimizer in self._optimizers:
            if optimizer.strangers and optimizer.managed:
                built = self._lines.optimizer(optimizer, "this takes the parameters that exist at that time")
                place = self._lines.replacement(loose & self._open, built)
                yield from self._claim(
                    loose,
                    "error",
                    f"`{optimizer.name}` holds other objects",
                    notes=[
                        f"the model lacks {optimizer.strangers} of the tensors in the optimizer",
                        *place.pop("notes", ()),
                    ],
                    hint="create or replace layers before `configure_optimizers` runs: in `__init__` or `setup`",
                    **place,
                )
        # Weights that once moved without an optimizer, like a target network's, are set by hand.
        self._open &= ~(loose & self._counts.has_moved & ~self._counts.was_held)
        if not len(self._optimizers):
            rebinding = next(iter(statements_in(self._model.training, _REBINDS)), None)
            yield from self._claim(
                loose,
                "error",
                "no optimizer steps, and nothing else changes {it|them}",
                hint="step an optimizer, or update in place: `p -= rate * p.grad` under `torch.no_grad()`",
                location=rebinding,
                label="this gives the name a new tensor, and leaves the parameter as it is",
            )
        built = self._lines.optimizer(self._lines.nearest_optimizer(loose & self._open), "this leaves them out")
        yield from self._claim(
            loose,
            "error",
            "{it is|they are} in no optimizer",
            hint="give the optimizer every parameter that should learn; freeze the rest with `requires_grad_(False)`",
            **self._lines.replacement(loose & self._open, built),
        )

    def _skipped_by_scaler(self) -> Iterator[Symptom]:
        scale = self._gradients.loss_scale
        if scale is None or np.isfinite(self._gradients.norms).all(axis=1).any():
            return
        if scale >= 1 and self._counts.waiting.max() < 3 * self._patience:
            self._open[:] = False  # the scale is still on its way down
        yield from self._claim(
            self._open,
            "error",
            "the loss scaler skips every step",
            notes=[f"the gradients are never finite, and the scale has fallen to {scale:.3g}"],
            hint="find the operation that gives NaN or Inf, or use `bf16-mixed`, which has the range of float32",
        )

    def _await_step(self, optimizer: OptimizerState) -> None:
        """The weights are compared before the window's last step, which may be the first after a long accumulation."""
        if optimizer.last_step == self._gradients.step:
            before = -1 if optimizer.step_before is None else optimizer.step_before
            self._wait_for_more(optimizer.members & (before < self._counts.waiting_since))

    def _wait_for_more(self, mask: Mask) -> None:
        self._wait(mask, self._counts.waiting.max() + 1)

    def _never_stepped(self, optimizer: OptimizerState) -> Iterator[Symptom]:
        idle = optimizer.members & self._open & (self._counts.waiting >= self._patience)
        for other in self._optimizers:
            if other.last_step is not None:
                idle &= ~(other.members & (other.last_step > self._counts.waiting_since))
        if not idle.any():
            return
        stepped = [other for other in self._optimizers if not other.managed and other.last_step is not None]
        wrong = next((other for other in stepped if other.strangers), None)
        if wrong is not None:
            yield from self._claim(
                idle,
                "error",
                "the optimizer that is stepped holds other objects",
                notes=[
                    f"the model lacks {wrong.strangers} of the tensors in the stepped `{wrong.name}`",
                    f"the `{optimizer.name}` that holds the model is never stepped",
                ],
                hint="step the optimizer that `self.optimizers()` returns",
                **at(wrong.stepped_at, "this steps an optimizer that holds other objects"),
            )
            return
        growth = self._gradients.norms[-1][idle] / np.maximum(self._counts.first_norm[idle], 1e-30)
        piling_up = bool(np.median(growth) > 2.5)
        # One of several optimizers may be waiting for its phase.
        others_step = any(other.last_step is not None for other in self._optimizers)
        longest: float = _LONGEST_ACCUMULATION if piling_up else 3 * self._patience * others_step
        if piling_up and self._model.manual and not self._gradients.final:
            written = min(longest_accumulation(self._model.training), _LONGEST_WRITTEN_ACCUMULATION)
            longest = max(longest, 3 * optimizer.gap or written)
        if self._model.manual and self._wait(idle, longest):
            return
        place = self._lines.missing_step(optimizer)
        if others_step and steps_in_phases(self._model.training):
            yield from self._held_still(idle, place)
        yield from self._claim(
            idle,
            "warning" if others_step or piling_up else "error",
            f"{self._name(optimizer)} is {'never' if optimizer.last_step is None else 'no longer'} stepped",
            hint="call `optimizer.step()` after the backward pass"
            if self._model.manual
            else "an override of `optimizer_step` must call `optimizer.step(closure=optimizer_closure)`",
            may_pass=piling_up and not others_step,
            **place,
        )

    def _swapped(self, optimizer: OptimizerState) -> Iterator[Symptom]:
        reached = self._lines.reached_before_step(optimizer)
        others = [other for other in self._optimizers if (other.members & reached).any()]
        if len(others) == 1 and not (optimizer.members & reached).any():
            yield from self._claim(
                optimizer.members & (self._counts.erased > 0),
                "error",
                "the optimizers are swapped",
                notes=[
                    f"{self._name(optimizer)} steps after the backward pass that is meant for {self._name(others[0])}"
                ],
                hint="after each backward pass, step the optimizer of the network that its loss is meant to train",
                **self._lines.unpacking(optimizer),
            )

    def _stepped_too_soon(self, optimizer: OptimizerState) -> Iterator[Symptom]:
        # A Trainer does not tell of a direct `backward()`.
        if self._model.loop and optimizer.before_pass:
            yield from self._claim(
                optimizer.members,
                "error",
                "the optimizer steps before the backward pass",
                hint="the order is `zero_grad()`, `backward()`, `step()`",
                **at(optimizer.stepped_at, "this comes too soon"),
            )

    def _held_still(self, mask: Mask, place: Place) -> Iterator[Symptom]:
        hint = "nothing, if that is meant: the other weights learn meanwhile"
        yield from self._claim(mask, "info", "{it is|they are} held still for now", hint=hint, contained=True, **place)

    def _erased(self) -> Iterator[Symptom]:
        erased, cleared = (self._counts.erased > 0), self._counts.applied == NO_GRADIENT
        # Dropping some layers' gradients is a known way to freeze them for a while.
        severity: Severity = "error" if not (self._updates.applied > 0).any() else "warning"
        stack = self._lines.erasure(erased & self._open)
        if severity == "warning" and runs_for_a_while(stack):
            label = "this drops the gradient, depending on the epoch or step"
            yield from self._held_still(erased & ~self._counts.fine, at(stack, label))
        yield from self._claim(
            erased & cleared,
            severity,
            "the gradient is cleared before the optimizer's step",
            hint="call `zero_grad()` before the backward pass or after the step, not between them",
            **at(self._lines.erasure(erased & cleared & self._open), "the gradient is cleared here"),
        )
        yield from self._claim(
            erased,
            severity,
            "the gradient is zeroed or clipped to nothing before the optimizer's step",
            hint="check for a clipping limit of zero, and for `zero_grad()` between the backward pass and the step",
            **at(self._lines.erasure(erased & self._open), "the gradient becomes zero here"),
        )

    def _without_rate(self, optimizer: OptimizerState, group: Mask, rate: Rate) -> Iterator[Symptom]:
        if not (group & self._open).any():
            return
        # A warm-up over epochs may start at zero.
        in_first_epoch = optimizer.scheduler_per_epoch and optimizer.scheduler_steps <= 1 and len(rate.recent) == 1
        if in_first_epoch and self._gradients.step - rate.since + 1 < _FIRST_EPOCH and self._wait(group, _FIRST_EPOCH):
            return
        notes, hint = self._schedule_advice(optimizer)
        line = self._lines.rate(optimizer)
        planned = decayed_as_planned(rate, self._model.planned_steps)
        if rate.value == 0:
            others_train = any(other.value > 0 for _, other in optimizer.groups)
            if any(other.value > 0 for _, other in self._optimizers.rates):
                others_train |= bool(optimizer.scheduler) or sets_rate(self._model.training)
            severity: Severity = "info" if others_train or planned else "warning"
            if rate.peak > 0:
                notes.append(f"the rate went from {rate.recent[-2]:.3g} to zero at step {rate.since}")
            reason = "the learning rate is zero"
            yield from self._claim(
                group,
                severity,
                reason,
                notes=notes,
                hint=hint,
                cause=f"zero rate, {severity}",
                may_pass=in_first_epoch,
                **line,
            )
        elif rate.negligible_since is not None:
            reason = f"the learning rate has fallen from {rate.peak:.3g} to {rate.value:.3g}"
            severity = "info" if planned else "warning"
            yield from self._claim(group, severity, reason, hint=hint, cause=f"fallen rate, {severity}", **line)
        elif rate.rising and self._gradients.step - rate.since < self._patience:
            self._open &= ~group  # a warm-up may yet reach a rate that shows
        elif notes and rate.value < rate.configured / 100:
            reason = f"the learning rate is stuck at {rate.value:.3g} instead of {rate.configured:.3g}"
            yield from self._claim(
                group, "warning", reason, notes=notes, hint=hint, cause="stuck rate", may_pass=True, **line
            )

    def _schedule_advice(self, optimizer: OptimizerState) -> tuple[list[str], str]:
        """A note if its scheduler has never advanced, and the hint."""
        if not optimizer.scheduler or optimizer.scheduler_steps:
            name = scheduler_name(optimizer)
            return [], f"check the arguments of `{name}`, above all its length" if name else "set a rate above zero"
        note = (
            f"`{optimizer.scheduler}` has not advanced" + " yet: it steps once an epoch" * optimizer.scheduler_per_epoch
        )
        if self._model.manual:
            return [note], "under manual optimization, call `self.lr_schedulers().step()` yourself"
        return [note], 'for a warm-up over steps, return the scheduler with `"interval": "step"`'

    def _overwritten(self) -> Iterator[Symptom]:
        overwritten = (self._counts.update_ratio > 0) & self._updates.still
        # A temperature or a scale that has learned its way to a clamp rests there.
        self._open &= ~(overwritten & self._counts.has_moved & ~self._gradients.parameters.matrices)
        yield from self._claim(
            overwritten,
            "warning",
            "the weights are overwritten after each step",
            notes=["the optimizer changes them, but the next forward pass sees the old values"],
            hint="look for `load_state_dict`, `copy_`, a clamp or an initialiser that runs on every batch",
            **self._lines.overwrite(self._open),
        )

    def _not_applied(self, optimizer: OptimizerState) -> Iterator[Symptom]:
        """Both a step along the gradient and one of the size of the rate would have shown."""
        parameters, updates = self._gradients.parameters, self._updates
        rates = np.zeros(len(parameters))
        for indices, rate in optimizer.groups:
            rates[list(indices)] = rate.value
        resolution = np.array([_RESOLUTION.get(kind, 1e-7) for kind in parameters.dtypes])
        shows = rates * np.minimum(1, parameters.per_element(updates.applied)) > 100 * resolution * updates.sizes
        unmoved, partly = optimizer.members & ~self._counts.has_moved, (optimizer.members & updates.moved).any()
        # Torch's own optimizers skip no parameter.
        if (shows & self._open & unmoved).any() and (optimizer.step_defined_at or not partly):
            own = {"location": optimizer.step_defined_at, "label": "this leaves the weights as they are"}
            yield from self._claim(
                unmoved & shows if partly else unmoved,
                "warning",
                f"the step of {self._name(optimizer)} does not change {{it|them}}",
                notes=[f"at a learning rate of {rates.max():.3g}, the update would be large enough to show"],
                hint="update each parameter itself in place, as `p.add_(update)` does; `p = p + update` changes "
                "nothing, and `contiguous()`, `reshape()` or a cast may give a copy",
                **(own if optimizer.step_defined_at else self._lines.optimizer(optimizer, "it is built here")),
            )

    def _rounded_away(self) -> Iterator[Symptom]:
        # A gradient that is mere rounding noise is no reason to move, and weights that once moved have converged.
        real = np.nan_to_num(self._gradients.relative_sizes).max(axis=0) > _REAL_GRADIENT
        stale = self._open & real & (~self._counts.has_moved | (self._counts.coarse > 0))
        sizes = self._gradients.parameters.sizes
        most = 2 * sizes[stale].sum() > sizes[self._gradients.held & (self._gradients.norms > 0).any(axis=0)].sum()
        kinds = np.array(self._gradients.parameters.dtypes)
        for kind in np.unique(kinds[stale]).tolist():
            half = kind in HALVES
            chosen = stale & (kinds == kind)
            pace = float(np.median(self._counts.update_ratio[chosen]))
            creeps = not half and pace > 0
            yield from self._claim(
                chosen,
                "warning" if half or most else "info",
                f"a step changes {{it|them}} by {pace:.0e} of {{its|their}} size"
                if creeps
                else f"the update is lost to rounding in {kind}",
                effect="next to no update" if creeps else "no update",
                cause=f"the update is lost to rounding in {kind}",
                hint="keep the weights in float32, as `bf16-mixed` and `16-mixed` do"
                if half
                else "raise the learning rate, and check the clipping limit and the scale of the loss",
                contained=not most,
                **({} if half else self._lines.rate(self._lines.nearest_optimizer(stale))),
            )
