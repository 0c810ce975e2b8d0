"""The rule for a model that is frozen altogether."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.checks.lines import at
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.numerics import FROZEN
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.source.calls import freezes_in

_BATCHES = 5


class NothingTrainable(Rule):
    """A run in which every parameter is frozen is an error after 5 batches, unless other tensors are optimized."""

    code = "no-gradient"
    needs = (Gradients, Optimizers, Model, Updates | None)
    frozen: int = unsaved(int)

    def judge(
        self, gradients: Gradients, optimizers: Optimizers, model: Model, updates: Updates | None
    ) -> Iterator[Verdict]:
        idle = (gradients.norms == FROZEN).all() and not any(optimizer.strangers for optimizer in optimizers)
        # Evolution strategies and their like move weights without autograd.
        idle = idle and (updates is None or not updates.frozen_moved.any())
        self.frozen = self.frozen + gradients.batches if idle else 0
        if self.frozen >= (1 if gradients.final or self.reported else _BATCHES):
            built = next((optimizer.origin.stack for optimizer in optimizers), ())
            place = at(built, "this optimizer has nothing to update")
            if len(freezes := freezes_in(model.training)) == 1:
                place = {"location": freezes[0], "label": "this probably freezes them"}
            yield self.error(
                "nothing trains: every parameter is frozen",
                notes=["torch does not raise, since something else requires a gradient, such as an input"],
                hint="call `requires_grad_(True)` on the parameters that should learn",
                **place,
            )
