"""How much a probe may cost, and how it gives up."""

from __future__ import annotations

import textwrap
import time

MAX_SECONDS = 30.0
MAX_ELEMENTS = 20_000_000

# Intermediate results may fill this many times the room of the weights and inputs.
_WORKSPACE = 8
_FLOAT64_BYTES = 8


class Inconclusive(Exception):
    """The probe cannot decide. The message is the reason that the user reads."""


class OverBudget(Inconclusive):
    """The probe has reached a limit on time or size."""


class Budget:
    """The limits of one probe. Its clock starts when it is made."""

    def __init__(self, max_seconds: float = MAX_SECONDS, max_elements: int = MAX_ELEMENTS) -> None:
        self.max_seconds = max_seconds
        self.max_elements = max_elements
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def check_time(self) -> None:
        if self.seconds > self.max_seconds:
            raise OverBudget(f"it takes longer than `max_seconds={self.max_seconds:g}`")

    def check_size(self, elements: int) -> None:
        if elements > self.max_elements:
            raise OverBudget(f"its weights and inputs are larger than `max_elements={self.max_elements}`")

    def check_workspace(self, size_in_bytes: int) -> None:
        if size_in_bytes > _WORKSPACE * _FLOAT64_BYTES * self.max_elements:
            raise OverBudget(
                f"its intermediate results need more memory than `max_elements={self.max_elements}` allows"
            )


def reason_for(error: Exception) -> str:
    """One line on why a probe ended early."""
    if isinstance(error, Inconclusive):
        return str(error)
    first_line = textwrap.shorten(str(error).strip().partition("\n")[0], 160, placeholder=" ...")
    return f"its float64 copy raises `{type(error).__name__}`: {first_line}".removesuffix(": ")
