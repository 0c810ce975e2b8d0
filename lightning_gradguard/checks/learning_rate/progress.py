"""What the rules for the size of the rate remember of the loss."""

from __future__ import annotations

import math
from dataclasses import field
from statistics import median

import numpy as np

from lightning_gradguard.checks.constant_loss.history import LossHistory
from lightning_gradguard.checks.rates import compete, too_few_updates
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.signals import TooEarly, Undecided

_STEPS = 100
_WINDOWS = 5
_AT_CHANCE = 0.92


class ProgressRule(Rule):
    """A rate is judged by what the updates do, once the loss has had time to fall."""

    needs = (Losses, Updates, Optimizers, Model)
    history: LossHistory = field(default_factory=LossHistory)
    chances: list[float] = unsaved(list)

    @property
    def at_chance(self) -> bool:
        return len(self.chances) == _WINDOWS and median(self.chances) >= _AT_CHANCE

    def note_losses(self, losses: Losses, optimizers: Optimizers, model: Model) -> list[Verdict] | None:
        """What to say in place of a verdict, if it is not the time for one."""
        history = self.history
        history.extend(losses.steps.tolist(), losses.values.tolist())
        if losses.over_chance is not None and losses.over_chance.highest < math.inf:
            self.chances = [*self.chances[1 - _WINDOWS :], losses.over_chance.lowest]
        if compete(optimizers):
            return [Undecided("several optimizers take turns, so the loss says nothing about their rates")]
        reason = too_few_updates(optimizers, model)
        if history.count >= _STEPS and not reason:
            return None
        if history.count and history.keeps_progress(history.level, either_way=False):
            return []
        return [TooEarly(history.count, _STEPS) if history.count < _STEPS else Undecided(reason)]


def matrix_ratios(updates: Updates, optimizers: Optimizers) -> Floats:
    """For each matrix with a gradient, the size of one update over its own."""
    return updates.ratios[optimizers.parameters.matrices & (updates.applied > 0) & np.isfinite(updates.ratios)]


def highest_rate(optimizers: Optimizers) -> float:
    return max((rate.value for _, rate in optimizers.rates), default=0.0)
