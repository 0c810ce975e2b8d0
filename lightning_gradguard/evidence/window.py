"""The main evidence of a window in one record, for the reports and for ``Check.examine``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.optimizers import Optimizers, OptimizerState
from lightning_gradguard.evidence.parameters import Floats, Mask
from lightning_gradguard.evidence.updates import Updates


@dataclass(frozen=True, kw_only=True)
class Window(Gradients):
    """The steps since the last window. Arrays have one row per reading and one column per parameter.

    Attributes:
        step: The last step of the window.
        parameters: Has their ``names``, and ``select(mask)`` for some of them.
        steps: The step of each row.
        norms: The gradients' L2 norms: -1 where there is none, -2 for a frozen parameter.
        held: The parameters that some optimizer holds.
        losses: The loss of each batch that had one.
        loss_steps: The step of each of those.
        moved: The weights differ from those of the last window.
        still: They are proven identical.
        applied: The gradient norms as one optimizer step found them; NaN where no step was inspected.
        update_ratios: The size of that step's update relative to the weights, from a sample.
        update_steps: Which step that was, or NaN.
        optimizers: Each has its ``name``, and in ``used_rates`` the learning rates of its groups by step.
        lost_at: The step at which a NaN reached the weights, if they have not recovered.
        final: Training has ended.
    """

    losses: Floats
    moved: Mask
    still: Mask
    applied: Floats
    update_ratios: Floats
    lost_at: int | None = None
    loss_steps: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    update_steps: Floats = field(default_factory=lambda: np.full(1, np.nan))
    optimizers: Sequence[OptimizerState] = ()


def window_of(
    gradients: Gradients, updates: Updates, losses: Losses | None, optimizers: Optimizers | None, lost_at: int | None
) -> Window:
    return Window(
        **{name: getattr(gradients, name) for name in Gradients.__dataclass_fields__},
        losses=gradients.spans[:0] if losses is None else losses.values,
        moved=updates.moved,
        still=updates.still,
        applied=updates.applied,
        update_ratios=updates.ratios,
        lost_at=lost_at,
        loss_steps=gradients.steps[:0] if losses is None else losses.steps,
        update_steps=updates.steps,
        optimizers=() if optimizers is None else optimizers.states,
    )
