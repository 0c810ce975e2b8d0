"""The rule for a NaN that the user's code deals with."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.engine.rule import Rule, Verdict
from lightning_gradguard.evidence.non_finite import DiscardedGradient
from lightning_gradguard.signals import Unchanged


class Discarded(Rule):
    """A NaN that your code discards before the update is `info`."""

    code = "non-finite"
    needs = DiscardedGradient

    def judge(self, discarded: DiscardedGradient) -> Iterator[Verdict]:
        yield Unchanged()
        message = "a NaN or Inf reached the gradient of {subjects}, and was discarded before the update"
        yield self.info(message, discarded.reached, cause="discarded")
