"""Every private torch name that probing relies on."""

from __future__ import annotations

import builtins
import collections
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch._library.autograd
from torch import Tensor, nn
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.autograd import Function
from torch.utils import _python_dispatch

ModuleCall = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]

CONSTANTS = (torch._C.DispatchKeySet, torch._C._SDPBackend, torch.qscheme)
OPERATORS = (CustomOpDef, torch._ops.OpOverload, torch._ops.OpOverloadPacket)
MODULE_CALL = {name: vars(nn.Module)[name] for name in ("_call_impl", "_wrapped_call_impl")}
TUPLE_FIELD = type(vars(collections.namedtuple("Pair", "first second"))["first"])

_HOOK_TABLES = [name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)]
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_CALL = nn.Module._call_impl.__code__
_CALLS_FORWARD = {id(code) for code in (_CALL, *_CALL.co_consts) if isinstance(code, CodeType)}
# Python drops a warning from a module whose name is None, whatever the filters say.
_call_from_nowhere = FunctionType((lambda f, a, k: f(*a, **k)).__code__, {"__name__": None, "__builtins__": builtins})


class ThreadMode(_python_dispatch.TorchDispatchMode):
    """Leaves alone the process-wide flags that torch's class sets, which overlapping threads would leave set."""

    def __enter__(self) -> None:
        _python_dispatch._push_mode(self)

    def __exit__(self, *_: object) -> None:
        _python_dispatch._pop_mode()


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def unwrapped(target: Any) -> Any:
    """What ``torch.compile`` or ``DistributedDataParallel`` was given."""
    if not issubclass(type(target), nn.Module):
        return target
    children = object.__getattribute__(target, "__dict__").get("_modules", {})
    parallel = issubclass(type(target), (nn.parallel.DistributedDataParallel, nn.DataParallel))
    name = "module" if parallel else "_orig_mod"
    return unwrapped(children[name]) if name in children else target


def uncompiled(function: FunctionType) -> Any:
    """What one of the compiler's decorators was given; None for any other function."""
    is_wrapper = function.__globals__.get("__name__") in ("torch._dynamo.eval_frame", "torch._compile")
    return vars(function).get("__wrapped__") if is_wrapper else None


def rescripted(function: Any) -> Any:
    """A TorchScript function with an executor of its own. The real one optimises for the inputs that it has seen."""
    return torch._C._create_function_from_graph(function.name, function.inlined_graph)


def state_without_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, keeping only the hooks that compute weights, such as ``weight_norm``."""
    state = dict(attributes)
    for table in _HOOK_TABLES:
        if hooks := state.setdefault(table, {}):
            kept = (each for each in hooks.items() if type(each[1]).__module__.startswith("torch.nn.utils"))
            state[table] = type(hooks)(kept)
    state.pop("_compiled_call_impl", None)
    # Registered names come first, so that `weight_hh_l0` is not called `_flat_weights.1`.
    return {name: state[name] for name in _REGISTRIES if name in state} | state


def is_global_hook_table(name: str) -> bool:
    return name.startswith("_global_") and name.endswith("_hooks")


def is_registry(attribute: str) -> bool:
    """Whether a module's attribute is a table that dotted names leave out."""
    return attribute in _REGISTRIES


def is_wrapper_tensor(tensor: Tensor) -> bool:
    """Whether a subclass, such as a sharded tensor, decides what operations on it mean."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def runs_own_code(kind: type[Tensor]) -> bool:
    """Whether a subclass of ``Tensor`` has a say in the operations on it."""
    hooks = (inspect.getattr_static(kind, name) for name in ("__torch_function__", "__torch_dispatch__"))
    return kind not in (Tensor, nn.Parameter) and any(
        isinstance(hook, classmethod) and not hook.__func__.__module__.startswith("torch.") for hook in hooks
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide operations from any mode."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextmanager
def without_observers() -> Iterator[None]:
    """Set aside this thread's modes and its hooks on saved tensors. Modes that are entered meanwhile work."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(True)  # the compiler's switch for these hooks
    try:
        with _python_dispatch._disable_current_modes():
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def is_symbolic() -> bool:
    """Whether this thread's calls are being traced, exported or transformed, and have no plain tensors."""
    traced = torch._C._get_tracing_state() is not None or torch._C._are_functorch_transforms_active()
    return traced or (torch._C._len_torch_dispatch_stack() > 0 and any(m.is_infra_mode() for m in dispatch_modes()))


