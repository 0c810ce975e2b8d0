"""The rule for a schedule that is advanced at another pace than it was written for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gradguard.checks.lines import Lines, scheduler_name
from lightning_gradguard.checks.rates import accumulates_by_hand
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.model import Model, Plan
from lightning_gradguard.evidence.optimizers import Optimizers, OptimizerState
from lightning_gradguard.evidence.schedules import Schedule
from lightning_gradguard.signals import Undecided
from lightning_gradguard.source.calls import overrides
from lightning_gradguard.source.conditions import scheduler_steps_in

# Nobody warms up for this many epochs.
_LONG_WARM_UP = 50
_SHORT_EPOCH = 3
_STEPS_TO_OBSERVE = 5
_SOON = 200
_BY_STEP = 'return it as `{"scheduler": scheduler, "interval": "step"}`'
_ESTIMATE = "take the length from `self.trainer.estimated_stepping_batches`"


class _Mismatch(NamedTuple):
    message: str
    note: str
    hint: str


class WrongClock(Rule):
    """A schedule is counted in steps and advanced once an epoch, or the reverse, or its length is in other units.

    Its length is compared with the Trainer's plan at the first step. That works for torch's schedulers, and for a
    `LambdaLR` whose function is [plainly pure](probes.md#what-a-copy-may-run), of which a copy is called. A
    scheduler that you step yourself is judged once its pace has shown.

    - **Usual causes:** a forgotten `"interval": "step"`; a length counted in samples, or without the accumulation.
    - **Fix:** set the interval, and take the length from `self.trainer.estimated_stepping_batches`.
    - **Ignore it** in a trial run that is cut short on purpose.

    ```python
    class Broken(Base):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=150)  # blamed
            return [optimizer], [scheduler]


    class Repaired(Broken):
        def configure_optimizers(self):
            optimizers, (scheduler,) = super().configure_optimizers()
            return optimizers, [{"scheduler": scheduler, "interval": "step"}]
    ```
    """

    code = "learning-rate"
    needs = (Optimizers, Model)
    by_hand: bool | None = unsaved(lambda: None)

    def judge(self, optimizers: Optimizers, model: Model) -> Iterator[Verdict]:
        for optimizer in (each for each in optimizers if each.scheduler):
            if (schedule := optimizer.schedule) is None:
                yield Undecided(f"the course of `{optimizer.scheduler}` cannot be read from its settings")
                continue
            if model.loop and schedule.length and not model.plan.steps:
                yield Undecided("the loop's length is not known, so the schedule's cannot be compared with it")
            if self.by_hand is None:
                own = model.training
                self.by_hand = model.manual or bool(scheduler_steps_in(own)) or overrides(own, "lr_scheduler_step")
            if accumulates_by_hand(optimizers, model) and optimizer.scheduler_steps >= optimizers.updates:
                continue  # it keeps pace with the optimizer, which the plan's count of batches cannot show
            per_epoch = _is_per_epoch(optimizer, optimizers.step + 1, model.plan, self.by_hand)
            short_epochs = (model.plan.per_epoch or _SHORT_EPOCH) < _SHORT_EPOCH
            if per_epoch is None or short_epochs or optimizer.scheduler_frequency != 1:
                continue
            found = _by_epoch(optimizer.scheduler, schedule, model) if per_epoch else _by_step(schedule, model)
            if found:
                pace = "after each optimizer step" if per_epoch else "once an epoch"
                yield self.warning(
                    f"`{scheduler_name(optimizer)}` {found.message}",
                    cause="clock",
                    notes=[found.note],
                    hint=f"step it {pace}" if self.by_hand and found.hint != _ESTIMATE else found.hint,
                    explains=("stale-weights",),
                    **Lines(model, optimizers).rate(optimizer),
                )


def _is_per_epoch(optimizer: OptimizerState, steps: int, plan: Plan, by_hand: bool) -> bool | None:
    """None until the pace is known."""
    advances = optimizer.scheduler_steps
    if steps >= _STEPS_TO_OBSERVE and advances >= 0.8 * steps - 1:
        return False
    if not by_hand:
        return optimizer.scheduler_per_epoch
    if plan.per_epoch and 0 < advances <= steps / plan.per_epoch and steps < (advances + 2) * plan.per_epoch:
        return True
    return None


def _by_epoch(scheduler: str, schedule: Schedule, model: Model) -> _Mismatch | None:
    plan, length, warm_up = model.plan, schedule.length, schedule.warm_up
    message = "is counted in steps, but advances only once an epoch"
    if length and plan.steps and plan.epochs and length >= _SHORT_EPOCH * plan.epochs:
        fits_steps = any(_is_near(length, plan.steps * factor) for factor in (1, *_factors(model)))
        if fits_steps or scheduler == "OneCycleLR":
            note = f"its length is {length}; the run has {plan.steps} steps, and advances it {_times(plan.epochs)}"
            return _Mismatch(message, note, _BY_STEP)
    if warm_up >= _LONG_WARM_UP and warm_up >= (plan.epochs or 0) / 2:
        planned = f", and the run has {plan.epochs}" * bool(plan.epochs)
        return _Mismatch(message, f"its warm-up takes {warm_up} epochs{planned}", _BY_STEP)
    return None


def _by_step(schedule: Schedule, model: Model) -> _Mismatch | None:
    plan, length, spent = model.plan, schedule.length, schedule.spent
    message, hint = "is counted in epochs, but advances on every step", 'return it with `"interval": "epoch"`'
    if length and plan.epochs and plan.epochs > 1 and abs(length - plan.epochs) <= 1 and (schedule.repeats or spent):
        effect = (
            f"swings up and down every {2 * length} steps" if schedule.repeats else f"is spent after {length} steps"
        )
        return _Mismatch(message, f"its length is {length}, as is the number of epochs, so the rate {effect}", hint)
    steps = model.planned_steps
    if spent is not None and spent <= (steps / 5 if steps else min(plan.per_epoch or 0, _SOON)):
        note = f"the rate is down to a hundredth after {spent}{f' of {steps}' * bool(steps)} steps"
        return _Mismatch(
            "is spent long before the run ends", note, f"if it is counted in epochs, {hint}; or else {_ESTIMATE}"
        )
    for factor, unit in _factors(model).items():
        if length and plan.steps and _is_near(length, plan.steps * factor):
            note = f"its length is {length}, and the run has {plan.steps} steps: 1/{factor} of that"
            return _Mismatch(f"has a length that is counted in {unit}", note, _ESTIMATE)
    return None


def _factors(model: Model) -> dict[int, str]:
    """By how much a length is too large if it is counted in each of these."""
    plan, ranks = model.plan, model.world_size
    samples = plan.accumulation * (plan.batch_size or 1)
    units = {samples * ranks: "samples", samples: "samples", plan.accumulation * ranks: "the batches of all ranks"}
    units |= {ranks: "the steps of all ranks", plan.accumulation: "batches, without the accumulation"}
    return {factor: unit for factor, unit in units.items() if factor > 1}


def _is_near(length: int, planned: int) -> bool:
    return 0.85 * planned <= length <= 1.07 * planned


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
