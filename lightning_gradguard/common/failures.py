"""Keeps our own exceptions apart from those of the user's signal handlers, which surface in whatever code runs."""

from __future__ import annotations

import ctypes
import importlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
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

_SIGNALS = list(map(int, signal.valid_signals()))
# Without the conversion to an enum, which takes twenty times as long.
_getsignal = importlib.import_module("_signal").getsignal
_LIBC = ctypes.CDLL(None) if os.name == "posix" else None


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Run signal handlers after the block, so that any ``Exception`` inside it is the block's own.

    Python's handler for Ctrl-C stays: it raises no ``Exception``, and looks at nothing.
    """
    # Python runs handlers in the main thread alone.
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {int(number): handler for number in numbers if callable(handler := _getsignal(number))}
    with ExitStack() as late, ExitStack() as restore:

        def defer(number: int, frame: FrameType | None) -> None:
            late.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            if handler is not signal.default_int_handler:
                restore.callback(_set_handler, number, handler)
                _set_handler(number, defer)
        yield


def _set_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """Change Python's handler alone. ``signal.signal`` also drops a native one, such as ``faulthandler``'s."""
    native = ctypes.create_string_buffer(512)  # room for any platform's `struct sigaction`
    saved = _LIBC is not None and _LIBC.sigaction(number, None, native) == 0
    signal.signal(number, handler)
    if _LIBC is not None and saved:
        _LIBC.sigaction(number, native, None)
