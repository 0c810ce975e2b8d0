"""Tells of every optimizer's step and every backward pass of one run, without a hook that could be pickled."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_gradguard.common.overlapping import overlapping
from lightning_gradguard.common.uncompiled import uncompiled


class StepListener(Protocol):
    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are ready, and the optimizer is about to use them."""

    def after_update(self, optimizer: Optimizer) -> None: ...

    def trains_with(self, optimizer: Optimizer) -> bool:
        """Whether it holds any of the run's parameters."""


_lock = threading.RLock()
_listeners: tuple[tuple[int, weakref.ref[StepListener]], ...] = ()
_edges: dict[int, Callable[[Optimizer, bool], None]] = {}


@contextmanager
def _global_hooks() -> Iterator[None]:
    with register_optimizer_step_pre_hook(_before), register_optimizer_step_post_hook(_after):
        yield


# All runs share one pair of torch's global hooks: a change to their table can make another thread's step raise.
_hooked = overlapping(_global_hooks)


@contextmanager
def listening(listener: StepListener) -> Iterator[None]:
    global _listeners
    entry = threading.get_ident(), weakref.ref(listener)
    with _hooked():
        with _lock:
            _listeners = (entry, *_listeners)
        try:
            yield
        finally:
            with _lock:
                _listeners = tuple(other for other in _listeners if other is not entry)


@contextmanager
def noting_steps(note: Callable[[Optimizer, bool], None]) -> Iterator[None]:
    """Be told of each step in this thread, and whether it begins or has ended: before and after any listener."""
    thread = threading.get_ident()
    with _hooked():
        _edges[thread] = note
        try:
            yield
        finally:
            del _edges[thread]


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _listener(optimizer: Optimizer) -> StepListener | None:
    """That of the innermost run in this thread."""
    thread = threading.get_ident()
    for owner, listener in _listeners:
        if owner == thread:
            return listener()
    # On an accelerator, gradient hooks run on a thread of autograd's, while that of their run waits.
    listeners = (listener() for _, listener in _listeners if inside_backward())
    return next((each for each in listeners if each is not None and each.trains_with(optimizer)), None)


@uncompiled
def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if note := _edges.get(threading.get_ident()):
        note(optimizer, True)
    listener = _listener(optimizer)
    if listener is None:
        return None
    closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
    if not callable(closure):
        return listener.before_update(optimizer)

    # The gradients are computed and clipped inside the closure.
    def observed_closure(*arguments: Any, **keywords: Any) -> Any:
        loss = closure(*arguments, **keywords)
        _after_closure(listener, optimizer)
        return loss

    if kwargs.get("closure") is closure:
        return args, {**kwargs, "closure": observed_closure}
    return (args[0], observed_closure, *args[2:]), kwargs


@uncompiled
def _after_closure(listener: StepListener, optimizer: Optimizer) -> None:
    listener.before_update(optimizer)


@uncompiled
def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (listener := _listener(optimizer)) is not None:
        listener.after_update(optimizer)
    if note := _edges.get(threading.get_ident()):
        note(optimizer, False)


def after_each_backward(
    parameters: Sequence[Tensor], callback: Callable[[Tensor | None], None], cleanup: ExitStack
) -> None:
    """Be told when a backward pass that reaches any of the parameters has ended, and of its loss."""
    queued, thread = False, threading.get_ident()

    @uncompiled
    def finish() -> None:
        nonlocal queued
        queued = False
        callback(_running_loss(thread))

    @uncompiled
    def queue(_: Tensor) -> None:
        nonlocal queued
        if not queued:
            queued = True
            torch.autograd.Variable._execution_engine.queue_callback(finish)

    for parameter in parameters:
        if parameter.requires_grad and not is_lazy(parameter):
            cleanup.callback(parameter.register_post_accumulate_grad_hook(queue).remove)


def _running_loss(thread: int) -> Tensor | None:
    """A direct ``loss.backward()`` passes no hook that is given the loss, but its frame has it."""
    frame: FrameType | None = sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not torch.autograd.backward.__code__:
        frame = frame.f_back
    losses = () if frame is None else frame.f_locals["tensors"]
    return losses if isinstance(losses, Tensor) else next((each for each in losses if isinstance(each, Tensor)), None)
