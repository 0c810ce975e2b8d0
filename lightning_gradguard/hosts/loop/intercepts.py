"""Tells one thread's listener of what its loop does, by patches on torch's classes.

Nothing is put on the user's objects, so there is nothing to pickle or copy, and the compiler sees no patch.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from lightning_gradguard.common.uncompiled import uncompiled
from lightning_gradguard.probing.internals import never_compile
from lightning_gradguard.source.frames import TRANSPARENT
from lightning_gradguard.tracing.mode import Enough
from lightning_gradguard.tracing.patches import wrapped

Function = TypeVar("Function", bound=Callable[..., Any])
WRAPPERS = (OptimizedModule, DistributedDataParallel, nn.DataParallel)
_CALL = nn.Module._wrapped_call_impl.__code__


class Listener(Protocol):
    """``modules`` has the ``id`` of each module that it watches."""

    modules: Collection[int]
    in_evaluation: bool

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Of one of them, or of a wrapper, from outside them all."""

    def after_call(self) -> None:
        """Only while it is ``in_evaluation``."""

    def before_backward(self, loss: Tensor) -> None: ...

    def after_backward(self) -> None: ...

    def note_scaler(self, scaler: GradScaler) -> None: ...

    def note_epoch(self, loader: DataLoader[Any], iterator: object) -> None: ...

    def note_batch(self, iterator: object, batch: object) -> None: ...


class _Thread(threading.local):
    listener: Listener | None = None
    listens = in_call = in_backward = replays = False


_thread = _Thread()


def is_listening() -> bool:
    return _thread.listens


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with ExitStack() as patches:
        for owner, name, wrap in _PATCHES:
            patches.enter_context(wrapped(owner, name, wrap))
        _thread.listener, _thread.listens = listener, True
        try:
            yield
        finally:
            vars(_thread).clear()


@contextmanager
def replaying() -> Iterator[None]:
    """The listener hears nothing, and DDP is passed by, since it would await a backward pass."""
    listener, _thread.listener, _thread.replays = _thread.listener, None, True
    try:
        yield
    finally:
        _thread.listener, _thread.replays = listener, False


def tell_directly(event: str, *arguments: Any) -> None:
    """For a caller that is hidden from the compiler already. What the listener itself runs is no event."""
    listener, _thread.listener = _thread.listener, None
    try:
        if listener is not None:
            getattr(listener, event)(*arguments)
    finally:
        _thread.listener = listener


tell = uncompiled(tell_directly)


def _transparent(function: Function) -> Function:
    never_compile(function.__code__)
    TRANSPARENT.add(id(function.__code__))
    return function


class _CallSlot:
    """``Module.__call__`` looks here for the module's compiled form, and calls what it finds."""

    @_transparent
    def __get__(self, module: Any, kind: object = None) -> Any:
        if is_dynamo_compiling():
            return None
        listener = _thread.listener
        if listener is None:
            return module.module if _thread.replays and isinstance(module, DistributedDataParallel) else None
        if _thread.in_call or not (id(module) in listener.modules or isinstance(module, WRAPPERS)):
            return None
        return functools.partial(_call, module) if sys._getframe(1).f_code is _CALL else None


@_transparent
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    tell("before_call", module, args, kwargs)
    _thread.in_call = True
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        _thread.in_call = False
        if _thread.listener is not None and _thread.listener.in_evaluation:
            tell("after_call")


def _announcing(backward: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(backward)
    @_transparent
    def announced(loss: Tensor, /, *args: Any, **kwargs: Any) -> None:
        # A mode or a subclass calls it a second time.
        if is_dynamo_compiling() or _thread.in_backward or _thread.listener is None:
            return backward(loss, *args, **kwargs)
        tell("before_backward", loss)
        _thread.in_backward = True
        try:
            backward(loss, *args, **kwargs)
        finally:
            _thread.in_backward = False
        tell("after_backward")
        return None

    return announced


def _noting_scaler(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    @_transparent
    def noted(scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            tell("note_scaler", scaler)
        return scale(scaler, *args, **kwargs)

    return noted


def _noting_result(event: str) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
    def wrap(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(method)
        @_transparent
        def noted(owner: Any, /) -> Any:
            if is_dynamo_compiling():
                return method(owner)
            # The batch would be lost to the run. An exception would end a generator for good, which is worse.
            if _thread.replays and not any(
                each.frame.f_code.co_flags & inspect.CO_GENERATOR for each in inspect.stack(0)
            ):
                raise Enough
            # A data set may call the model, as to extract features.
            in_call, _thread.in_call = _thread.in_call, True
            try:
                result = method(owner)
            finally:
                _thread.in_call = in_call
            if not in_call:
                tell(event, owner, result)
            return result

        return noted

    return wrap


_PATCHES: list[tuple[type, str, Callable[[Any], Any]]] = [
    (nn.Module, "_compiled_call_impl", lambda _: _CallSlot()),
    (Tensor, "backward", _announcing),
    (GradScaler, "scale", _noting_scaler),
    (DataLoader, "__iter__", _noting_result("note_epoch")),
    (_BaseDataLoaderIter, "__next__", _noting_result("note_batch")),
]

if hasattr(os, "register_at_fork"):  # a loader's worker would inherit the listener
    os.register_at_fork(after_in_child=lambda: vars(_thread).clear())
