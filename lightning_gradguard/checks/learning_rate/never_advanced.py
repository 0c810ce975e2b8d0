"""The rule for a scheduler that nobody steps."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.checks.lines import Lines, scheduler_name
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.source.conditions import scheduler_steps_in

_STEPS = 90
_EPOCHS = 3
_UNKNOWN_EPOCH = 1000


class NeverAdvanced(Rule):
    """Under manual optimization, Lightning does not step a scheduler, and neither does your code.

    That is reported after an epoch or 90 steps if no method mentions it, and otherwise after three epochs. A step that
    waits for some epoch is not judged.
    """

    code = "learning-rate"
    needs = (Optimizers, Model)
    mentions: list[bool] | None = unsaved(lambda: None)

    def judge(self, optimizers: Optimizers, model: Model) -> Iterator[Verdict]:
        idle = [
            each for each in optimizers if each.scheduler and not each.scheduler_steps and each.last_step is not None
        ]
        if not model.manual or not idle:
            return
        if self.mentions is None:
            self.mentions = [each for kind in (model.training, *model.callbacks) for each in scheduler_steps_in(kind)]
        steps = optimizers.step + 1
        epoch = model.plan.per_epoch or _UNKNOWN_EPOCH
        # A function that the source does not show may still step it when the epoch ends.
        unmentioned = epoch + 1 if model.loop else min(epoch, _STEPS)
        if any(self.mentions) or steps <= (_EPOCHS * epoch if self.mentions else unmentioned):
            return
        for optimizer in idle:
            rate = max(rate.value for _, rate in optimizer.groups)
            if not rate > 0:  # `stale-weights` says so, at the same line
                continue
            yield self.warning(
                f"`{scheduler_name(optimizer)}` is never stepped",
                cause="never stepped",
                notes=[f"after {steps} steps it has not advanced, and the rate is {rate:.3g}"],
                hint="under manual optimization, call `self.lr_schedulers().step()` yourself; `interval` has no effect",
                explains=("stale-weights",),
                **Lines(model, optimizers).rate(optimizer),
            )
