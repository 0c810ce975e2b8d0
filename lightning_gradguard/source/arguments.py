"""The parameters of functions, and the arguments of running ones."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial, partialmethod
from types import FrameType, MethodType
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED: dict[str, Any] = {"annotation_format": Format.STRING}
else:
    _UNEVALUATED: dict[str, Any] = {}


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Without evaluating the annotations, which may name what only a type checker imports."""
    return list(inspect.signature(function, **_UNEVALUATED).parameters.values())


def arguments_of(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The present values of the positional parameters, and the extra keywords. A deleted one is None."""
    code, (names, rest, keywords, values) = frame.f_code, inspect.getargvalues(frame)
    extra = values.get(rest) if rest else ()
    args = (*map(values.get, names[: code.co_argcount]), *(extra if type(extra) is tuple else ()))
    options = values.get(keywords) if keywords else {}
    return args, dict(options) if type(options) is dict else {}


def numbers_of(frame: FrameType) -> tuple[tuple[str, float], ...]:
    """The named parameters and extra keywords that hold a number."""
    names, _, _, values = inspect.getargvalues(frame)
    given: dict[str, Any] = {name: values.get(name) for name in names} | arguments_of(frame)[1]
    return tuple((name, value) for name, value in given.items() if type(value) in (int, float))


def function_behind(target: Any) -> Any:
    """The function whose frame comes first when a partial, a method or a function is called."""
    if issubclass(type(target), partial | partialmethod):
        return function_behind(target.func)
    if issubclass(type(target), MethodType | staticmethod | classmethod):
        return function_behind(target.__func__)
    return target
