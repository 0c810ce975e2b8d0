"""Our state in a checkpoint: plain data with a format version, and a checksum that shows any damage."""

from __future__ import annotations

import json
import warnings
import zlib
from contextlib import suppress
from typing import Any

from lightning_gradguard.casebook import Casebook
from lightning_gradguard.interruptions import pass_on_interruption
from lightning_gradguard.panel import Panel
from lightning_gradguard.signals import Signal

FORMAT = 1


class SavedState:
    """Saves and restores the findings and the checks. State that cannot be read costs a warning and a fresh start.

    Attributes:
        state: What was last saved or restored; empty if nothing was.
    """

    def __init__(self, panel: Panel, casebook: Casebook, speaks: bool) -> None:
        self.state: dict[str, Any] = {}
        self._panel, self._casebook, self._speaks = panel, casebook, speaks

    def update(self) -> list[Signal]:
        """Save the present. Returns a symptom for each check that failed to give its part."""
        memories, failures = self._panel.memory()
        self.state = seal({"checks": memories, **self._casebook.memory()})
        return failures

    def restore(self, state: dict[str, Any]) -> None:
        """Take back the findings, and keep the rest until the checks have started."""
        self._casebook.clear()
        try:
            self._casebook.recall(unseal(state))
            self.state = state
        except Exception as error:
            self._start_afresh(error)

    def recall_checks(self) -> bool:
        """False if that failed, so that the checks must start again."""
        try:
            self._panel.recall(unseal(self.state)["checks"] if self.state else {})
        except Exception as error:
            self._start_afresh(error)
            return False
        return True

    def _start_afresh(self, error: Exception) -> None:
        pass_on_interruption(error)
        self.state = {}
        self._casebook.clear()
        if self._speaks:
            with suppress(UserWarning):  # raised where warnings are errors
                message = f"GradGuard cannot read its state in the checkpoint and starts afresh: {error!r}"
                warnings.warn(message, stacklevel=2)


def seal(contents: dict[str, Any]) -> dict[str, Any]:
    """Wrap plain data."""
    return {"format": FORMAT, "checksum": _checksum(contents), "contents": contents}


def unseal(state: dict[str, Any]) -> dict[str, Any]:
    """The contents. Raises if they cannot be trusted: a wrong value would surface much later, or as a false finding."""
    if state["format"] != FORMAT:
        raise ValueError(f"its format is {state['format']!r}, and this release reads {FORMAT}")
    contents: dict[str, Any] = state["contents"]
    if state["checksum"] != _checksum(contents):
        raise ValueError("it is damaged")
    return contents


def _checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents).encode())
