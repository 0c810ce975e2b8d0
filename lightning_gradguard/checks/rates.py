"""What the course of a learning rate says."""

from __future__ import annotations

from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers, OptimizerState, Rate
from lightning_gradguard.source.conditions import longest_accumulation

_AFTER_WARM_UP = 40
_AFTER_JUMP = 120
_SHORTEST_SCHEDULE = 50

_ENOUGH_UPDATES = 60


def warming_up(optimizers: Optimizers) -> bool:
    """Whether a rate is on its way up, or got there too recently for the loss to show it."""
    for optimizer, rate in optimizers.rates:
        if crawls(optimizer, rate):
            continue
        jumped = rate.rising and rate.value > 3 * rate.recent[-2]
        lasts = max(_AFTER_JUMP if jumped else _AFTER_WARM_UP, optimizer.gap + 1)
        if rate.rising and optimizers.step - rate.since < lasts:
            return True
        early = rate.rising or optimizer.scheduler_steps == 0
        if optimizer.scheduler_per_epoch and early and rate.value < 0.99 * rate.configured:
            return True
    return False


def compete(optimizers: Optimizers) -> bool:
    """Whether several optimizers step, each on a backward pass of its own."""
    steps = [optimizer.last_step for optimizer in optimizers if optimizer.last_step is not None]
    return len(steps) > 1 and (optimizers.passes > 1 or len(set(steps)) > 1)


def crawls(optimizer: OptimizerState, rate: Rate) -> bool:
    """A warm-up that was written for steps and is advanced once an epoch."""
    slow = optimizer.scheduler_per_epoch and optimizer.scheduler_steps >= 2 and rate.rising
    return slow and rate.value <= rate.configured * optimizer.scheduler_steps / 200


def decayed_as_planned(rate: Rate, planned_steps: int | None) -> bool:
    """Whether a rate came to nothing gradually, and not far ahead of the end of training."""
    if len(rate.recent) == 1:
        return rate.since > 0  # it happened before the run was resumed
    if len(rate.recent) < 3 or rate.negligible_since is None:
        return False
    if rate.negligible_since < max(_SHORTEST_SCHEDULE, (planned_steps or 0) / 5):
        return False
    before, last, now = rate.recent
    return last <= 3 * (before - last) or last < rate.peak / 100 or now > last / 1000


def accumulates_by_hand(optimizers: Optimizers, model: Model) -> bool:
    """Whether the user's code has stepped in fewer than half of the batches."""
    return model.manual and 2 * optimizers.updates < optimizers.batches


def too_few_updates(optimizers: Optimizers, model: Model, enough: int = _ENOUGH_UPDATES) -> str:
    """Why the updates have had no time to show, if so. Where the user's code accumulates, a step is only a batch."""
    updates, batches = optimizers.updates, optimizers.batches
    if not accumulates_by_hand(optimizers, model) or not len(optimizers) or updates >= enough:
        return ""
    if not updates and longest_accumulation(model.training) < batches:
        return ""
    return f"the weights have been updated only {updates} time{'s' * (updates != 1)} in the last {batches} batches"
