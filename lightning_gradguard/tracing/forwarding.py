"""Passes on an intercepted call so that it gets the arguments and the callers that it would have had without us."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch.overrides import handle_torch_function

from lightning_gradguard.source.frames import FORWARDING, is_forwarding

# torch's warnings look up to five frames up, as that of `nn.Softmax()` does from inside two functions of its own.
_CALLERS = 4
# `autograd.backward` has passed this on under its new name.
_RENAMED = "grad_variables"


def original_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], frame: FrameType
) -> tuple[Mapping[str, Any], FrameType | None]:
    """The keywords that the caller gave, and its frame, for a call that ``frame`` handed to a mode.

    A function that is written in Python lists its arguments by hand when it dispatches, and some leave one out.
    """
    dispatcher = frame.f_back
    if frame.f_code is not handle_torch_function.__code__ or dispatcher is None:
        return kwargs, frame
    if dispatcher.f_code is getattr(function, "__code__", None):
        if dropped := [name for name in _keywords(dispatcher.f_code, len(args)) if name not in kwargs]:
            given = dispatcher.f_locals
            kwargs = {**kwargs, **{name: given[name] for name in dropped if name in given}}
        return kwargs, dispatcher.f_back
    # A public function may leave the dispatch to private ones of its module, which then run again.
    caller: FrameType | None = dispatcher
    while caller is not None and caller.f_code is not getattr(function, "__code__", None):
        if caller.f_globals is not dispatcher.f_globals:
            return kwargs, caller
        caller = caller.f_back
    return kwargs, caller and caller.f_back


def call_from(caller: FrameType | None, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a function from frames that have the files, lines and globals of ``caller`` and the frames above it.

    By these a warning is placed, filtered, and known to have been shown before.
    """
    for _ in range(_CALLERS):
        if caller is None:
            break
        code = caller.f_code
        forward: Callable[..., Any] = FunctionType(
            _forward_at(code.co_filename, caller.f_lineno or 0, code.co_name), caller.f_globals
        )
        function, args, kwargs, caller = forward, (function, args, kwargs), {}, caller.f_back
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        # The real callers are in the traceback already.
        own = error.__traceback__
        while own is not None and own.tb_next is not None and is_forwarding(own.tb_next.tb_frame.f_code):
            own.tb_next = own.tb_next.tb_next
        del own
        raise


@lru_cache(maxsize=4096)
def _forward_at(file: str, line: int, name: str) -> CodeType:
    return FORWARDING.replace(co_filename=file, co_firstlineno=line, co_name=name)


@lru_cache(maxsize=1024)
def _keywords(code: CodeType, positional: int) -> tuple[str, ...]:
    """The parameters of a function that are left to keywords when so many are given by position."""
    first = max(min(positional, code.co_argcount), code.co_posonlyargcount)
    return tuple(name for name in inspect.getargs(code).args[first:] if name != _RENAMED)
