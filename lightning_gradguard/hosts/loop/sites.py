"""Places in a running loop, cheap enough to take at each call of the model."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from torch._dynamo.eval_frame import _TorchDynamoContext

from lightning_gradguard.evidence import step_hooks

Site = tuple[tuple[int, int], ...]
"""The ``id`` of the code and the instruction of each frame, innermost first. It keeps no variable alive."""

_COMPILED = {id(each) for each in _TorchDynamoContext.__call__.__code__.co_consts if isinstance(each, CodeType)}
# These wrap every closure of an optimizer but the first.
_PASSED_OVER = vars(step_hooks)


def present_site() -> Site:
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is not _PASSED_OVER:
            found.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


def is_in_compiled_function(site: Site) -> bool:
    """A trace cannot begin or end there: the function would be compiled with it."""
    return any(code in _COMPILED for code, _ in site)
