"""Parameters that are meant to learn but get no gradient, or a gradient of zero."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in
from lightning_gradguard.common.settings import Count, positive_int


class MissingGradients(Check):
    """Reports parameters whose gradient is None or zero, and loss terms that have none, with the line at fault.

    Only parameters that an optimizer holds are judged. A traced cut is reported after five batches.

    Args:
        patience: For how many batches a gradient must otherwise be missing; up to twice as many if there once was one.

    Raises:
        ValueError: If ``patience`` is not a whole number of at least 1.

    Example::

        from lightning import Trainer
        from lightning_gradguard import MissingGradients

        trainer = Trainer(callbacks=[MissingGradients(patience=200)])
    """

    rules = rules_in(__name__)

    def __init__(self, *, patience: Count = 50) -> None:
        self.patience = positive_int("patience", patience)
