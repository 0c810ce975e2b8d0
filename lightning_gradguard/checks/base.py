"""The shell that makes a rule a Lightning callback."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar

from lightning_gradguard.callback import SessionCallback
from lightning_gradguard.observe.observations import Backward, Batch, Incident, Run, Window
from lightning_gradguard.signals import Signal


class Check(SessionCallback):
    """Base class of every check. It works alone in ``Trainer(callbacks=...)`` or in ``GradGuard(extra_checks=...)``.

    Subclassing is experimental: the methods below may change between releases. Override those that you need; each
    yields what it has to say. If one raises, the check is switched off and training goes on.

    Attributes:
        codes: The codes of the symptoms that the check may report.
        needs_gradients: Whether it is skipped under a strategy whose gradients cannot be read.

    Example::

        from lightning_gradguard import Check, Symptom

        class HugeGradients(Check):
            codes = ("huge-gradient",)

            def examine(self, window):
                names = window.parameters.select((window.norms > 1e3).any(axis=0))
                if names:
                    yield Symptom(code="huge-gradient", severity="warning", subjects=names,
                                  message="the gradient of {subjects} is above 1000")
    """

    codes: ClassVar[tuple[str, ...]] = ()
    needs_gradients: ClassVar[bool] = True

    def start(self, run: Run) -> None:
        """Forget any earlier run. Raise ``SettingError`` here if a setting does not fit the model."""

    def before_batch(self, batch: Batch) -> None:
        """Prepare for a batch. Whatever is installed on the model belongs on ``batch.cleanup``."""

    def after_backward(self, backward: Backward) -> Iterable[Signal]:
        """Look at fresh gradients, before the optimizer uses them."""
        return ()

    def on_incident(self, incident: Incident) -> Iterable[Signal]:
        """Learn what became of a NaN or Inf."""
        return ()

    def after_batch(self, batch: Batch) -> Iterable[Signal]:
        """Work on what was captured. ``batch.cleanup`` has run."""
        return ()

    def sleeps_until(self) -> float:
        """The step before which ``before_batch``, ``after_backward`` and ``after_batch`` need not be called.

        It is asked after any other call, and not inherited by a class that overrides one of the three. Gradients that
        are not finite, explode or are about to cause a crash reach ``after_backward`` all the same.
        """
        return math.inf

    def examine(self, window: Window) -> Iterable[Signal]:
        """Judge the steps since the last call."""
        return ()

    def progress(self) -> tuple[int, int]:
        """How many steps the check has seen, and how many it needs before silence means anything."""
        return 0, 0

    def skipped(self) -> str:
        """Why the check looked at nothing, for the summary; empty if it did look."""
        return ""

    def memory(self) -> dict[str, Any]:
        """What a resumed run needs, in numbers, strings, lists and dicts."""
        return {}

    def recall(self, memory: dict[str, Any]) -> None:
        """Take back what ``memory`` gave. Called after ``start``."""

    def _checks(self) -> list[Check]:
        return [self]

    def __getstate__(self) -> dict[str, Any]:
        """What ``start`` and later calls added belongs to one run, and may hold parts of its model."""
        state = super().__getstate__()
        kept = state.get("_attributes_before_start", state)
        return {key: value for key, value in state.items() if key in kept}

    def _note_settings(self) -> None:
        vars(self).setdefault("_attributes_before_start", set(vars(self)))

    def _wakes_at(self) -> float:
        for names in map(vars, (self, *type(self).__mro__)):
            if "sleeps_until" in names:
                return self.sleeps_until()
            if names.keys() & {"before_batch", "after_backward", "after_batch"}:
                break
        return 0

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Check, method) or method in vars(self)
