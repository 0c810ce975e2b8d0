"""The rule for the first NaN or Inf on its way to the weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lightning_gradguard.checks.lines import Lines
from lightning_gradguard.checks.non_finite.nan_origin import account_of, divergence, symptom_of
from lightning_gradguard.engine.rule import Rule, Verdict, setting, unsaved
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.non_finite import NonFiniteStep
from lightning_gradguard.signals import Symptom, Unchanged

_GROWTH = 1e3
_CLEAN_BATCHES = 10
_NO_REPLAY = "a step of a sharded model is not replayed, so only a NaN that comes again in the next batches gets a line"
_KEEP_WEIGHTS = "`NonFinite(skip_step=True)` keeps the weights finite, so that those batches can show the operation"


class NonFiniteUpdate(Rule):
    """A NaN or Inf is about to reach the weights, has collapsed the loss scale, or has made the step raise.

    The message says where it was born: in a field of the batch, at a line of the forward pass, in the derivative of
    such a line, or by divergence. No other check judges the steps after the weights are lost.

    - **Usual causes:** `log`, `sqrt` or a division at zero; `exp` overflow; a fully masked row; the unused branch of
      `where`; missing values in the data; too high a rate.
    - **Fix:** make the input of that operation safe. `NonFinite(skip_step=True)` drops such updates meanwhile.
    - **Ignore it** never. A scaler's ordinary overflow is not reported.

    ```python
    class Broken(Base):
        def forward(self, x):
            return self.head(self.encoder(x).sqrt())  # blamed


    class Repaired(Base):
        def forward(self, x):
            return self.head((self.encoder(x) + 1.01).sqrt())
    ```
    """

    code = "non-finite"
    needs = (NonFiniteStep | None, Gradients | None, Model)
    skip_step: bool = setting(False)
    spoilt: bool = unsaved(bool)
    clean: int = unsaved(int)

    def judge(self, step: NonFiniteStep | None, gradients: Gradients | None, model: Model) -> Iterator[Verdict]:
        if step is not None:
            self.spoilt = True
            yield from self._symptoms(step, model)
        elif gradients is not None and self.clean < _CLEAN_BATCHES:
            self.clean = self.clean + gradients.batches if np.isfinite(gradients.norms).all() else 0
        # Only a finding from before a resume can resolve.
        if self.spoilt or self.clean < _CLEAN_BATCHES:
            yield Unchanged()

    def _symptoms(self, step: NonFiniteStep, model: Model) -> Iterator[Symptom]:
        lines = None if step.optimizers is None else Lines(model, step.optimizers)
        account = account_of(step.birth, step.bad_fields, lines)
        if (
            lines is not None
            and step.growth >= _GROWTH
            and account.may_be_divergence
            and step.fate != "collapsed scale"
        ):
            account = divergence(account, step.growth, lines)
        if step.traced_at is not None:
            account = replace(account, notes=[*account.notes, f"this was seen when step {step.traced_at} was traced"])
        elif step.followed and account.unexplained:
            hint = _KEEP_WEIGHTS if step.fate == "applied" else account.hint
            account = replace(account, hint=hint, notes=[_NO_REPLAY])
        what, scale = account.what, step.loss_scale or 0
        reached = f"{what} reached the gradient of {{subjects}}"
        if step.fate == "dropped" and self.skip_step and not (step.birth and step.birth.place == "weights"):
            yield symptom_of(account, "warning", f"{reached}; such updates are dropped", step.reached)
            return
        messages = {
            "unused": f"{what} reaches the gradient of {{subjects}}",
            "raised": f"{what} made the step raise",
            "collapsed scale": f"the loss scale has collapsed to {scale:.3g}: {what} keeps reaching {{subjects}}",
            "always dropped": f"{what} reaches {{subjects}}, so every update is dropped",
            "dropped": f"{reached}; the update is dropped",
            "applied": f"{reached}; the weights are lost with this update",
        }
        yield symptom_of(account, "error", messages[step.fate], step.reached)
