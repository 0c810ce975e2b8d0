"""Notes on which lines optimizers and schedulers are built."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradguard.source.frames import Stack, current_stack
from lightning_gradguard.tracing.forwarding import call_from
from lightning_gradguard.tracing.patches import wrapped

_thread = threading.local()


class Origins:
    """The stacks that built optimizers and schedulers in this thread while ``watching`` was on."""

    def __init__(self) -> None:
        self._stacks = WeakIdKeyDictionary()

    def of(self, built: object) -> Stack:
        stack: Stack = self._stacks.get(built, ())
        return stack

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Each callback may have its own.
        tables = vars(_thread).setdefault("tables", {})
        tables[self] = self._stacks
        try:
            with wrapped(Optimizer, "__init__", _noting), wrapped(LRScheduler, "__init__", _noting):
                yield
        finally:
            tables.pop(self, None)


def _noting(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def noted(built: object, /, *args: Any, **kwargs: Any) -> None:
        for table in vars(_thread).get("tables", {}).values():
            stack = current_stack()
            # The constructors of the user's own subclasses are not where it was built.
            start = next((index for index, frame in enumerate(stack) if frame.code.co_name != "__init__"), 0)
            table[built] = stack[start:]
        call_from(sys._getframe(1), initialise, (built, *args), kwargs)

    return noted
