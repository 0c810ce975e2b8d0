"""An interval that starts short, so that a brief run has something to show too."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_FIRST_GAP = 10


class Cadence:
    """Due at steps 0, 10, 20, 40 and so on, and then at every multiple of the interval.

    Attributes:
        next: The step from which it is due.
    """

    def __init__(self, every_n_steps: int) -> None:
        self._every_n_steps = every_n_steps
        self.next = 0

    def due(self, step: int) -> bool:
        """Whether it is time; if so, move on to the next time."""
        if step < self.next:
            return False
        self.next = (step // self._every_n_steps + 1) * self._every_n_steps
        if step < self._every_n_steps:
            self.next = min(self.next, _FIRST_GAP * 2 ** (step // _FIRST_GAP).bit_length())
        return True


def evenly(indices: NDArray[np.intp], limit: int) -> NDArray[np.intp]:
    """At most ``limit`` of the indices, spread over all of them."""
    return indices if len(indices) <= limit else indices[np.linspace(0, len(indices) - 1, limit).round().astype(int)]
