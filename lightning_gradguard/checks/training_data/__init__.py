"""Batches that are sorted or repeated."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in


class TrainingData(Check):
    """Reports batches of one class, and batches or rows that workers, ranks or the data set repeat.

    It reads fingerprints of what reaches the model. It never iterates a loader, and keeps no batch.

    Example::

        from lightning import Trainer
        from lightning_gradguard import TrainingData

        trainer = Trainer(callbacks=[TrainingData()])
    """

    rules = rules_in(__name__)

    def __init__(self) -> None:
        """It has no settings."""
