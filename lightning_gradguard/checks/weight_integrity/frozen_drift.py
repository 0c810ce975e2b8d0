"""The rules for frozen parts that change."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lightning_gradguard.checks.lines import Lines
from lightning_gradguard.engine.rule import Rule, Verdict, per_parameter
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.modes import Modes
from lightning_gradguard.evidence.numerics import FROZEN
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.source.calls import freezes_in

_WINDOWS = 2


class FrozenDrift(Rule):
    """In two windows in a row, an optimizer's step changes a parameter that requires no gradient.

    An optimizer goes by `.grad`, not by `requires_grad`. A moving average that you keep by hand is not reported.

    - **Usual causes:** freezing during training, with `zero_grad(set_to_none=False)` or with no clearing of that part:
      momentum and weight decay go on.
    - **Fix:** set `.grad` to None when you freeze.
    - **Ignore it** if your optimizer is meant to update it without a gradient.

    ```python
    class Broken(Base):
        def optimizer_zero_grad(self, epoch, index, optimizer):
            optimizer.zero_grad(set_to_none=False)

        def on_train_batch_end(self, *_):
            if self.global_step == 20:
                self.encoder.requires_grad_(False)  # blamed


    class Repaired(Broken):
        def optimizer_zero_grad(self, epoch, index, optimizer):
            optimizer.zero_grad()
    ```
    """

    code = "frozen-drift"
    needs = (Gradients, Updates, Optimizers, Model)
    windows: Floats = per_parameter()

    def judge(self, gradients: Gradients, updates: Updates, optimizers: Optimizers, model: Model) -> Iterator[Verdict]:
        frozen = (gradients.norms == FROZEN).all(axis=0)
        self.windows = (self.windows + 1) * (frozen & updates.frozen_moved)
        # Once momentum has died away, the harm is done all the same.
        drifting = (self.windows >= _WINDOWS) | (frozen & gradients.parameters.mask(self.reported))
        if drifting.any() and np.any(gradients.norms > 0):
            lines = Lines(model, optimizers)
            kinds = [model.training, *model.callbacks]
            late = [each for kind in kinds for each in freezes_in(kind) if not each.function.endswith("__init__")]
            place = {"location": late[0], "label": "this probably freezes them"} if late else {}
            yield self.warning(
                "{subjects} {is|are} frozen, and the optimizer still changes {it|them}",
                gradients.parameters.select(drifting),
                notes=["an optimizer steps whatever has a `.grad`, even one of zeros: momentum and weight decay go on"],
                hint="set `.grad = None` when you freeze, or take the parameters out of the optimizer",
                **place or lines.optimizer(lines.nearest_optimizer(drifting), "this holds them"),
            )


class AdaptingStatistics(Rule):
    """Batch normalisations in a frozen part that are in train mode, and so adapt their statistics, are `info`."""

    code = "frozen-drift"
    needs = Modes

    def judge(self, modes: Modes) -> Iterator[Verdict]:
        if modes.adapting:
            yield self.info(
                "{subjects} {is|are} frozen, but in train mode: the running statistics follow the new data",
                modes.adapting,
                cause="statistics",
                hint="nothing, if that is meant; to keep them, call `eval()` on the frozen part",
            )
