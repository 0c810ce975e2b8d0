"""The rule for gradients that pile up across optimizer steps."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.checks.lines import Place, at
from lightning_gradguard.engine.rule import Rule, Verdict, per_parameter, setting
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.leftovers import Leftovers
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.signals import TooEarly, Unchanged
from lightning_gradguard.source.calls import calls_in

_PER_EPOCH = ("epoch_start", "epoch_end")
# A gradient is first looked into once it has been the same tensor at two steps.
_STEPS_TO_NOTICE = 2
_CLEAN_BATCHES = 50


class Uncleared(Rule):
    """Under manual optimization or in a plain loop, a gradient survives five optimizer steps without being cleared.

    - **Usual causes:** a missing `zero_grad()`, or one that runs once an epoch or covers only part of the model.
    - **Fix:** call `zero_grad()` once for every `step()`.
    - **Ignore it** if your algorithm keeps a running sum in `.grad`. Accumulating before a step is not reported.

    ```python
    class Broken(Base):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(self.loss(*batch))
            self.optimizers().step()  # blamed


    class Repaired(Broken):
        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            super().training_step(batch, index)
    ```
    """

    code = "uncleared-gradient"
    needs = (Leftovers, Gradients, Optimizers, Model)
    patience: int = setting(5)
    clean: Floats = per_parameter()

    def judge(
        self, leftovers: Leftovers, gradients: Gradients, optimizers: Optimizers, model: Model
    ) -> Iterator[Verdict]:
        parameters = gradients.parameters
        # A gradient that is cleared once an epoch is still at fault in between.
        self.clean = (self.clean + gradients.batches) * (leftovers.survivals == 0)
        reported = parameters.mask(self.reported) & (self.clean < _CLEAN_BATCHES)
        yield Unchanged(parameters.select(reported))
        if self.batches < self.patience + _STEPS_TO_NOTICE:
            yield TooEarly(self.batches, self.patience + _STEPS_TO_NOTICE)
        if (due := (leftovers.survivals >= self.patience) & ~reported).any():
            fed = (gradients.norms > 0).any(axis=0)
            idle = [n for n, each in enumerate(optimizers) if each.last_step is None and (each.members & fed).any()]
            first = (
                f"optimizer {idle[0]} has never been stepped; if this line is meant for it, step that one\n"
                if idle
                else ""
            )
            yield self.warning(
                "the gradient of {subjects} is not cleared between optimizer steps",
                parameters.select(due),
                notes=["each step applies the sum of all gradients since the last `zero_grad()`"],
                hint=f"{first}call `optimizer.zero_grad()` once for every `optimizer.step()`",
                **_line(leftovers, model),
            )


def _line(leftovers: Leftovers, model: Model) -> Place:
    for clearing in calls_in(model.training, "zero_grad"):
        if clearing.function.endswith(_PER_EPOCH):
            return {"location": clearing, "label": "this runs less often than the optimizer steps"}
    return at(leftovers.used_at, "this step uses the gradients of earlier steps again")
