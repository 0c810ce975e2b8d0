"""Installs the tracer in torch and takes it out again. Every private name of torch that tracing needs is here."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_gradguard.interruptions import pass_on_interruption
from lightning_gradguard.tracing import operations
from lightning_gradguard.tracing.patches import replaced
from lightning_gradguard.tracing.record import Site, Value
from lightning_gradguard.tracing.recorder import Recorder
from lightning_gradguard.tracing.sites import site_of

_BACKWARDS = (Tensor.backward, torch.autograd.backward)
_QUERIES = frozenset({
    "shape", "size", "dim", "ndim", "dtype", "device", "requires_grad", "is_leaf", "grad_fn", "numel", "len",
    "stride", "is_contiguous", "is_floating_point", "is_complex", "is_nested", "is_sparse", "is_cuda", "is_meta",
    "layout", "hash", "_version", "data_ptr", "untyped_storage", "repr", "format", "retain_grad",
})  # fmt: skip


class Enough(BaseException):
    """Ends a replay. It is no ``Exception``, so that the user's code does not catch it."""


class _Mode(TorchFunctionMode):
    """Calls each operation as it is and tells the recorder. A fault of the recorder only ends the recording."""

    def __init__(self, recorder: Recorder, rehearsed_passes: int) -> None:
        super().__init__()
        self._rehearsed_passes = rehearsed_passes
        self._recorder = recorder
        self._owner = os.getpid(), threading.get_ident()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self.run(func, operations.name_of(func), args, kwargs or {}, sys._getframe(1))

    def run(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], caller: Any) -> Any:
        recorder = self._recorder
        site = None
        if name not in _QUERIES and recorder.trace.error is None and self.is_mine():
            site = self._safely(site_of, caller, recorder.module_names)
        del caller
        if self._rehearsed_passes and func in _BACKWARDS:
            return self._rehearse(args)
        if site is None:
            return func(*args, **kwargs)
        if func in _BACKWARDS:
            return self._backward(func, args, kwargs, site)
        if func is torch.autograd.grad:
            self._safely(recorder.note_differentiated, args[1:2])
            name = name if kwargs.get("create_graph") else operations.GRAPHLESS_GRAD
        inputs: list[Value] | None = self._safely(recorder.inputs_of, name, args, kwargs, site)
        result = func(*args, **kwargs)
        if inputs is not None:
            self._safely(recorder.record, name, args, kwargs, inputs, result, site)
        return result

    def is_mine(self) -> bool:
        """A forked worker inherits the mode, and every thread sees the patches."""
        return self._owner == (os.getpid(), threading.get_ident())

    def _backward(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], site: Site) -> Any:
        losses = [loss for loss in operations.operands(args[:1]) if isinstance(loss, Tensor)]
        with ExitStack() as hooks:
            for loss in losses:
                self._safely(self._recorder.begin_backward, loss, site, hooks)
            result = func(*args, **kwargs)
        self._safely(self._recorder.end_backward)
        return result

    def _rehearse(self, args: Sequence[Any]) -> None:
        for loss in operations.operands(args[:1]):
            if isinstance(loss, Tensor):
                self._recorder.rehearse_backward(loss)
        if len(self._recorder.trace.passes) >= self._rehearsed_passes:
            raise Enough

    def _safely(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            # Subclasses and the user's own modes must not see the recorder's operations.
            with torch._C.DisableTorchFunction():
                return function(*arguments)
        except Exception as error:
            pass_on_interruption(error)
            self._recorder.trace.error = error
            return None


@contextmanager
def recording(recorder: Recorder, patch: bool = True, rehearsed_passes: int = 0) -> Iterator[None]:
    """Record this thread's operations.

    Args:
        recorder: Told of each.
        patch: Whether attributes of torch may be replaced meanwhile.
        rehearsed_passes: If given, backward passes write no ``.grad``, and after this many ``Enough`` is raised.
    """
    mode = _Mode(recorder, rehearsed_passes)
    with ExitStack() as cleanup:
        if patch:
            cleanup.enter_context(replaced(torch.overrides, "has_torch_function", _blind_to(mode)))
            for kind in (nn.Parameter, torch.autograd.Variable):
                cleanup.enter_context(replaced(type(kind), "__call__", _visible_constructor(mode, kind.__name__)))
        # Other modes are entered and left around ours, so it goes to the bottom and is removed by identity.
        modes = _current_modes()
        bottom = 1 if modes and type(modes[0]).__name__ == "DeviceContext" else 0
        cleanup.callback(lambda: _set_modes([other for other in _current_modes() if other is not mode]))
        _set_modes([*modes[:bottom], mode, *modes[bottom:]])
        yield


def _current_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def _set_modes(modes: Sequence[Any]) -> None:
    for _ in _current_modes():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


@contextmanager
def _without(mode: _Mode) -> Iterator[None]:
    modes = _current_modes()
    _set_modes([other for other in modes if other is not mode])
    try:
        yield
    finally:
        _set_modes(modes)


def _blind_to(mode: _Mode) -> Callable[[Any], bool]:
    """Attention layers leave their fused path under any mode, which would change the last bits of their results."""
    original = torch.overrides.has_torch_function

    def has_torch_function(arguments: Any) -> bool:
        if torch.compiler.is_compiling():
            return bool(original(arguments))
        with _without(mode):
            return bool(original(arguments))

    return has_torch_function


def _visible_constructor(mode: _Mode, name: str) -> Callable[..., Any]:
    """``Parameter(x)`` and ``Variable(x)`` cut the graph without passing through any mode."""

    def construct(kind: type, *args: Any, **kwargs: Any) -> Any:
        def plain(*arguments: Any, **keywords: Any) -> Any:
            return type.__call__(kind, *arguments, **keywords)

        if torch.compiler.is_compiling() or mode not in _current_modes():
            return plain(*args, **kwargs)
        with _without(mode):
            return mode.run(plain, name, args, kwargs, sys._getframe(1))

    return construct
