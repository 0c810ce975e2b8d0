"""The rule for a rate that is too high."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from lightning_gradguard.checks.learning_rate.progress import ProgressRule, highest_rate, matrix_ratios
from lightning_gradguard.checks.lines import Lines
from lightning_gradguard.engine.rule import Verdict, unsaved
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.signals import Undecided

# Of the size of the weights, in one step.
_USUAL, _LARGE, _VIOLENT = 0.01, 0.05, 0.25
_SPIKE = 2
_TO_RECOVER = 60
_RECENT = 30


@dataclass
class _Worst:
    """Since the loss was lowest: the largest update with its rate, when updates grew large, and the highest loss."""

    ratio: float = 0.0
    rate: float = 0.0
    step: int = 0
    loss: float = 0.0


class TooHigh(ProgressRule):
    """The rate is too high: a step has changed the weights by a quarter, or by 5% with a spike in the loss.

    That is reported only if, 60 steps later, the loss is at chance or has lost half of its progress. So a range test
    or a restart from which the run recovers is fine.
    """

    code = "learning-rate"
    worst: _Worst = unsaved(_Worst)
    # The median update over the rate, when it was last measured.
    leverage: float = unsaved(float)

    def judge(self, losses: Losses, updates: Updates, optimizers: Optimizers, model: Model) -> Iterator[Verdict]:
        history, lowest = self.history, self.history.lowest
        instead = self.note_losses(losses, optimizers, model)
        if history.lowest < 0.9 * lowest < math.inf and history.lowest < 0.8 * history.first[0]:
            self.worst = _Worst()
        self._note_update(losses, updates, optimizers)
        yield from instead or ()
        worst = self.worst
        if instead is not None or worst.ratio < _LARGE or optimizers.step - worst.step < _TO_RECOVER:
            return
        start, level = history.first[0], fmean(history.recent[-_RECENT:])
        best = min(start, history.lowest)
        recovering = level < 0.7 * fmean(history.recent[-2 * _RECENT : -_RECENT]) < start
        spiked = worst.loss > _SPIKE * max(start, level)
        lost = level > start or (best < 0.7 * start and level > max((best + start) / 2, _SPIKE * best))
        harmed = (self.at_chance or (spiked and lost)) if worst.ratio >= _VIOLENT else (self.at_chance and spiked)
        if not (harmed or self.chances or history.keeps_progress(level, either_way=False)):
            yield Undecided("the updates are large, and the loss cannot be compared with a constant guess")
        if best <= 0 or recovering or not harmed:
            return
        outcome = "no better than a constant guess" if self.at_chance else f"though it has been at {best:.3g}"
        yield self.warning(
            f"the learning rate is too high: one step changes the weights by about {worst.ratio:.0%} of their size",
            cause="high",
            notes=[
                f"that was seen from step {worst.step} on, at a rate of {worst.rate:.3g}",
                f"the loss {f'rose to {worst.loss:.3g}, and ' * spiked}is now near {level:.3g}, {outcome}",
            ],
            hint=f"start again at a rate of about {worst.rate * _USUAL / worst.ratio:.1g}, or add a warm-up",
            explains=("zero-gradient", "vanishing-gradient", "exploding-gradient"),
            **Lines(model, optimizers).first_rate(),
        )

    def _note_update(self, losses: Losses, updates: Updates, optimizers: Optimizers) -> None:
        ratios, rate, worst = matrix_ratios(updates, optimizers), highest_rate(optimizers), self.worst
        # A weight that starts at zero changes by all of its size.
        measured = median(ratios[ratios != 1].tolist() or [0.0])
        # One step in a window is measured, and may miss a leap of the rate.
        ratio = max(measured, min(1.0, self.leverage * rate))
        if len(ratios):
            self.leverage = measured / rate if rate > 0 and optimizers.step > _RECENT else 0.0
        if ratio > worst.ratio:
            worst.step = worst.step if worst.ratio >= _LARGE else optimizers.step
            worst.ratio, worst.rate = ratio, rate
        worst.loss = max([worst.loss, *losses.values[np.isfinite(losses.values)].tolist()])
