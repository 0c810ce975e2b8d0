"""An exception from a signal handler surfaces in whatever code is running. It is the user's, even if that is ours."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial


def pass_on_interruption(error: BaseException) -> None:
    """Raise the error again if an installed signal handler raised it."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


@contextmanager
def tolerating(but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Suppress any ``Exception`` other than an interruption and those of the kind ``but``."""
    try:
        yield
    except but:
        raise
    except Exception as error:
        pass_on_interruption(error)


def _code_of(handler: object) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    if not callable(handler):
        return None
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
