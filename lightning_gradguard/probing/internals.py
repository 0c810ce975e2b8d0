"""Every private torch name that probing relies on."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

_HOOK_TABLES = [name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)]
_REGISTRIES = ("_parameters", "_buffers", "_modules")


def unwrapped(target: Any) -> Any:
    """What ``torch.compile`` or ``DistributedDataParallel`` was given."""
    if isinstance(target, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(target.module)
    if isinstance(target, nn.Module) and "_orig_mod" in target._modules:
        return unwrapped(target._orig_mod)
    return target


def state_without_hooks(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, keeping only the hooks that compute weights, such as ``weight_norm``."""
    state = dict(vars(module))
    for table in _HOOK_TABLES:
        hooks = state.get(table, {})
        state[table] = type(hooks)(
            (key, hook) for key, hook in hooks.items() if type(hook).__module__.startswith("torch.nn.utils")
        )
    state.pop("_compiled_call_impl", None)
    # Registered names come first, so that `weight_hh_l0` is not called `_flat_weights.1`.
    return {name: state[name] for name in _REGISTRIES if name in state} | state


def is_registry(attribute: str) -> bool:
    """Whether a module's attribute is a table that dotted names leave out."""
    return attribute in _REGISTRIES


def is_wrapper_tensor(tensor: Tensor) -> bool:
    """Whether a subclass, such as a sharded tensor, decides what operations on it mean."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def unobserved() -> AbstractContextManager[Any]:
    """Hide operations from any ``TorchFunctionMode``."""
    return torch._C.DisableTorchFunction()


def inside_custom_forward() -> bool:
    """Tell the ``forward`` of a Function, which turns off both modes of differentiation, from ``no_grad``."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def function_of(node: object) -> type[Function] | None:
    """The custom Function behind a node of the graph."""
    return getattr(node, "_forward_cls", None)


def backward_of(function: type[Function]) -> object:
    """The backward that the user wrote, also for the Function that ``torch.library`` generates."""
    if function.backward is Function.backward:
        return function.vjp
    if inspect.isfunction(function.backward):
        for cell in function.backward.__closure__ or ():
            if registered := getattr(cell.cell_contents, "_backward_fn", None):
                return registered
    return function.backward


def forward_of(function: type[Function]) -> object | None:
    """The forward that the user wrote; None for an operator that is implemented in native code."""
    if not is_operator(function):
        return function.forward
    operator = inspect.getclosurevars(function.forward).nonlocals.get("op")
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return getattr(definitions.get(getattr(operator, "_name", None)), "_init_fn", None)


def is_operator(function: type[Function]) -> bool:
    """Whether ``torch.library`` generated the Function."""
    return written_name(function.__name__) != function.__name__


def running_modules() -> Iterator[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]]:
    """The module calls under way in this thread, innermost first, with their arguments."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            variables = frame.f_locals
            yield variables["self"], variables["args"], variables["kwargs"]
        frame = frame.f_back


def compilations() -> int:
    """How many graphs ``torch.compile`` has built in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def written_name(name: str) -> str:
    """A Function's name without what ``torch.library`` adds to that of an operator."""
    prefix = "GeneratedBackwardFor_"
    return name.removeprefix(prefix).removesuffix("_default") if name.startswith(prefix) else name


def embedding_option(node: object) -> str:
    """The option, if any, with which an embedding's backward departs from the true derivative."""
    if getattr(node, "_saved_scale_grad_by_freq", False):
        return "scale_grad_by_freq"
    # "No padding" is -1, which torch reports as an unsigned number.
    return "padding_idx" if 0 <= getattr(node, "_saved_padding_idx", -1) < 2**63 else ""


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that an operator changes in place."""
    if operator._schema.is_mutable:
        for index, argument in enumerate(operator._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield args[index] if index < len(args) else kwargs.get(argument.name)
