"""The rule for steps without a backward pass."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.engine.rule import Rule, Verdict, setting
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.source.locate import locate_function


class NoBackward(Rule):
    """A `training_step` that returns nothing, or runs no backward pass, is a warning after 50 batches in a row."""

    code = "no-gradient"
    needs = (Gradients, Model)
    every_window = True
    patience: int = setting(50)
    idle: int = 0

    def judge(self, gradients: Gradients, model: Model) -> Iterator[Verdict]:
        self.idle = 0 if len(gradients.norms) else self.idle + gradients.idle
        # Once there has been a backward pass, a stretch without is likelier to be the data's doing.
        if self.idle >= self.patience * (3 if self.batches else 1) and gradients.held.any():
            yield self.warning(
                f"{{subjects}} {{gets|get}} no gradient: no backward pass has run for {self.idle} batches",
                gradients.parameters.select(gradients.held),
                location=locate_function(getattr(model.classes[""], "training_step", None)),
                label="this runs no backward pass" if model.manual else "this returns no loss",
                hint="call `self.manual_backward(loss)`" if model.manual else "return the loss from `training_step`",
                notes=[] if model.manual else ["Lightning skips the backward pass when `training_step` returns None"],
            )
