"""Keeps the compiler out of hooks that run inside the user's step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Like ``torch.compiler.disable``, whose own wrapper would take longer than most of our hooks."""
    disabled = torch.compiler.disable(function)

    def without_compiler(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return disabled(*args, **kwargs)
        compiler = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(compiler)

    skip_code(without_compiler.__code__)
    return cast(Function, functools.wraps(function)(without_compiler))
