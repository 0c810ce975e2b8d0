"""The rule for a loss that expects log-probabilities and gets something else."""

from __future__ import annotations

from collections.abc import Iterator

from typing_extensions import override

from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.look_rule import LookRule
from lightning_gradguard.evidence.looks.look import Look
from lightning_gradguard.evidence.looks.scores import Picked, Scores
from lightning_gradguard.signals import Symptom

_ROUNDING = 0.02


class NotLogarithms(LookRule):
    """`nll_loss` or `ctc_loss` is given positive numbers, which no log-probability is: probabilities, or raw scores.

    Or the whole loss is minus the target's raw score, picked by hand.
    Using `nll_loss` only to pick the target's entry, for a formula that goes on from there, is not reported.
    """

    code = "loss-input"

    @override
    def symptoms(self, look: Look) -> Iterator[Symptom]:
        for picked in look.of(Picked):
            yield self.warning(
                "the loss is minus the target's raw score, so it falls without a floor",
                cause="picked",
                notes=["raising all scores at once lowers it, with nothing learned"],
                hint="use `log_softmax` on the scores first, or give them to `cross_entropy`",
                explains=("exploding-gradient",),
                **at(picked.stack, "this picks from raw scores"),
            )
        for each in look.of(Scores):
            probabilities = each.lowest >= 0 and each.off_one < _ROUNDING
            if not probabilities and not each.highest > _ROUNDING:
                continue
            what = "probabilities" if probabilities else "raw scores"
            edit = "in place of `softmax`" if probabilities else "on the scores"
            yield self.warning(
                f"`{each.function}` expects log-probabilities, and is given {what}",
                cause=each.function,
                notes=[f"they range from {each.lowest:.3g} to {each.highest:.3g}; a log-probability is never above 0"],
                hint=f"use `log_softmax` {edit}"
                + ", or give the logits to `cross_entropy`" * (each.function == "nll_loss"),
                explains=("exploding-gradient",),
                **at(each.stack, f"this gets {what}"),
            )
