"""Call stacks reduced to the frames that a user would recognise."""

from __future__ import annotations

import os
import sys
import sysconfig
from functools import lru_cache
from types import CodeType, FrameType
from typing import Literal, NamedTuple

Origin = Literal["framework", "library", "user"]

_FRAMEWORKS = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_utilities",
    "torchmetrics",
    "numpy",
    "jsonargparse",
    "lightning_gradguard",
)
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
FORWARDING = (lambda forwarded, args, kwargs: forwarded(*args, **kwargs)).__code__
"""Copies of this code stand in for a call's callers. It has one line, so a copy is at the line that it is given."""
TRANSPARENT: set[int] = set()
"""The ``id`` of code of ours that only passes on a call of the user's."""


class Frame(NamedTuple):
    """An instruction in a function. Unlike a real frame it keeps no local variable alive."""

    code: CodeType
    instruction: int

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.instruction < end)
        return next(lines, None) or self.code.co_firstlineno


Stack = tuple[Frame, ...]
"""Innermost frame first, without the frameworks' frames."""


@lru_cache(maxsize=4096)
def origin_of(file: str) -> Origin:
    """Tell the frameworks, which are never blamed, from other installed packages and from the user's own code."""
    for name in _FRAMEWORKS:
        location = getattr(sys.modules.get(name), "__file__", None)
        if location and file.startswith(os.path.join(os.path.dirname(location), "")):
            return "framework"
    if is_generated(file):
        return "framework"
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    return "framework" if file.startswith(("<frozen", _STANDARD_LIBRARY)) else "user"


def is_generated(file: str) -> bool:
    """Whether torch's compiler wrote the file."""
    return file.startswith("<eval_with_key") or "torchinductor" in file


def is_forwarding(code: CodeType) -> bool:
    return code.co_argcount == FORWARDING.co_argcount and code.co_varnames == FORWARDING.co_varnames


def current_stack() -> Stack:
    """The frames between here and the Trainer, or the top of the program if no Trainer is running."""
    return stack_from(sys._getframe(1))


def stack_from(frame: FrameType | None) -> Stack:
    frames = []
    while frame is not None:
        code = frame.f_code
        if origin_of(code.co_filename) != "framework" and not is_forwarding(code):
            frames.append(Frame(code, frame.f_lasti))
        elif code.co_name == "_fit_impl":
            break
        frame = frame.f_back
    return tuple(frames)


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame outside installed packages."""
    return next((frame for frame in stack if origin_of(frame.code.co_filename) == "user"), None)


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return origin_of(file) == "user" if file else kind.__module__ == "__main__"
