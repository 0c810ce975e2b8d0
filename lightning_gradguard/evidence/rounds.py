"""What the readers have in common that capture calls in a batch and run copies after it."""

from __future__ import annotations

import enum
from contextlib import ExitStack
from typing import Any

from torch import nn

from lightning_gradguard.evidence.model import is_compiled


class Turn(enum.Enum):
    """Why the planner calls on a reader."""

    FULL = enum.auto()
    REDUCED = enum.auto()  # a full round would take more than its share of the time
    RETRY = enum.auto()


class RoundReader:
    """The planner begins its rounds; it is then called for each batch while it is ``watching``.

    Attributes:
        wants_retry: The last batch lacked a call that a later one may have.
    """

    def __init__(self, module: nn.Module, sharded: bool) -> None:
        self.watching = self.wants_retry = False
        self._module, self._sharded = module, sharded

    def begin_round(self, turn: Turn) -> None:
        raise NotImplementedError

    def begin_batch(self, data: Any, cleanup: ExitStack) -> None:
        """Whatever is installed belongs on ``cleanup``, which closes before ``take``."""
        raise NotImplementedError

    def take(self, step: int) -> object:
        """Run the copies, and return the evidence. No signal handler runs meanwhile."""
        raise NotImplementedError

    def _why_not_watchable(self) -> str:
        """Why modules cannot be watched and copied without changing how the run goes; empty if they can."""
        if is_compiled(self._module):
            return "the model is compiled, and watching its modules would run it uncompiled"
        return "the weights are sharded across ranks, and a copy would have to gather them" if self._sharded else ""
