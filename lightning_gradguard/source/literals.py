"""Tells a number that is written in a function from one that it has computed."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType

# From Python 3.14 on, these hold their constant themselves, and `co_consts` does not.
_INLINE = ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")


def is_literal_in(code: CodeType, number: object) -> bool:
    return any(number is literal for literal in (*code.co_consts, *_inline_constants(code)))


@lru_cache(maxsize=1024)
def _inline_constants(code: CodeType) -> tuple[object, ...]:
    return tuple(each.argval for each in dis.get_instructions(code) if each.opname in _INLINE)
