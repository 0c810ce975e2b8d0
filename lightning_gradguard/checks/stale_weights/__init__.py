"""Parameters that get a gradient but no update."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in
from lightning_gradguard.common.settings import Count, positive_int


class StaleWeights(Check):
    """Reports parameters that get a gradient but do not change, and says why.

    Args:
        patience: For how many batches with a gradient the weights must stand still; twice as many if they once moved.

    Raises:
        ValueError: If ``patience`` is not a whole number of at least 1.

    Example::

        from lightning import Trainer
        from lightning_gradguard import StaleWeights

        trainer = Trainer(callbacks=[StaleWeights()])
    """

    rules = rules_in(__name__)

    def __init__(self, *, patience: Count = 30) -> None:
        self.patience = positive_int("patience", patience)
