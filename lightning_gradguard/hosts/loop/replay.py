"""Finds the statements of a plain loop that computed the present batch's loss."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import TracebackType

import torch

from lightning_gradguard.hosts.loop.sites import Site
from lightning_gradguard.hosts.loop.variables import frames_from, variables_of
from lightning_gradguard.source.frames import Frame
from lightning_gradguard.source.slices import Slice, slice_of


@dataclass
class Course:
    """Where a batch has been.

    Attributes:
        first_call: Where it first called the model.
        caller: The ``id`` of the innermost code there that is not a framework's.
        autocast: The type to which that call was cast, if any.
        backward: Where its latest backward pass began.
        traceback: That of the exception that has ended it.
    """

    first_call: Site = ()
    caller: int = 0
    autocast: torch.dtype | None = None
    backward: Site = ()
    traceback: TracebackType | None = None

    def statements(self) -> Slice | None:
        """Those of the innermost frame that made both calls and still has its variables."""
        first, last = dict(reversed(self.first_call)), dict(reversed(self.backward))
        frames, traceback = frames_from(sys._getframe()), self.traceback
        if traceback is not None:
            ended = []
            while traceback is not None:
                ended.append((traceback.tb_frame, traceback.tb_lasti))
                traceback = traceback.tb_next
            frames, last = frames_from(ended[-1][0]), {id(frame.f_code): at for frame, at in ended}
        for frame in (frame for frame in frames if id(frame.f_code) in first.keys() & last.keys()):
            code = frame.f_code
            begin, end = first[id(code)], last[id(code)]
            # A call that has not returned may be the whole training.
            unfinished = begin == (frame.f_lasti if self.traceback is None else end)
            if unfinished and (self.traceback is None or id(code) != self.caller):
                return None
            lines = Frame(code, begin).line, Frame(code, end).line
            return slice_of(code, *lines, variables_of(frame), frame.f_globals)
        return None
