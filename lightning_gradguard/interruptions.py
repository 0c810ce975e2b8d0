"""An exception from a signal handler surfaces in whatever code is running. It is the user's, even if that is ours."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType


def pass_on_interruption(error: BaseException) -> None:
    """Raise the error again if a signal handler raised it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(_handles_signal(frame, interrupted) for interrupted, frame in pairwise(frames)):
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


def _handles_signal(frame: FrameType, interrupted: FrameType) -> bool:
    """Python calls a handler with a number and the frame that was running. Its code may be any decorator's."""
    names, rest, _, values = inspect.getargvalues(frame)
    others = values.get(rest or "")
    arguments = [*map(values.get, names), *(others if isinstance(others, tuple) else ())]
    return any(type(number) is int and given is interrupted for number, given in pairwise(arguments))
