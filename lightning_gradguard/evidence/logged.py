"""The logged numbers that have never changed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.losses import scalar
from lightning_gradguard.evidence.numerics import fetch

_MAX_NAMES = 200


@record
class Constant:
    """A logged value, and the steps at which it has been seen logged anew: the first, the last, and how many."""

    value: float
    first: int
    last: int
    times: int = 1


@record
class Logged:
    """As of the end of a window.

    Attributes:
        constants: By name, those that have had one value so far.
        monitored: The names that decide on checkpoints and early stopping.
    """

    constants: Mapping[str, Constant]
    monitored: Sequence[str] = ()


class LoggedReader:
    """A name that has moved once is not read again."""

    def __init__(self) -> None:
        self._constants: dict[str, Constant] = {}
        self._latest: dict[str, Any] = {}
        self._moved: set[str] = set()

    def take(self, logged: Mapping[str, Any], monitored: Sequence[str], step: int) -> Logged:
        room = len(self._moved) + len(self._constants) < _MAX_NAMES
        known = (
            (name, each)
            for name, each in logged.items()
            if name in self._constants or (room and name not in self._moved)
        )
        fresh = {
            name: each
            for name, each in known
            if each is not self._latest.get(name) and not name.startswith("gradguard")
        }
        numbers = {name: number for name, each in fresh.items() if (number := scalar(each)) is not None}
        for name, value in zip(numbers, fetch(list(numbers.values())).tolist(), strict=True):
            before = self._constants.pop(name, None)
            if math.isfinite(value) and (before is None or before.value == value):
                self._constants[name] = (
                    Constant(value, before.first, step, before.times + 1) if before else Constant(value, step, step)
                )
                self._latest[name] = fresh[name]
            else:
                self._moved.add(name)
                self._latest.pop(name, None)
        return Logged(dict(self._constants), monitored)
