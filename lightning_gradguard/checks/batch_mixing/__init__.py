"""Does one sample's output depend on another's input?"""

from __future__ import annotations

from typing import Any

from typing_extensions import override

from lightning_gradguard.checks.base import Check, rules_in
from lightning_gradguard.common import settings
from lightning_gradguard.common.settings import Count, Unset
from lightning_gradguard.evidence.mixing import MixingSettings


class BatchMixing(Check):
    """Changes one sample's input, on a copy in eval mode, and names the line through which the others' outputs change.

    A reshape, a softmax or a sequence layer across the batch is a warning, and a statistic of the batch is ``info``.
    BatchNorm, similarities between samples and time-first models are no finding. Code that may not be copied, and
    ``training_step`` itself, are judged from the graph and one traced step. So are sharded models.
    Compiled ones are skipped.

    Args:
        every_n_steps: How often to look, besides the second and the 101st batch. By default every 1,000 steps, or
            less often where the budget for unasked work has no room.
        max_seconds: A look that takes longer is given up.

    Raises:
        ValueError: If a setting is out of range.

    Example::

        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[BatchMixing(every_n_steps=5000)])
    """

    rules = rules_in(__name__)

    def __init__(self, *, every_n_steps: Count | Unset = None, max_seconds: float = 10.0) -> None:
        self.every_n_steps = settings.optional_int("every_n_steps", every_n_steps)
        self.max_seconds = settings.positive_number("max_seconds", max_seconds)

    @override
    def _requests(self) -> dict[str, Any]:
        return {"mixing": MixingSettings(self.every_n_steps, self.max_seconds)}
