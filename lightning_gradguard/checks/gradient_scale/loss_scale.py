"""The rules for a loss scale that is taken out of the gradients too late, or never."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from lightning_gradguard.checks.lines import at
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.signals import Unchanged
from lightning_gradguard.source.calls import calls_in

# A smaller scale cannot be told from ordinary clipping.
_LARGE_SCALE = 1024
_HIGHEST_LIMIT = 11
# The scale may have doubled or halved since the step.
_SLACK = 2.2
_WINDOWS = 2


class StillScaled(Rule):
    """An optimizer steps on gradients that a `GradScaler` has multiplied, and not divided again."""

    code = "exploding-gradient"
    needs = (Gradients, Updates, Optimizers)

    def judge(self, gradients: Gradients, updates: Updates, optimizers: Optimizers) -> Iterator[Verdict]:
        scale, gain = gradients.loss_scale or 1, _gain(gradients, updates)
        if math.isnan(gain):
            yield Unchanged()
        elif scale / _SLACK < gain < scale * _SLACK:
            yield self.error(
                f"the optimizer steps on gradients that are still multiplied by the loss scale, {scale:g}",
                gradients.parameters.select(updates.applied > 0),
                cause="scaled",
                hint="call `scaler.step(optimizer)` and `scaler.update()` in place of `optimizer.step()`",
                explains=("learning-rate", "constant-loss", "non-finite", "zero-gradient"),
                **at(
                    next((each.stepped_at for each in optimizers if each.stepped_at), ()), "this goes past the scaler"
                ),
            )


class ClippedWhileScaled(Rule):
    """Gradients are clipped while a `GradScaler` has multiplied them, so that next to nothing is left."""

    code = "vanishing-gradient"
    needs = (Gradients, Updates, Model)
    windows: int = unsaved(int)

    def judge(self, gradients: Gradients, updates: Updates, model: Model) -> Iterator[Verdict]:
        scale, gain = gradients.loss_scale or 1, _gain(gradients, updates)
        if math.isnan(gain):
            yield Unchanged()
            return
        left = float(np.linalg.norm(updates.applied[updates.applied > 0]))
        self.windows = (self.windows + 1) * (gain < 0.01 and left * scale < _HIGHEST_LIMIT)
        if self.windows >= _WINDOWS and (clips := calls_in(model.training, r"clip_grad_norm_?")):
            yield self.warning(
                f"the gradients are clipped while they are multiplied by the loss scale, {scale:g}",
                gradients.parameters.select(updates.applied > 0),
                cause="clipped",
                notes=[f"the optimizer gets {gain:.0e} of them"],
                hint="call `scaler.unscale_(optimizer)` before clipping",
                explains=("stale-weights", "constant-loss"),
                location=clips[0],
                label="this comes before the scale is taken out",
            )


def _gain(gradients: Gradients, updates: Updates) -> float:
    """What a step found, over the unscaled gradient of its backward pass. NaN without a large scale."""
    if (gradients.loss_scale or 1) < _LARGE_SCALE or not (inspected := updates.applied > 0).any():
        return math.nan
    rows = np.searchsorted(gradients.steps, updates.steps[inspected]).clip(max=len(gradients.steps) - 1)
    norms = gradients.norms[rows, np.flatnonzero(inspected)]
    usable = np.isfinite(norms) & (norms > 0)
    return float(np.median(updates.applied[inspected][usable] / norms[usable])) if usable.any() else math.nan
