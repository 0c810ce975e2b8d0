"""Finds the statements of a plain loop that computed the present batch's loss."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, TracebackType

import torch

from lightning_gradguard.hosts.loop.variables import frames_from, variables_of
from lightning_gradguard.source.frames import Frame
from lightning_gradguard.source.slices import slice_of

Site = tuple[tuple[int, int], ...]
"""The ``id`` of the code and the instruction of each frame, innermost first. It keeps no variable alive."""


def site_from(frame: FrameType | None) -> Site:
    found = []
    while frame is not None:
        found.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


@dataclass
class Course:
    """Where a batch has been.

    Attributes:
        first_call: Where it first called the model.
        autocast: The type to which that call was cast, if any.
        backward: Where its latest backward pass began.
        traceback: That of the exception that has ended it.
    """

    first_call: Site = ()
    autocast: torch.dtype | None = None
    backward: Site = ()
    traceback: TracebackType | None = None

    def statements(self) -> Callable[[], None] | None:
        """Those of the innermost frame that made both calls and still has its variables."""
        first, last = dict(reversed(self.first_call)), dict(reversed(self.backward))
        frames, traceback = frames_from(sys._getframe()), self.traceback
        if traceback is not None:
            ended = []
            while traceback is not None:
                ended.append((traceback.tb_frame, traceback.tb_lasti))
                traceback = traceback.tb_next
            frames, last = frames_from(ended[-1][0]), {id(frame.f_code): at for frame, at in ended}
        for frame in frames:
            code = frame.f_code
            if id(code) in first and id(code) in last:
                lines = Frame(code, first[id(code)]).line, Frame(code, last[id(code)]).line
                return slice_of(code, *lines, variables_of(frame), frame.f_globals)
        return None
