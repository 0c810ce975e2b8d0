"""Installs the tracer in torch and takes it out again."""

from __future__ import annotations

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import eval_frame
from torch._ops import HigherOrderOperator
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _register_builtin
from torch.overrides import TorchFunctionMode

from lightning_gradguard.tracing import operations
from lightning_gradguard.tracing.forwarding import call_from, original_call
from lightning_gradguard.tracing.patches import wrapped
from lightning_gradguard.tracing.record import Site, Value
from lightning_gradguard.tracing.recorder import Recorder
from lightning_gradguard.tracing.sharding import is_run_by_fsdp
from lightning_gradguard.tracing.sites import is_called_by_operator, site_of

Function = TypeVar("Function", bound=Callable[..., Any])
_BACKWARDS = (inspect.unwrap(Tensor.backward), inspect.unwrap(torch.autograd.backward))
_REDISTRIBUTING = ("from_local", "to_local", "redistribute", "full_tensor")
_QUERIES = frozenset({
    "shape", "size", "dim", "ndim", "dtype", "device", "requires_grad", "is_leaf", "grad_fn", "numel", "len",
    "stride", "is_contiguous", "is_floating_point", "is_complex", "is_nested", "is_sparse", "is_cuda", "is_meta",
    "layout", "hash", "_version", "data_ptr", "untyped_storage", "repr", "format", "retain_grad",
})  # fmt: skip


class Enough(BaseException):
    """Ends a replay. It is no ``Exception``, so that the user's code does not catch it."""


class _CompiledCall(NamedTuple):
    """A running call of a compiled function; ``recording`` if it took the mode off torch's stack."""

    frame: FrameType
    site: Site | None
    recording: bool


class _Thread(threading.local):
    mode: _Mode | None = None


_thread = _Thread()


