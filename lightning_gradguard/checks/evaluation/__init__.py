"""Modes, validation inputs and logged scores."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in


class Evaluation(Check):
    """Reports the wrong one of train and eval mode, validation inputs that are prepared otherwise, and stuck scores.

    It also looks at the modes in ``Trainer.validate`` and ``Trainer.test``.

    Example::

        from lightning import Trainer
        from lightning_gradguard import Evaluation

        trainer = Trainer(callbacks=[Evaluation()])
    """

    rules = rules_in(__name__)

    def __init__(self) -> None:
        """It has no settings."""
