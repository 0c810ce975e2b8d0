"""The rule for a loss that is not finite although its gradients are."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lightning_gradguard.checks.non_finite.nan_origin import account_of, symptom_of
from lightning_gradguard.engine.rule import Rule, Verdict
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.signals import Unchanged
from lightning_gradguard.tracing.nonfinite import find_birth

_IN_A_ROW = 25


class NonFiniteLoss(Rule):
    """A loss that is NaN or Inf while no gradient is, is `info` on some batches and a warning on 25 in a row."""

    code = "non-finite"
    needs = (Losses, Gradients, Traces)
    every_window = True
    bad_in_a_row: int = 0

    def judge(self, losses: Losses, gradients: Gradients, traces: Traces) -> Iterator[Verdict]:
        finite = np.isfinite(losses.values)
        if not len(finite) or losses.monitor or not np.isfinite(gradients.norms).all():
            yield Unchanged()
        elif finite.any():
            if self.bad_in_a_row < _IN_A_ROW:
                yield Unchanged()
            self.bad_in_a_row = 0
            if not finite.all():
                hint = "look for a mean over nothing, as when every label of a batch is ignored"
                yield self.info(
                    "the loss is NaN or Inf on some batches, though no gradient is", hint=hint, cause="loss only"
                )
        else:
            self.bad_in_a_row += len(finite)
            suspicion = Suspicion(deep=True)
            yield from (suspicion, Unchanged())
            if self.bad_in_a_row >= _IN_A_ROW and not traces.awaited(suspicion):
                trace = traces.of(suspicion)
                account = account_of(None if trace is None else find_birth(trace))
                yield symptom_of(
                    account, "warning", f"{account.what} reaches the loss on every batch, but no gradient", []
                )