class _Mode(TorchFunctionMode):
    """Calls each operation as it is and tells the recorder. A fault of the recorder only ends the recording."""

    def __init__(self, recorder: Recorder, patch: bool, rehearsed_passes: int) -> None:
        super().__init__()
        self.recorder = recorder
        self._patch = patch
        self._rehearsed_passes = rehearsed_passes
        self._owner = os.getpid(), threading.get_ident()
        self._patches = ExitStack()
        self._compiled: _CompiledCall | None = None
        self._inside_unseen = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        kwargs, caller = original_call(func, args, kwargs or {}, sys._getframe(1))
        return self.run(func, operations.name_of(func), args, kwargs, caller)

    def run(
        self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType | None
    ) -> Any:
        recorder = self.recorder
        is_backward = name == "backward" and inspect.unwrap(func) in _BACKWARDS
        if self._rehearsed_passes and is_backward:
            return self._rehearse(args)
        site = None if name in _QUERIES or self._is_bookkeeping(name, args, caller) else self._site_of(caller)
        if site is None:
            return call_from(caller, func, args, kwargs)
        if torch._C._are_functorch_transforms_active():
            return self._run_unseen(func, operations.TRANSFORMED, args, kwargs, caller, site)
        if is_backward:
            with ExitStack() as hooks:
                for loss in operations.tensors_in(args[:1]):
                    recorder.safely(recorder.begin_backward, loss, site, hooks)
                result = call_from(caller, func, args, kwargs)
            recorder.safely(recorder.end_backward)
            return result
        if "c10d" in (getattr(func, "__module__", None) or ""):
            recorder.note_collective()
        if func is torch.autograd.grad:
            recorder.safely(recorder.note_differentiated, args[1:2])
            name = name if kwargs.get("create_graph") else operations.GRAPHLESS_GRAD
        inputs: list[Value] = recorder.safely(recorder.inputs_of, name, args, kwargs, site)
        result = call_from(caller, func, args, kwargs)
        recorder.safely(recorder.record, name, args, kwargs, inputs, result, site)
        return result

    def run_whole(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType) -> Any:
        """Record a call as one operation, and nothing inside it."""
        if self._compiled is not None:
            site = self._compiled.site
        else:
            site = self._site_of(caller) if self in _current_modes() else None
        if site is None or self._inside_unseen:
            return call_from(caller, func, args, kwargs)
        self._inside_unseen = True
        try:
            with _without(self):
                return self._run_unseen(func, name, args, kwargs, caller, site)
        finally:
            self._inside_unseen = False

    def apply_patches(self) -> None:
        for owner, name, wrap in (*_PATCHES, *_distributed_patches()) if self._patch else ():
            self._patches.enter_context(wrapped(owner, name, wrap))

    def remove_patches(self) -> None:
        self._patches.close()

    def note_compiler(self, switching: FrameType, compiler: Any) -> Any:
        """Leave torch for as long as a compiled function runs, and return the compiler to switch to.

        The compiler would compile the mode and the patches into it, and compile it again once they are gone.
        """
        call = self._compiled
        if call is None and compiler is not None:
            recording = self in _current_modes()
            site = self._site_of(switching.f_back) if recording else None
            self._compiled = _CompiledCall(switching, site, recording)
            self.remove_patches()
            _remove(self)
        elif call is not None and call.frame is switching:
            self._compiled = None
            if call.site is not None and not is_called_by_operator(switching):
                self.recorder.safely(self.recorder.record_compiled, switching.f_locals, call.site)
            self.apply_patches()
            if call.recording:
                _insert(self)
        return compiler

    def _is_bookkeeping(self, name: str, args: Sequence[Any], caller: FrameType | None) -> bool:
        """FSDP's work on weights and its hooks are no part of the step. Its casts of a module's inputs are."""
        if not self.recorder.gathered.exists or not is_run_by_fsdp(caller):
            return False
        return not (name in ("to", "view_as") and self.recorder.safely(self.recorder.follows, args[0]))

    def _site_of(self, caller: FrameType | None) -> Site | None:
        # A forked worker inherits the mode.
        if self._owner != (os.getpid(), threading.get_ident()):
            return None
        site: Site | None = self.recorder.safely(site_of, caller, self.recorder.module_names)
        return site

    def _run_unseen(
        self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType | None, site: Site
    ) -> Any:
        result = call_from(caller, func, args, kwargs)
        self.recorder.safely(self.recorder.record_unseen, name, [args, kwargs], result, site)
        return result

    def _rehearse(self, args: Sequence[Any]) -> None:
        for loss in operations.tensors_in(args[:1]):
            self.recorder.rehearse_backward(loss)
        if len(self.recorder.trace.passes) >= self._rehearsed_passes or self.recorder.trace.error is not None:
            raise Enough


@contextmanager
def recording(recorder: Recorder, patch: bool = True, rehearsed_passes: int = 0) -> Iterator[None]:
    """Record this thread's operations.

    Args:
        recorder: Told of each.
        patch: Whether attributes of torch may be replaced meanwhile.
        rehearsed_passes: If given, backward passes write no ``.grad``, and after this many ``Enough`` is raised.
    """
    mode = _Mode(recorder, patch, rehearsed_passes)
    with ExitStack() as cleanup:
        cleanup.callback(recorder.read_magnitudes)
        cleanup.callback(setattr, _thread, "mode", _thread.mode)
        _thread.mode = mode
        if patch:
            cleanup.enter_context(wrapped(eval_frame, "_maybe_set_eval_frame", _noting_compiler))
            cleanup.enter_context(wrapped(HigherOrderOperator, "__call__", _as_one_operation))
        cleanup.callback(mode.remove_patches)
        mode.apply_patches()
        cleanup.callback(_remove, mode)
        _insert(mode)
        yield


def _current_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def _set_modes(modes: Sequence[Any]) -> None:
    for _ in _current_modes():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


def _insert(mode: _Mode) -> None:
    """Other modes are entered and left around ours, so it goes to the bottom and is removed by identity."""
    modes = _current_modes()
    bottom = 1 if modes and type(modes[0]).__name__ == "DeviceContext" else 0
    _set_modes([*modes[:bottom], mode, *modes[bottom:]])


def _remove(mode: _Mode) -> None:
    _set_modes([other for other in _current_modes() if other is not mode])


