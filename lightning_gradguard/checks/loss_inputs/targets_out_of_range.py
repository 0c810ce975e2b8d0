"""The rule for targets that a loss is not defined for."""

from __future__ import annotations

from collections.abc import Iterator

from typing_extensions import override

from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.look_rule import LookRule
from lightning_gradguard.evidence.looks.look import Look
from lightning_gradguard.evidence.looks.target_range import TargetRange
from lightning_gradguard.signals import Symptom

_SOME = 0.002
_MASK_LEVEL = 60
_MOSTLY = 0.7


class TargetsOutOfRange(LookRule):
    """A binary cross-entropy or a Dice loss gets targets outside 0 to 1, such as masks of 255 or labels of -1.

    Or `soft_margin_loss` gets labels of 0. Targets that a weight or a later mask leaves out do not count.
    """

    code = "loss-input"

    @override
    def symptoms(self, look: Look) -> Iterator[Symptom]:
        for each in look.of(TargetRange):
            span = f"from {each.lowest:.3g} to {each.highest:.3g}"
            if each.kind == "signs":
                if each.lowest == 0:
                    yield self.warning(
                        f"`soft_margin_loss` needs labels of -1 and 1, and gets labels {span}",
                        cause=each.kind,
                        notes=["a label of 0 gives no gradient"],
                        hint="pass `2 * labels - 1`",
                        **at(each.stack, "this gets the labels"),
                    )
            elif each.outside > _SOME and (each.kind == "binary" or _is_mask(each)):
                loss = "binary cross-entropy" if each.kind == "binary" else "overlap"
                yield self.warning(
                    f"the {loss} needs targets from 0 to 1, and gets targets {span}",
                    cause="range",
                    notes=[f"{each.outside:.0%} of them are outside, so the loss can fall below zero"],
                    hint=f"{_conversion(each)}; mask out any that only mark a missing label",
                    explains=("exploding-gradient",),
                    **at(each.stack, "this uses the targets"),
                )


def _is_mask(targets: TargetRange) -> bool:
    """A product with probabilities may also be an expected value, or hold a weight for the foreground."""
    return targets.lowest == 0 and targets.highest > _MASK_LEVEL and targets.at_ends > _MOSTLY


def _conversion(targets: TargetRange) -> str:
    if targets.lowest == 0:
        return f"divide the targets by {targets.highest:.3g}"
    return (
        f"map {targets.lowest:.3g} to 0 and {targets.highest:.3g} to 1" if targets.at_ends == 1 else "scale the targets"
    )
