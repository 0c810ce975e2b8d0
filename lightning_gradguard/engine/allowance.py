"""One budget for all work that nobody has asked for: a share of the run's own CPU time."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.005


class Allowance:
    """Probes, traces, histograms and checksums all draw on it. Only later rounds of probes can wait, so they do.

    Attributes:
        second_look: The second round comes regardless, if the first took fewer seconds than this.
    """

    def __init__(self) -> None:
        self.second_look = 0.0
        self._began, self._spent = time.process_time(), 0.0

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.process_time()
        try:
            yield
        finally:
            self._spent += time.process_time() - began

    def affords(self, seconds: float, second_round: bool) -> bool:
        own_time = time.process_time() - self._began - self._spent
        return (second_round and seconds < self.second_look) or self._spent + seconds <= _SHARE * own_time