@contextmanager
def _without(mode: _Mode) -> Iterator[None]:
    modes = _current_modes()
    _remove(mode)
    try:
        yield
    finally:
        _set_modes(modes)


def _uncompiled(function: Function) -> Function:
    """The compiler takes up any Python function that is called while it is on, in whichever thread."""
    eval_frame.skip_code(function.__code__)
    return function


def _noting_compiler(switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A compiled function calls ``switch`` with the compiler as it starts, and once more as it ends."""

    @_uncompiled
    def noting(compiler: Any) -> Any:
        prior = switch(None)
        if (mode := _thread.mode) is not None:
            compiler = mode.note_compiler(sys._getframe(1), compiler)
        switch(compiler)
        return prior

    return noting


@cache
def _overlooking_mode(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Attention layers leave their fused path under any mode, which would change the last bits of their results."""

    @_uncompiled
    def has_torch_function(arguments: Any) -> bool:
        if is_dynamo_compiling() or (mode := _thread.mode) is None:
            return original(arguments)
        with _without(mode):
            return original(arguments)

    # TorchScript knows the function by its address, which the cache keeps in use.
    _register_builtin(has_torch_function, "aten::has_torch_function")
    return has_torch_function


def _visible_constructor(original: Callable[..., Any]) -> Callable[..., Any]:
    """``Parameter(x)`` and ``Variable(x)`` cut the graph without passing through any mode."""

    @_uncompiled
    def construct(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (mode := _thread.mode) is None or mode not in _current_modes():
            return original(kind, *args, **kwargs)
        name = "Parameter" if issubclass(kind, nn.Parameter) else "Variable"
        with _without(mode):
            return mode.run(original.__get__(kind), name, args, kwargs, sys._getframe(1))

    return construct


def _as_one_operation(original: Any) -> Callable[..., Any]:
    """No mode sees TorchScript, and what a higher-order operator runs must not be disturbed."""

    @_uncompiled
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(function)
        if is_dynamo_compiling() or (mode := _thread.mode) is None:
            return bound(*args, **kwargs)
        set_eval_frame(compiler := set_eval_frame(None))
        if compiler:
            return bound(*args, **kwargs)
        name = function.name() if isinstance(function, HigherOrderOperator) else operations.SCRIPTED
        return mode.run_whole(bound, name, args, kwargs, sys._getframe(1))

    return call


def _as_redistribution(original: Any) -> Any:
    """No mode sees a ``DTensor`` being wrapped or unwrapped, so the way of a value would end there."""
    function = getattr(original, "__func__", original)

    @_uncompiled
    def redistribute(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (mode := _thread.mode) is None or mode not in _current_modes():
            return function(*args, **kwargs)
        with _without(mode):
            return mode.run(function, "redistribute", args, kwargs, sys._getframe(1))

    return staticmethod(redistribute) if isinstance(original, staticmethod) else redistribute


def _distributed_patches() -> list[tuple[object, str, Callable[[Any], Any]]]:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    in_use = kind is not None and torch.distributed.is_initialized()
    return [(kind, name, _as_redistribution) for name in _REDISTRIBUTING if in_use]


def _forgetting(swap: Callable[[Tensor, Tensor], None]) -> Callable[[Tensor, Tensor], None]:
    """``swap_tensors``, which ``Module.to`` and ``load_state_dict`` may use, refuses a tensor with a weak reference."""

    @_uncompiled
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        if (mode := _thread.mode) is None:
            return swap(t1, t2)
        mode.recorder.forget(t1, t2)
        with _without(mode):
            return swap(t1, t2)

    return swap_tensors


_PATCHES: Sequence[tuple[object, str, Callable[[Any], Any]]] = (
    (torch.overrides, "has_torch_function", _overlooking_mode),
    (type(nn.Parameter), "__call__", _visible_constructor),
    (type(torch.autograd.Variable), "__call__", _visible_constructor),
    (torch.utils, "swap_tensors", _forgetting),
    (torch.jit.ScriptFunction, "__call__", _as_one_operation),
    (torch._C.ScriptMethod, "__call__", _as_one_operation),
)