def never_compile(code: CodeType) -> None:
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)


def function_of(node: object) -> type[Function] | None:
    """The custom Function behind a node of the graph."""
    return getattr(node, "_forward_cls", None)


nodes_made = torch._C._autograd._get_sequence_nr
"""How many nodes autograd has made in this thread."""


def output_count(node: Any) -> int:
    return len(node._input_metadata)


def backward_of(function: type[Function]) -> object:
    """The backward that the user wrote, also for the Function that ``torch.library`` generates."""
    if function.backward is Function.backward:
        return function.vjp
    if inspect.isfunction(function.backward):
        for cell in function.backward.__closure__ or ():
            if registered := getattr(cell.cell_contents, "_backward_fn", None):
                return registered
    return function.backward


def belongs_to_torch(function: type[Function]) -> bool:
    """Whether torch wrote the backward. For an operator it only generates the class around the user's."""
    return (getattr(backward_of(function), "__module__", None) or "").partition(".")[0] == "torch"


def definition_of(operator: Any) -> CustomOpDef | None:
    """The ``torch.library.custom_op`` behind one of the ``OPERATORS``, if there is one."""
    return operator if isinstance(operator, CustomOpDef) else OPDEFS.get(_name_of(operator))


def is_torchs_operator(operator: Any) -> bool:
    return _name_of(operator).startswith(("aten::", "prims::"))


def _name_of(operator: Any) -> str:
    return str(getattr(operator, "overloadpacket", operator)._qualified_op_name)


def call_with_autograd(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a stand-in for a custom operator through the Function that torch generates for such operators."""
    rest = [each for each in operator._schema.arguments[len(args) :] if not each.kwarg_only]
    args += tuple(kwargs.pop(each.name, each.default_value) for each in rest)
    implementation = torch._library.autograd.make_autograd_impl(operator, operator)
    return implementation(torch._C._after_autograd_keyset, *args, **kwargs)


def is_operator(function: type[Function]) -> bool:
    """Whether ``torch.library`` generated the Function."""
    return written_name(function.__name__) != function.__name__


def module_call(frame: FrameType) -> ModuleCall | None:
    """The module and its arguments, if this is the frame of the ``forward`` that calling a module runs."""
    caller = frame.f_back
    if caller is None or id(caller.f_code) not in _CALLS_FORWARD:
        return None
    variables = caller.f_locals
    return variables["self"], variables["args"], variables["kwargs"]


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_calls(frame: FrameType | None) -> Iterator[tuple[FrameType, ModuleCall]]:
    """The module calls under way from this frame outwards, each with the frame of its ``forward``."""
    return ((each, called) for each in frames_from(frame) if (called := module_call(each)))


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


def run_quietly(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Without the warnings of its native code, which belong to the Python frame that calls it."""
    return _call_from_nowhere(operator._op, args, kwargs)


def run_past_modes(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A mode still sees the operators that this one calls."""
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def takes(operator: Any, name: str) -> bool:
    return any(argument.name == name for argument in operator._schema.arguments)


def with_generator(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], generator: torch.Generator
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments with this generator in place of the global one. None if the operator takes none."""
    for index, argument in enumerate(operator._schema.arguments):
        if argument.name == "generator" and index < len(args):
            return (*args[:index], args[index] or generator, *args[index + 1 :]), kwargs
        if argument.name == "generator":
            return args, {**kwargs, "generator": kwargs.get("generator") or generator}
    return None


@lru_cache(maxsize=1024)
def has_tag(operator: Any, tag: torch.Tag) -> bool:
    return tag in operator.tags


@lru_cache(maxsize=1024)
def writes(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that an operator changes in place."""
    if writes(operator):
        for index, argument in enumerate(operator._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield args[index] if index < len(args) else kwargs.get(argument.name)
