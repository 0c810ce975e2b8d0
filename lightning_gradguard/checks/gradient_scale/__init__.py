"""Gradients that vanish or explode."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in
from lightning_gradguard.common.settings import Count, positive_int


class GradientScale(Check):
    """Reports gradients that vanish beside those of other layers, or explode beside the run's own past.

    A small gradient that the optimizer makes up for, and a large one that is clipped, are not reported.

    Args:
        patience: For how many batches a gradient must be vanishingly small.

    Raises:
        ValueError: If ``patience`` is not a whole number of at least 1.

    Example::

        from lightning import Trainer
        from lightning_gradguard import GradientScale

        trainer = Trainer(callbacks=[GradientScale()])
    """

    rules = rules_in(__name__)

    def __init__(self, *, patience: Count = 60) -> None:
        self.patience = positive_int("patience", patience)
