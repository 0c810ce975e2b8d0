"""How much a probe may cost and do, and how it gives up."""

from __future__ import annotations

import math
import textwrap
import time
from collections.abc import Iterable
from functools import cached_property
from typing import NoReturn

from torch import Tensor

from lightning_gradguard.common.devices import to_cpu
from lightning_gradguard.probing import internals, shared_classes

MAX_SECONDS = 30.0
MAX_ELEMENTS = 20_000_000
TOO_SLOW = "it takes too long for a probe that nobody has asked for; name it in `GradCheck(modules=...)`"

# Intermediate results may fill this many times the room of the weights and inputs.
_WORKSPACE = 8
_FLOAT64_BYTES = 8


class Inconclusive(Exception):
    """The probe cannot decide. The message is the reason that the user reads."""


class OverBudget(Inconclusive):
    """The probe has reached a limit on time or size."""


class NotPure(Inconclusive):
    """A confined copy was stopped before something that is not on the allow-list."""


class Budget:
    """The limits of one probe. Its clock starts when it is made.

    Attributes:
        confined: Whether copies are cut off from all that is not plainly pure.
        unasked_seconds: The CPU time after which a probe that nobody has asked for ends.
        refusal: Why the present evaluation was stopped. It stays here, since a forward may catch the exception.
    """

    def __init__(self, max_seconds: float = MAX_SECONDS, max_elements: int = MAX_ELEMENTS) -> None:
        self.max_seconds = max_seconds
        self.max_elements = max_elements
        self.confined = True
        self.refusal: Inconclusive | None = None
        self.unasked_seconds = math.inf
        self._started, self._cpu_before = time.perf_counter(), time.thread_time()
        self._fetched: dict[int, tuple[Tensor, Tensor]] = {}
        self._fetched_elements = 0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @cached_property
    def added_to_torch(self) -> dict[str, type]:
        """Looked for once, for all the copies of the probe."""
        return shared_classes.added_to_torch()

    def refuse(self, refusal: Inconclusive) -> NoReturn:
        self.refusal = self.refusal or refusal
        raise refusal

    def check_time(self) -> None:
        if (seconds := self.seconds) > self.max_seconds:
            self.refuse(OverBudget(f"it takes longer than `max_seconds={self.max_seconds:g}`"))
        if seconds > self.unasked_seconds and time.thread_time() - self._cpu_before > self.unasked_seconds:
            self.refuse(OverBudget(TOO_SLOW))

    def check_size(self, elements: int) -> None:
        if elements > self.max_elements:
            self.refuse(OverBudget(f"its weights and inputs are larger than `max_elements={self.max_elements}`"))

    @property
    def workspace(self) -> int:
        """The bytes that an evaluation may hold."""
        return _WORKSPACE * _FLOAT64_BYTES * self.max_elements

    def check_workspace(self, size_in_bytes: int) -> None:
        if size_in_bytes > self.workspace:
            reason = f"its intermediate results need more memory than `max_elements={self.max_elements}` allows"
            self.refuse(OverBudget(reason))

    def on_cpu(self, tensor: Tensor) -> Tensor:
        """The tensor's values, to be read only. Those on another device are fetched once for the whole probe."""
        with internals.unobserved():
            if tensor.is_cpu or tensor.is_meta:
                return tensor.detach()
            self.fetch([tensor])
            return self._fetched[id(tensor)][1]

    def fetch(self, tensors: Iterable[Tensor]) -> None:
        """Bring what ``on_cpu`` is about to be asked for, without a wait for each tensor."""
        with internals.unobserved():
            new = {id(each): each for each in tensors if not (each.is_cpu or each.is_meta or id(each) in self._fetched)}
            elements = self._fetched_elements + sum(tensor.numel() for tensor in new.values())
            self.check_size(elements)
            self._fetched_elements = elements
            self._fetched.update(zip(new, zip(new.values(), to_cpu(list(new.values())), strict=True), strict=True))


def reason_for(error: Exception) -> str:
    """One line on why a probe ended early."""
    if isinstance(error, Inconclusive):
        return str(error)
    first_line = textwrap.shorten(str(error).strip().partition("\n")[0], 160, placeholder=" ...")
    return f"its float64 copy raises `{type(error).__name__}`: {first_line}".removesuffix(": ")
