"""For how long each parameter has stood still, and in what way."""

from __future__ import annotations

import numpy as np

from lightning_gradguard.checks.rates import warming_up
from lightning_gradguard.engine.rule import Rule, per_parameter
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.numerics import FROZEN
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Floats, Mask
from lightning_gradguard.evidence.updates import Updates

_NOTHING = 1e-10
_COARSE_SHARE = 0.15
# A million such steps change a weight by a tenth.
_CREEPING = 1e-7


class Stillness(Rule):
    """The counts that the rule for stale weights keeps.

    Attributes:
        waiting, longest_wait: For how many batches with a gradient the weights have not moved; the longest that ended.
        first_norm, last_norm: The gradient's norm when that wait began, and at the last reading.
        has_moved, was_held, proven_still: They have moved; an optimizer has held them; a checksum shows no change.
        applied, update_ratio: From the last inspected optimizer step.
        erased, erased_batches: How many inspected steps in a row found the gradient gone, over how many batches.
        coarse, fine: For how many batches the weights have only crept, or in half precision only a few of them
            have moved; they have done better.
        replacements: In how many windows in a row the tensor was a new one.
    """

    waiting: Floats = per_parameter()
    waiting_since: Floats = per_parameter()
    longest_wait: Floats = per_parameter()
    first_norm: Floats = per_parameter()
    last_norm: Floats = per_parameter()
    applied: Floats = per_parameter()
    update_ratio: Floats = per_parameter()
    erased: Floats = per_parameter()
    erased_batches: Floats = per_parameter()
    coarse: Floats = per_parameter()
    replacements: Floats = per_parameter()
    has_moved: Mask = per_parameter(bool)
    was_held: Mask = per_parameter(bool)
    proven_still: Mask = per_parameter(bool)
    fine: Mask = per_parameter(bool)

    def count(
        self, gradients: Gradients, updates: Updates, optimizers: Optimizers, model: Model, reported: Mask
    ) -> Mask:
        """Take in a window. Returns where a parameter got a gradient in it."""
        fed, moved, parameters = self._fed(gradients, model), updates.moved, gradients.parameters
        self.longest_wait = np.maximum(self.longest_wait, self.waiting * (moved & ~reported))
        self.first_norm = np.where(moved | (self.waiting == 0), gradients.norms[0], self.first_norm)
        gradients.extend_streak(self.waiting, self.waiting_since, holds=fed, breaks=np.broadcast_to(moved, fed.shape))
        self.has_moved |= moved
        self.was_held |= gradients.held
        self.proven_still = (self.proven_still | updates.still) & ~moved
        self.replacements = (self.replacements + 1) * (updates.replaced & parameters.registered)
        self._count_erased(gradients, updates, optimizers, fed)
        # In half precision, elements near zero keep moving while all the others round back.
        half = parameters.halves
        self.fine |= np.where(half, updates.moved_share > _COARSE_SHARE, updates.ratios > _CREEPING)
        self.coarse *= ~self.fine
        suspects = (
            ~self.fine
            & (np.where(half, updates.moved_share, updates.ratios) >= 0)
            & fed.all(axis=0)
            & gradients.held
            & ~parameters.embeddings
        )
        if suspects.any() and not warming_up(optimizers):
            self.coarse += gradients.batches * suspects
        return np.asarray(fed.any(axis=0))

    def _fed(self, gradients: Gradients, model: Model) -> Mask:
        """Where a parameter got a gradient. Nothing clears one that no optimizer holds, so there it must be new."""
        norms = np.fmin(gradients.norms, np.inf)  # NaN would never equal itself
        changed = norms != np.concatenate([self.last_norm[None], norms[:-1]])
        self.last_norm = norms[-1]
        fed: Mask = (norms > 0) & (gradients.held | changed | ~changed.any(axis=1, keepdims=True))
        if model.drops_non_finite_updates and gradients.loss_scale is None:
            fed &= np.isfinite(gradients.norms).all(axis=1, keepdims=True)  # those updates are dropped on purpose
        return fed

    def _count_erased(self, gradients: Gradients, updates: Updates, optimizers: Optimizers, fed: Mask) -> None:
        inspected = ~np.isnan(updates.ratios)
        with np.errstate(invalid="ignore"):
            lost = (updates.applied < np.minimum(_NOTHING, 1e-6 * gradients.norms.min(axis=0))) & fed.all(axis=0)
        lost &= updates.applied != FROZEN
        for optimizer in optimizers if optimizers.passes > 1 and lost.any() else ():
            # The gradient may have come from another player's pass, and be truly zero in this one's.
            if (updates.applied[optimizer.members & ~lost] > 0).any():
                lost &= ~optimizer.members
        self.erased = np.where(inspected, (self.erased + 1) * lost, self.erased)
        self.erased_batches = (self.erased_batches + gradients.batches) * (self.erased > 0)
        self.applied[inspected], self.update_ratio[inspected] = updates.applied[inspected], updates.ratios[inspected]
