"""Runs compiled code uncompiled for a while, so that its operations and calls can be seen."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import eval_frame

from lightning_gradguard.common.overlapping import overlapping
from lightning_gradguard.tracing.patches import wrapped
from lightning_gradguard.tracing.sites import is_called_by_operator


@contextmanager
def _forced() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), wrapped(eval_frame, "_callback_from_stance", _sparing_operators):
        yield


def _sparing_operators(choose: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Uncompiled, ``torch.cond`` gives no gradient to what its branches close over."""

    def spare(compiler: Any) -> Any:
        return compiler if is_called_by_operator(sys._getframe(1)) else choose(compiler)

    eval_frame.skip_code(spare.__code__)
    return spare


eager = overlapping(_forced)
"""``with eager():`` holds in every thread."""
