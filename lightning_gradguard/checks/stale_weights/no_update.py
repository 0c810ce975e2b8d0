"""The rule for parameters that get a gradient but no update."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lightning_gradguard.checks.stale_weights.reasons import Reasons
from lightning_gradguard.checks.stale_weights.stillness import Stillness
from lightning_gradguard.engine.rule import Verdict, setting
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.numerics import FROZEN
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Mask
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.signals import TooEarly, Unchanged, Undecided

_ERASED_INSPECTIONS = 3
_STUCK_SHARE = 1e-3
_REPLACEMENTS = 5


class NoUpdate(Stillness):
    """A parameter gets a gradient but does not change for 30 batches, or 60 if it once did. The message says why.

    | Reason | Fix |
    |---|---|
    | It is in no optimizer | Pass it to one, or freeze it |
    | The optimizer holds other objects | Create or replace layers before `configure_optimizers` runs |
    | It is not registered | Use `nn.ModuleList`, `nn.ModuleDict` or `nn.Parameter` |
    | It is built anew on every step | Build it in `__init__` or `setup` |
    | The optimizer is never stepped, or another one is | Step the one from `self.optimizers()` |
    | Two optimizers are swapped | Unpack them in the order of `configure_optimizers` |
    | Your optimizer's `step` changes nothing | Update the parameters in place |
    | The gradient is cleared or clipped away | Move `zero_grad()`; check the clipping limit |
    | The learning rate is zero, stuck or has collapsed | Check the schedule's length and its `interval` |
    | The update is lost to rounding, or below 1e-7 of the weights | Keep weights in float32, or raise the rate |
    | The scaler skips every step | Find the NaN, or use `bf16-mixed` |
    | The weights are overwritten | Remove the write that follows the step |

    It is an error if all that one optimizer holds has never moved. **Ignore it** for a part that is held back on
    purpose, though freezing it is cheaper. A schedule that decays to zero as planned is `info`, and so is a layer whose
    gradient is dropped, or whose optimizer rests, until some epoch or step while the others learn.
    Gradients that your own code piles up are given 138 batches, or three times the last gap between steps; if the
    source shows an accumulation, the first may take up to 1,100.

    ```python
    class Broken(Base):
        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), lr=1e-2)  # blamed


    class Repaired(Base):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-2)
    ```
    """

    code = "stale-weights"
    needs = (Gradients, Updates, Optimizers, Traces, Model)
    every_window = True
    patience: int = setting(30)
    pending: int = 0

    def judge(
        self, gradients: Gradients, updates: Updates, optimizers: Optimizers, traces: Traces, model: Model
    ) -> Iterator[Verdict]:
        parameters, patience = gradients.parameters, self.patience
        reported = parameters.mask(self.reported)
        if not len(gradients.norms):
            yield Unchanged() if self.batches else Undecided("no backward pass ran")
        else:
            fed = self.count(gradients, updates, optimizers, model, reported)
            # Weight decay moves weights whose gradient was erased, and a rate stuck near zero lets them creep.
            stuck = _at_stuck_rate(optimizers, 3 * patience)
            reported &= ~(updates.moved & (self.erased == 0) & ~stuck & (self.coarse == 0))
            reported &= ~(gradients.norms == FROZEN).all(axis=0)
            yield Unchanged(parameters.select(reported))
            wait = np.maximum(patience * (1 + self.has_moved), 2 * self.longest_wait)
            still = (updates.still | gradients.final) & (self.waiting >= wait) & self.proven_still
            erased = (self.erased >= _ERASED_INSPECTIONS) & (self.erased_batches >= patience)
            replaced = (self.replacements >= _REPLACEMENTS) & (self.batches >= patience) & ~gradients.held
            due = (still | erased | stuck | (self.coarse >= 2 * patience) | replaced) & fed & ~reported
            self.pending = 0
            if due.any():
                trace = traces.of(Suspicion(deep=True)) or traces.of(Suspicion())
                reasons = Reasons(self, due, gradients, updates, optimizers, model, trace)
                yield from reasons.symptoms()
                self.pending = reasons.pending
        yield from self._suspicions(gradients, reported)
        if self.pending:
            yield TooEarly(self.batches, self.batches + self.pending)

    def _suspicions(self, gradients: Gradients, reported: Mask) -> Iterator[Suspicion]:
        """Only a trace shows where a gradient is erased or weights are overwritten, and what `autograd.grad` takes."""
        # Layers behind weights that start at zero stand still for a few steps.
        waiting = self.proven_still & (self.waiting >= self.patience / 3) & ~reported
        if ((self.erased >= _ERASED_INSPECTIONS - 1) & ~reported | waiting & (self.update_ratio > 0)).any():
            yield Suspicion(deep=True)
        if (waiting & ~gradients.parameters.registered & ~gradients.held).any():
            yield Suspicion()


def _at_stuck_rate(optimizers: Optimizers, steps: int) -> Mask:
    """Parameters whose warm-up has stayed at a first rate far below the configured one."""
    stuck = np.zeros(len(optimizers.parameters), dtype=bool)
    for optimizer in optimizers:
        for indices, rate in optimizer.groups:
            # A warm-up over epochs is meant to stay at its first rate for a while.
            share = _STUCK_SHARE / 5 if optimizer.scheduler_per_epoch else _STUCK_SHARE
            if len(rate.recent) == 1 and 0 < rate.value <= share * rate.configured:
                stuck[list(indices)] = optimizer.scheduler_steps == 0 and optimizers.step - rate.since >= steps
    return stuck
