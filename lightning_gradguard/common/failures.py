"""Keeps our own exceptions apart from those of the user's signal handlers, which surface in whatever code runs."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

OWN_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    NameError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
    Warning,
)
"""What torch or a mistake of ours raises. Code that runs too often for ``deferred_signals`` catches only these."""

_SIGNALS = signal.valid_signals()


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Run signal handlers after the block, so that any ``Exception`` inside it is the block's own.

    Python's handler for Ctrl-C stays: it raises no ``Exception``, and looks at nothing.
    """
    # Python runs handlers in the main thread alone.
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}
    with ExitStack() as late, ExitStack() as restore:

        def defer(number: int, frame: FrameType | None) -> None:
            late.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            if handler is not signal.default_int_handler:
                restore.callback(signal.signal, number, handler)
                signal.signal(number, defer)
        yield
