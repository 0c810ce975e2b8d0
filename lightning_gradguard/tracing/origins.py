"""Notes on which lines optimizers and schedulers are built."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_gradguard.source.frames import Stack, current_stack
from lightning_gradguard.tracing.patches import replaced


class Origins:
    """The stacks that built optimizers and schedulers while ``watching`` was on."""

    def __init__(self) -> None:
        self._stacks: WeakKeyDictionary[object, Stack] = WeakKeyDictionary()

    def of(self, built: object) -> Stack:
        return self._stacks.get(built, ())

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            replaced(Optimizer, "__init__", self._noting(Optimizer.__init__)),
            replaced(LRScheduler, "__init__", self._noting(LRScheduler.__init__)),
        ):
            yield

    def _noting(self, initialise: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialise)
        def noted(built: object, *args: Any, **kwargs: Any) -> None:
            stack = current_stack()
            # The constructors of the user's own subclasses are not where it was built.
            start = next((index for index, frame in enumerate(stack) if frame.code.co_name != "__init__"), 0)
            if type(built).__hash__ is not None:
                self._stacks[built] = stack[start:]
            initialise(built, *args, **kwargs)

        return noted
