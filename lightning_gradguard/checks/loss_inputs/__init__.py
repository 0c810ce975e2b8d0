"""Predictions and targets that do not suit the loss."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in


class LossInputs(Check):
    """Reports predictions and targets that do not suit the loss, be it one of torch's or written by hand.

    It reads what the loss's graph has saved for the backward pass, in the first batches and then now and again.

    Example::

        from lightning import Trainer
        from lightning_gradguard import LossInputs

        trainer = Trainer(callbacks=[LossInputs()])
    """

    rules = rules_in(__name__)

    def __init__(self) -> None:
        """It has no settings."""
