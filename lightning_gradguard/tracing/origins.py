"""Notes on which lines optimizers and schedulers are built."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradguard.common.records import record
from lightning_gradguard.source.arguments import numbers_of
from lightning_gradguard.source.frames import Stack, current_stack, is_forwarding, origin_of
from lightning_gradguard.tracing.forwarding import call_from
from lightning_gradguard.tracing.patches import wrapped

_thread = threading.local()


@record
class Origin:
    """The call that built something.

    Attributes:
        stack: From the user's own line outwards, if there is one: a library's factory does what it is told.
        numbers: The numbers among the arguments of the function that this line calls, by name.
        parameters: The names of all that function's positional parameters.
    """

    stack: Stack = ()
    numbers: tuple[tuple[str, float], ...] = ()
    parameters: tuple[str, ...] = ()


class Origins:
    """The calls that built optimizers and schedulers in this thread while ``watching`` was on."""

    def __init__(self) -> None:
        self._stacks = WeakIdKeyDictionary()

    def of(self, built: object) -> Origin:
        origin: Origin = self._stacks.get(built, Origin())
        return origin

    def note(self, built: object, origin: Origin) -> None:
        """For what was built earlier."""
        if not self.of(built).stack:
            self._stacks[built] = origin

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Each callback may have its own.
        tables = vars(_thread).setdefault("tables", {})
        tables[self] = self._stacks
        try:
            with ExitStack() as patches:
                # The last does not call its base's constructor.
                for kind in (Optimizer, LRScheduler, ReduceLROnPlateau):
                    patches.enter_context(wrapped(kind, "__init__", _noting))
                yield
        finally:
            tables.pop(self, None)


def _noting(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def noted(built: object, /, *args: Any, **kwargs: Any) -> None:
        for table in vars(_thread).get("tables", {}).values():
            table[built] = _origin(sys._getframe(1))
        call_from(sys._getframe(1), initialise, (built, *args), kwargs)

    return noted


def _origin(frame: FrameType) -> Origin:
    # The constructors of the user's own subclasses are not where it was built.
    stack = current_stack()
    callers = [index for index, each in enumerate(stack) if each.code.co_name != "__init__"]
    own = [index for index in callers if origin_of(stack[index].code.co_filename) == "user"]
    stack = stack[next(iter(own or callers), 0) :]
    while stack and frame.f_back is not None and frame.f_code is not stack[0].code:
        if frame.f_back.f_code is stack[0].code and not is_forwarding(frame.f_code):
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            return Origin(stack, numbers_of(frame), names[1:] if names[:1] == ("self",) else names)
        frame = frame.f_back
    return Origin(stack)
