"""Sees calls begin, through the slot that Python keeps in each thread for a debugger.

Nothing is put on a module or a class, so there is nothing to pickle or compile, and other threads notice nothing.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any, cast

import torch
from torch import nn
from torch.autograd import Function

from lightning_gradguard.common.failures import OWN_ERRORS
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.limits import Inconclusive
from lightning_gradguard.probing.sandbox import in_sandbox
from lightning_gradguard.source.arguments import arguments_of, function_behind
from lightning_gradguard.tracing.custom_functions import inside_custom_forward

Listener = Callable[[Call, FrameType], None]
"""Gets a call that begins, and the frame of its ``forward``."""

# Both report each call. The profiler's slot comes second, since torch 2.6's profiler fails if it finds that one in use.
_SLOTS: tuple[tuple[Any, Any], ...] = ((sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile))
_ALWAYS_WRITES_BACK = sys.version_info < (3, 11)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.handlers: dict[int, list[Callable[[FrameType], None]]] = {}
        self.returns: dict[FrameType, list[Callable[[Any], None]]] = {}


_thread = _Thread()


def obstacle() -> str:
    """Why calls cannot be seen now; empty if they can."""
    taken = all(get() not in (None, _on_event) for get, _ in _SLOTS)
    return "its calls cannot be seen while both a profiler and a debugger or coverage tool run" if taken else ""


@contextmanager
def watching_modules(modules: Iterable[nn.Module], listener: Listener) -> Iterator[None]:
    """The arguments are those that ``forward`` gets, after any hooks."""
    watched = {id(module): module for module in modules}

    def handle(frame: FrameType) -> None:
        if (called := internals.module_call(frame)) and id(called[0]) in watched:
            listener(Call(*called), frame)

    with _watching(map(forward_code, watched.values()), handle):
        yield


@contextmanager
def watching_functions(functions: Sequence[type[Function]], listener: Listener) -> Iterator[None]:
    """Also sees other Functions that share the code of a ``forward``, such as those of one factory."""

    def handle(frame: FrameType) -> None:
        args, kwargs = arguments_of(frame)
        if args and (function := internals.function_of(type(args[0]))):
            if _code_of(function.forward) is frame.f_code:  # else it is a subclass that calls its base
                # Without the defaults that Python has filled in: a backward returns nothing for those.
                listener(Call(function.apply, args[1 : 1 + len(args[0].needs_input_grad)], kwargs), frame)
        elif inside_custom_forward():
            for function in functions:
                if _code_of(function.forward) is frame.f_code:
                    listener(Call(function.apply, args, kwargs), frame)

    with _watching((_code_of(function.forward) for function in functions), handle):
        yield


@contextmanager
def watching_backward_passes(listener: Callable[[Any, Any, bool, FrameType], None]) -> Iterator[None]:
    """The listener gets the outputs and inputs of ``autograd.grad`` or ``backward``, ``create_graph`` and the frame."""

    def handle(frame: FrameType) -> None:
        given = frame.f_locals
        listener(given.get("outputs", given.get("tensors")), given["inputs"], bool(given["create_graph"]), frame)

    with _watching(map(_code_of, (torch.autograd.grad, torch.autograd.backward)), handle):
        yield


def on_return(frame: FrameType, callback: Callable[[Any], None]) -> None:
    """For a listener: be given what a running frame returns."""
    _thread.returns.setdefault(frame, []).append(_hide_from_compiler()(callback))
    if sys.gettrace() is _on_event:  # the profiler's slot reports every return by itself
        frame.f_trace, frame.f_trace_lines = cast(Any, _on_event), False


def forward_code(module: nn.Module) -> CodeType | None:
    tables = map(vars, (module, *type(module).__mro__))
    return _code_of(next((table["forward"] for table in tables if table.get("forward")), None))


def _code_of(function: Any) -> CodeType | None:
    return getattr(function_behind(function), "__code__", None)


@contextmanager
def _watching(codes: Iterable[CodeType | None], handle: Callable[[FrameType], None]) -> Iterator[None]:
    for_copy, handlers = in_sandbox(), _thread.handlers
    kept = {id(code): code for code in codes if code is not None}

    def guarded(frame: FrameType) -> None:
        try:
            if in_sandbox() == for_copy and not internals.is_symbolic():
                handle(frame)
        except (Inconclusive, *OWN_ERRORS):  # the user's forward must go on
            return

    # Inside a compiled function, the compiler would take this code for more to compile.
    handler = _hide_from_compiler()(guarded)
    for key in kept:
        handlers[key] = [*handlers.get(key, ()), handler]
    if kept and not any(get() is _on_event for get, _ in _SLOTS):
        next((put for get, put in _SLOTS if get() is None), lambda _: None)(_on_event)
    try:
        yield
    finally:
        for key in kept:
            if rest := [each for each in handlers.pop(key) if each is not handler]:
                handlers[key] = rest
        if not handlers:
            _thread.returns.clear()
            _leave_slot()


def _on_event(frame: FrameType, event: str, result: object) -> None:
    """Returning None asks for no events from within the frame, beyond those of ``on_return``."""
    if not _thread.handlers:  # whoever saved the slot during a watch has put it back
        _leave_slot()
    handlers = _thread.handlers.get(id(frame.f_code), ()) if event == "call" else ()
    for handler in handlers:
        handler(frame)
    callbacks = _thread.returns.pop(frame, ()) if event == "return" else ()
    for callback in callbacks:
        try:
            callback(result)
        except (Inconclusive, *OWN_ERRORS):
            pass
    if handlers or callbacks or _ALWAYS_WRITES_BACK:
        # Before 3.13, Python now writes these back. Read last, they undo no other thread's change to a closure.
        frame.f_locals  # noqa: B018


def _leave_slot() -> None:
    for get, put in _SLOTS:
        if get() is _on_event:
            put(None)


@cache
def _hide_from_compiler() -> Callable[[Any], Any]:
    internals.never_compile(_on_event.__code__)
    internals.never_compile(_leave_slot.__code__)
    return torch.compiler.disable


if hasattr(os, "register_at_fork"):  # a loader's worker, started inside a step, would be watched for good
    os.register_at_fork(after_in_child=_leave_slot)
