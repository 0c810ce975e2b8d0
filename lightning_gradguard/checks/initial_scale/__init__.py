"""The size of the first weights and of the inputs."""

from __future__ import annotations

from lightning_gradguard.checks.base import Check, rules_in


class InitialScale(Check):
    """Reports units that start equal and stay so, weights that blow up the first loss, and inputs of a harmful size.

    Weights are judged by what they do to the activations, so a scale or a normalisation in the model is allowed for.

    Example::

        from lightning import Trainer
        from lightning_gradguard import InitialScale

        trainer = Trainer(callbacks=[InitialScale()])
    """

    rules = rules_in(__name__)

    def __init__(self) -> None:
        """It has no settings."""
