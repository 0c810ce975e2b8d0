"""Rates, schedules and the direction of the updates."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in


class LearningRate(Check):
    """Reports a rate that is too high or too low, a schedule on the wrong clock, and updates that make the fit worse.

    A rate is judged by what the updates do, never by its value. No scheduler is stepped or changed.

    Example::

        from lightning import Trainer
        from lightning_gradguard import LearningRate

        trainer = Trainer(callbacks=[LearningRate()])
    """

    rules = rules_in(__name__)

    def __init__(self) -> None:
        """It has no settings."""
