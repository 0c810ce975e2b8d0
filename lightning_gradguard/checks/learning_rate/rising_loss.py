"""The rule for updates that make the fit worse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean

from typing_extensions import override

from lightning_gradguard.checks.lines import Lines, Place, at
from lightning_gradguard.checks.look_rule import LookRule
from lightning_gradguard.checks.rates import compete
from lightning_gradguard.engine.rule import Verdict, unsaved
from lightning_gradguard.evidence.looks.look import Look, LossLooks
from lightning_gradguard.evidence.looks.signs import Signs
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.traces import Traces
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.calls import updates_by_hand

_CLEARLY = 0.2
_FEWEST_UPDATES = 2
_EFFECTS = ("exploding-gradient", "vanishing-gradient", "zero-gradient", "learning-rate")


class RisingLoss(LookRule):
    """The updates make the predictions worse: the direction in which the weights move does not fit the loss's sign.

    The loss must consist of errors, log-likelihoods, overlaps or cosine similarities, all with one sign. A returned
    value that rises says nothing by itself. Competing optimizers, rewards and frozen last layers are not judged. A
    learning rate below zero is reported too.

    - **Usual causes:** a log-likelihood or a Dice score without its minus sign; `maximize=True`; `p += rate * p.grad`.
    - **Fix:** turn one of the two signs round.
    - **Ignore it** if the model is meant to unlearn.

    ```python
    class Broken(Base):
        def loss(self, x, y):
            return self(x).log_softmax(1).gather(1, y[:, None]).mean()  # blamed


    class Repaired(Broken):
        def loss(self, x, y):
            return -super().loss(x, y)
    ```
    """

    code = "rising-loss"
    needs = (LossLooks, Traces, Updates, Optimizers, Model)
    confirmations = 3
    senses: set[bool] = unsaved(set)
    cosines: list[float] = unsaved(list)
    unjudged: list[Look] = unsaved(list)
    competing: bool = unsaved(bool)
    climber: Place = unsaved(dict)

    def judge(  # type: ignore[override]
        self, looks: LossLooks, traces: Traces, updates: Updates, optimizers: Optimizers, model: Model
    ) -> Iterator[Verdict]:
        lines = Lines(model, optimizers)
        for optimizer, rate in optimizers.rates:
            if rate.value < -rate.peak / 1000:
                yield self.warning(
                    f"the learning rate is below zero, at {rate.value:.3g}, so each step makes the loss worse",
                    cause="negative rate",
                    hint="make the schedule as long as the run, and keep its factor at zero or above",
                    explains=_EFFECTS,
                    **lines.rate(optimizer),
                )
                return
        if abs(updates.uphill) > _CLEARLY and len(self.cosines) < _FEWEST_UPDATES:
            self.cosines.append(updates.uphill)
        # The direction shows a window after the first looks.
        self.unjudged = [*self.unjudged, *_agreeing(looks.fresh)][-4:]
        self.competing |= compete(optimizers)
        # A sign that changes from batch to batch is that of a reward.
        self.senses |= {each.lower_is_better for look in self.unjudged for each in look.of(Signs)}
        if self.competing or len(self.senses) > 1 or len(self.cosines) < _FEWEST_UPDATES:
            return
        if self._climbs and not self.climber:
            self.climber = _climber(optimizers, model)
        fresh, self.unjudged = self.unjudged, []
        yield from self.follow(replace(looks, fresh=fresh), traces)

    @property
    def _climbs(self) -> bool:
        return fmean(self.cosines) > 0

    @override
    def symptoms(self, look: Look) -> Iterator[Symptom]:
        if len({cosine > 0 for cosine in self.cosines}) > 1:
            return
        for signs in (each for each in look.of(Signs) if each.lower_is_better == self._climbs):
            if self._climbs:
                note, blamed = "the weights move along the gradient, not against it", self.climber
            else:
                note = f"the optimizer lowers the loss, which is lowest where the {signs.measure} is worst"
                hint = "remove the minus sign" if signs.is_error else "return its negative, or 1 minus it"
                blamed = {**at(signs.stack, "this enters the loss with the wrong sign"), "hint": hint}
            message = f"each update {'raises' if signs.is_error else 'lowers'} the {signs.measure}"
            yield self.warning(message, notes=[note], explains=_EFFECTS, **blamed)


def _agreeing(looks: Sequence[Look]) -> Iterator[Look]:
    """One of a batch's several backward passes may have the other sign on purpose, as for an attack."""
    for _, of_batch in groupby(looks, key=lambda look: look.batch):
        first, *others = of_batch
        signs = [[each.lower_is_better for each in look.of(Signs)] for look in (first, *others)]
        yield first if all(each == signs[0] for each in signs) else replace(first, records=())


def _climber(optimizers: Optimizers, model: Model) -> Place:
    """The line that steps uphill, with the hint for it."""
    lines, subtract = Lines(model, optimizers), "subtract the gradient instead of adding it"
    for optimizer in optimizers:
        if optimizer.maximizes:
            return {**lines.optimizer(optimizer, "this is told to maximize"), "hint": "remove `maximize=True`"}
    written = [each.step_defined_at for each in optimizers if each.step_defined_at] + updates_by_hand(model.training)
    if written:
        return {"location": written[0], "label": "this steps uphill", "hint": subtract}
    return {**lines.first_optimizer("its steps go uphill"), "hint": "look for a gradient or a rate that is negated"}
