"""The rule for steps without a backward pass."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

from lightning_gradguard.checks.lines import Place, at
from lightning_gradguard.engine.rule import Rule, Verdict, setting
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.findings import Severity
from lightning_gradguard.source.calls import calls_in
from lightning_gradguard.source.locate import code_of, locate_function, syntax_of

_LONGEST_WARM_UP = 2000


class NoBackward(Rule):
    """A `training_step` that returns nothing, or runs no backward pass, is an error after 50 batches.

    If its source has a way to train, it may be filling a buffer first. That is `info`; a warning after half of the run
    or 2,000 batches; and an error if the run ends so. After training has begun, 150 batches without are a warning.
    """

    code = "no-gradient"
    needs = (Gradients, Optimizers | None, Model)
    every_window = True
    patience: int = setting(50)
    idle: int = 0

    def judge(self, gradients: Gradients, optimizers: Optimizers | None, model: Model) -> Iterator[Verdict]:
        self.idle = 0 if len(gradients.norms) else self.idle + gradients.idle
        # Once there has been a backward pass, a stretch without is likelier to be the data's doing.
        if self.idle >= self.patience * (3 if self.batches else 1) and gradients.held.any():
            yield self.symptom(
                self._severity(gradients, model),
                f"{{subjects}} {{gets|get}} no gradient: no backward pass has run for {self.idle} batches",
                gradients.parameters.select(gradients.held),
                hint="call `self.manual_backward(loss)`" if model.manual else "return the loss from `training_step`",
                notes=[] if model.manual else ["Lightning skips the backward pass when `training_step` returns None"],
                **_line(model, optimizers),
            )

    def _severity(self, gradients: Gradients, model: Model) -> Severity:
        if self.batches:
            return "warning"
        if gradients.final or not _can_train(model):
            return "error"
        return "warning" if self.idle >= min((model.planned_steps or math.inf) / 2, _LONGEST_WARM_UP) else "info"


def _line(model: Model, optimizers: Optimizers | None) -> Place:
    if model.loop:
        stepped = next((each.stepped_at for each in optimizers or () if each.stepped_at), ())
        return at(stepped, "no backward pass comes before this step")
    label = "this runs no backward pass" if model.manual else "this returns no loss"
    return {"location": locate_function(getattr(model.training, "training_step", None)), "label": label}


def _can_train(model: Model) -> bool:
    """Whether the source has a backward pass, or returns a value from ``training_step``; true if there is none."""
    kind = model.training
    if model.loop:
        return bool(calls_in(kind, "backward")) or not calls_in(kind, "step")
    code = code_of(getattr(kind, "training_step", None))
    if code is None or (step := syntax_of(code)) is None:
        return True
    if model.manual:
        source = ast.unparse(step)
        calls = calls_in(kind, "manual_backward") + calls_in(kind, "backward")
        # The step of a base class runs only if this one calls it.
        helpers = [call for call in calls if ".training_step(" in source or not call.function.endswith("training_step")]
        return "backward(" in source or bool(helpers)
    returned = [node.value for node in ast.walk(step) if isinstance(node, ast.Return)]
    return any(value is not None and ast.unparse(value) != "None" for value in returned)
