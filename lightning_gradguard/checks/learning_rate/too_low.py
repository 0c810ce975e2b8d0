"""The rule for a rate that is too low."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from lightning_gradguard.checks.learning_rate.progress import ProgressRule, highest_rate, matrix_ratios
from lightning_gradguard.checks.lines import Lines
from lightning_gradguard.checks.rates import warming_up
from lightning_gradguard.engine.rule import Verdict, unsaved
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.signals import Undecided

# Of the size of the weights, in one step.
_CREEPING, _USUAL = 1e-4, 2e-3
_WINDOWS = 10


class TooLow(ProgressRule):
    """The rate is too low: after 100 steps the loss is at chance, and no step changes a matrix by 1e-4 of its size.

    A warm-up is waited for. A model that already beats chance may move as little as it likes.
    """

    code = "learning-rate"
    paces: list[float] = unsaved(list)
    usual_pace: float = unsaved(float)
    has_moved: bool = False

    def judge(self, losses: Losses, updates: Updates, optimizers: Optimizers, model: Model) -> Iterator[Verdict]:
        if len(ratios := matrix_ratios(updates, optimizers)):
            self.paces = [*self.paces[1 - _WINDOWS :], float(ratios.max())]
            self.usual_pace = median(ratios.tolist())
            self.has_moved |= bool(ratios.min() > _USUAL)
        if (instead := self.note_losses(losses, optimizers, model)) is not None:
            yield from instead
            return
        pace, rate = max(self.paces, default=0.0), highest_rate(optimizers)
        if 0 < pace < _CREEPING and not self.chances and not self.has_moved and not self.history.learned:
            yield Undecided("the weights barely move, and the loss cannot be compared with a constant guess")
        elif pace >= _CREEPING and self.at_chance and self.usual_pace < _USUAL / 2:
            yield Undecided("the loss is at chance, and the updates are gentle")
        if self.has_moved or not (0 < pace < _CREEPING and rate > 0 and self.at_chance) or warming_up(optimizers):
            return
        notes, hint = [f"the rate in effect is {rate:.3g}"], f"try a rate of about {rate * _USUAL / pace:.1g}"
        if rate < (configured := max(each.configured for _, each in optimizers.rates)) / 10:
            notes[0] += f", where the optimizer was given {configured:.3g}"
            hint += "; a schedule's function gives a factor, not a rate"
        yield self.warning(
            f"the learning rate is too low: no step changes a layer by more than {pace:.0e} of its size",
            cause="low",
            notes=[*notes, "the loss is still no better than a constant guess"],
            hint=f"{hint}\nif the rate is right, check the clipping limit and the scale of the loss",
            follows=("stale-weights", "vanishing-gradient"),
            **Lines(model, optimizers).first_rate(),
        )
