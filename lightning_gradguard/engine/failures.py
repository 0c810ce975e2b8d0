"""Switches off a part of GradGuard that raises, and nothing else."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from lightning_gradguard.common.devices import failure_of
from lightning_gradguard.common.failures import OWN_ERRORS, deferred_signals
from lightning_gradguard.common.settings import SettingError
from lightning_gradguard.signals import Symptom

Result = TypeVar("Result")

CODES = ("check-skipped", "check-failed")


class Failures:
    """Runs the readers, the rules and the writers, each under its name.

    Args:
        device: Where the model trains.

    Attributes:
        failed: The parts that are switched off, each with the reason that a check's status gives.
        notices: What has yet to be told.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.failed: dict[str, str] = {}
        self.notices: list[Symptom] = []
        self._caught: tuple[type[Exception], ...] = OWN_ERRORS

    def attempt(self, part: str, action: Callable[..., Result], *arguments: Any) -> Result | None:
        """None if the part fails now or has failed before. Only a ``SettingError`` gets through."""
        if part in self.failed:
            return None
        try:
            return action(*arguments)
        except SettingError:
            raise
        except self._caught as error:
            self.fail(part, error)
            return None

    def fail(self, part: str, error: Exception) -> None:
        # A device reports a kernel's error to whoever waits for it next, which is often we.
        if lost := failure_of(self._device):
            self.failed[part] = "the device failed"
            message = f"the device refuses all work, so nothing more is read: {lost}"
            hint = "to see which of your lines it is, run with `CUDA_LAUNCH_BLOCKING=1`, or on the CPU"
            self.notices.append(skipped("device", message, hint=hint))
        else:
            self.failed[part] = "it failed; see the check-failed warning"
            self.notices.append(failure(part, error))

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """For long work, and for code that is not ours: no signal handler runs, so every exception is caught."""
        if self._caught is not OWN_ERRORS:
            yield
            return
        with deferred_signals():
            self._caught = (Exception,)
            try:
                yield
            finally:
                self._caught = OWN_ERRORS


def skipped(what: str, message: str, **details: Any) -> Symptom:
    """Something could not be checked, and the message says why.

    It is `info`, so that silence always means that a check looked. [Support](support.md) lists the set-ups in which
    this happens.

    ```python
    class Broken(Base):
        def configure_callbacks(self):
            return GradGuard(histograms=GradientHistograms(max_parameters=2))


    class Repaired(Base):
        def configure_callbacks(self):
            return GradGuard(histograms=GradientHistograms(max_parameters=4))
    ```
    """
    return Symptom(code="check-skipped", severity="info", message=message, cause=what, **details)


def failure(part: str, error: BaseException) -> Symptom:
    """A rule, a reader or a writer of GradGuard raised an exception and is switched off; training and the rest go on.

    The note has the traceback. Unless the cause is yours, such as a full disk or your own check, it is a bug in
    GradGuard worth reporting.

    ```python
    class Peeking(Check):
        def __init__(self, row):
            self.row = row

        def examine(self, window):
            self.norms = [window.norms[self.row]] if len(window.norms) else []


    class Broken(Base):
        def configure_callbacks(self):
            return GradGuard(extra_checks=[Peeking(row=99)])


    class Repaired(Base):
        def configure_callbacks(self):
            return GradGuard(extra_checks=[Peeking(row=-1)])
    ```
    """
    return Symptom(
        code="check-failed",
        severity="warning",
        message=f"`{part}` raised {type(error).__name__} and is switched off; training goes on",
        subjects=[part],
        notes=["".join(traceback.format_exception(error)).rstrip()],
        cause=part,
        contained=True,
    )


def untraced(reason: object) -> Symptom:
    return skipped("tracing", f"steps are not traced, so findings come without lines: {reason}")
