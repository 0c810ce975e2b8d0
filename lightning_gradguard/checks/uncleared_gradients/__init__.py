"""Gradients that pile up across optimizer steps."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in
from lightning_gradguard.common.settings import Count, positive_int


class UnclearedGradients(Check):
    """Reports gradients that survive an update, or that another optimizer's pass has left, under manual optimization.

    Accumulating over several batches before one step is not reported.

    Args:
        patience: How many optimizer steps a gradient must survive.

    Raises:
        ValueError: If ``patience`` is not a whole number of at least 1.

    Example::

        from lightning import Trainer
        from lightning_gradguard import UnclearedGradients

        trainer = Trainer(callbacks=[UnclearedGradients()])
    """

    rules = rules_in(__name__)

    def __init__(self, *, patience: Count = 5) -> None:
        self.patience = positive_int("patience", patience)
