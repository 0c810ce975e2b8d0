"""The rule for a loss that is not finite although no gradient is seen to be."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lightning_gradguard.checks.non_finite.nan_origin import account_of, symptom_of
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.signals import Symptom, TooEarly, Unchanged, Undecided
from lightning_gradguard.tracing.nonfinite import find_birth

_IN_A_ROW = 25


class NonFiniteLoss(Rule):
    """A loss that is NaN or Inf while no gradient is, is `info` on some batches and a warning on 25 in a row.

    Where gradients cannot be read, that is an error.
    """

    code = "non-finite"
    needs = (Losses, Gradients | None, Traces)
    bad_in_a_row: int = 0
    saw_gradients: bool = unsaved(bool)

    def judge(self, losses: Losses, gradients: Gradients | None, traces: Traces) -> Iterator[Verdict]:
        finite = np.isfinite(losses.values)
        self.saw_gradients |= gradients is not None and bool(len(gradients.norms))
        if not len(finite):
            yield Unchanged()
        elif gradients is not None and not np.isfinite(gradients.norms).all():
            yield Unchanged()
            if gradients.loss_scale is not None and finite.any() and not finite.all():
                yield self._now_and_then(", and the scaler skips their updates")
        elif finite.any():
            if self.bad_in_a_row < _IN_A_ROW:
                yield Unchanged()
            if 0 < self.bad_in_a_row < _IN_A_ROW or not finite.all():
                yield self._now_and_then("" if gradients is None else ", though no gradient is")
            self.bad_in_a_row = int(finite[::-1].argmax())
        else:
            self.bad_in_a_row += len(finite)
            yield from self._on_every_batch(gradients is not None, traces)
        if not self.saw_gradients and not self.reported:
            yield Undecided("no gradient was read")

    def _now_and_then(self, harm: str) -> Symptom:
        hint = "look for a mean over nothing, as when every label of a batch is ignored"
        return self.info(f"the loss is NaN or Inf on some batches{harm}", hint=hint, cause="loss only")

    def _on_every_batch(self, harmless: bool, traces: Traces) -> Iterator[Verdict]:
        suspicion = Suspicion(deep=True)
        yield from (suspicion, Unchanged())
        if self.bad_in_a_row < _IN_A_ROW or traces.awaited(suspicion):
            yield TooEarly(self.bad_in_a_row, max(_IN_A_ROW, self.bad_in_a_row + 1))
            return
        trace = traces.of(suspicion)
        account = account_of(None if trace is None else find_birth(trace))
        message = f"{account.what} reaches the loss on every batch" + ", but no gradient" * harmless
        yield symptom_of(account, "warning" if harmless else "error", message, [])
