"""Weights that are lost, or that change when they should not."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in


class WeightIntegrity(Check):
    """Reports weights that a checkpoint or a resume loses, frozen ones that change, and ranks whose weights part.

    The ranks compare checksums when a window ends, so an ordinary step gains no collective.

    Example::

        from lightning import Trainer
        from lightning_gradguard import WeightIntegrity

        trainer = Trainer(callbacks=[WeightIntegrity()])
    """

    rules = rules_in(__name__)

    def __init__(self) -> None:
        """It has no settings."""
