"""The rule for a loss that leaves out nearly everything."""

from __future__ import annotations

from collections.abc import Iterator

from typing_extensions import override

from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.look_rule import LookRule
from lightning_gradguard.evidence.looks.ignored import Ignored, Unaligned
from lightning_gradguard.evidence.looks.look import Look
from lightning_gradguard.signals import Symptom

_MOST = 0.75
_HALF = 0.5
_FEWEST = 8
_NO_GRADIENT = ("zero-gradient", "non-finite", "vanishing-gradient")


class FewTargets(LookRule):
    """In three batches, the loss has next to nothing to learn from.

    The only loss is a cross-entropy, and it ignores all targets, or all those of most samples, or all but one class. Or
    most samples of a CTC loss have fewer frames than their labels need. A long prompt with a short answer is fine.
    """

    code = "loss-input"
    confirmations = 3

    @override
    def symptoms(self, look: Look) -> Iterator[Symptom]:
        for each in look.of(Ignored):
            if what := _what_is_ignored(each):
                how = "are masked" if each.index is None else f"equal `ignore_index={each.index}`"
                yield self.warning(
                    f"the cross-entropy ignores {what}",
                    cause="ignored",
                    notes=[f"{each.total - each.counted} of a batch's {each.total} targets {how}"],
                    hint="check which labels are masked, and that a limit on the length does not cut off the rest",
                    explains=_NO_GRADIENT,
                    **at(each.stack, "this gets the targets"),
                )
        for ctc in look.of(Unaligned):
            if ctc.share >= _HALF:
                yield self.warning(
                    f"{ctc.share:.0%} of the samples have too few frames for their labels, and teach CTC nothing",
                    cause="frames",
                    notes=[
                        f"a typical one has {ctc.frames} frames and {ctc.labels} labels; a repeated label needs two"
                    ],
                    hint="downsample less, or use larger units as labels; check the order of the lengths and axes",
                    explains=_NO_GRADIENT,
                    **at(ctc.stack, "no alignment exists for them"),
                )


def _what_is_ignored(targets: Ignored) -> str:
    if not targets.counted:
        return "every target"
    # A little padding beside one class is common: the first, in a contrastive loss, or the background.
    most_or_a_class = targets.counted <= _HALF * targets.total or (
        targets.index in (0, 1) and targets.counted < targets.total
    )
    if targets.only_class is not None and targets.counted >= _FEWEST and most_or_a_class:
        return f"every target but those of class {targets.only_class}"
    return f"every target of {targets.empty:.0%} of the samples" if targets.empty >= _MOST else ""
