"""A copy that can reach nothing but itself and the allow-list.

Its classes, functions and globals are copies too, so a counter or a cache that it changes is its own. In the place of
all else, such as a file, a thread or a native kernel, is a ``Barred``, which stops the copy when it is used.
"""

from __future__ import annotations

import abc
import builtins
import contextvars
import enum
import functools
import importlib.util
import logging
import operator
import os
import re
import sys
import types
import typing
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.attention
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd import Function

from lightning_gradguard.probing import internals
from lightning_gradguard.probing.allowed import (
    NUMERICS,
    UNSAFE_METHODS,
    dotted_name,
    is_allowed,
    is_allowed_name,
    is_machinery,
)
from lightning_gradguard.probing.copying import Copier, DataCopier, Path, attributes_of, names_in
from lightning_gradguard.probing.limits import Budget, NotPure
from lightning_gradguard.probing.shared_classes import is_plain_enum, replaced_method
from lightning_gradguard.probing.stand_ins import (
    ORIGINAL,
    Barred,
    Globals,
    Namespace,
    Operator,
    Silent,
    no_context,
    uncheckpointed,
)

_IMMUTABLE = (
    *(int, float, str, range, slice, type(...), type(NotImplemented), re.Pattern, types.GenericAlias, types.UnionType),
    *(np.number, np.bool_, np.dtype, np.finfo, np.iinfo, torch.finfo, torch.iinfo, torch.layout, torch.memory_format),
    *(operator.itemgetter, operator.attrgetter, *internals.CONSTANTS),
)
_NATIVE_CALLABLES = (
    *(np.ufunc, type(np.sum), types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    types.ClassMethodDescriptorType,
)
_METACLASSES = (type(Function), abc.ABCMeta, type)
# What making a class sets anew, and what must not run for a copy.
_NOT_COPIED = {"__dict__", "__weakref__", "__slots__", "__del__", "__init_subclass__"}
_NOT_COPIED |= {"_abc_impl", "_backward_cls", "__orig_bases__", "__orig_class__", "__parameters__"}
_NOT_COPIED |= {"__annotations__", "__annotations_cache__", "__annotate_func__"}
_SHARED = ("__dataclass_fields__", "__dataclass_params__")
_REPLACED: dict[int, Any] = {
    id(print): Silent(),
    id(warnings.warn): Silent(),
    id(torch.utils.checkpoint.checkpoint): uncheckpointed,  # it would rewind the global generator
    id(torch.nn.attention.sdpa_kernel): no_context,  # it would set flags of the process
    id(torch.profiler.record_function): no_context,
}
_SCRIPTED_EFFECT = re.compile(r"\^|prim::Print|aten::(warn|manual_seed|save)")
_QUANTISATION = "torch.ao."  # its layers are copied like the user's
_HEAP_TYPE = 1 << 9


def copier_for(convert: Callable[[Tensor, Path], Tensor], budget: Budget) -> Copier:
    return (Confined if budget.confined else Copier)(convert, budget, budget.max_elements)


class Confined(Copier):
    """Globals, and the members of Python modules, are copied when the copy first asks for them."""

    def __init__(self, convert: Callable[[Tensor, Path], Tensor], budget: Budget, max_array_elements: int) -> None:
        super().__init__(convert, budget, max_array_elements)
        self._scopes: dict[int, dict[str, Any]] = {}
        self._layers: dict[type, type] = {}
        self._class_data: list[tuple[type, str]] = []
        self._classes_under_way = 0
        self._added = budget.added_to_torch
        self.copy(nn.Parameter)  # any code meets tensors, without naming their class

    def close(self) -> None:
        super().close()
        for scope in self._scopes.values():
            lookup = scope["__builtins__"]
            for table in (lookup, scope):
                table.clear()
            scope["__builtins__"] = lookup
        for kind, name in self._class_data:
            type.__setattr__(kind, name, None)

    def _build(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict, set) and not value:
            return kind()
        if id(value) in _REPLACED:
            return _REPLACED[id(value)]
        if issubclass(kind, Tensor) and internals.runs_own_code(kind):
            return self._uncopied(value, path)
        if issubclass(kind, (nn.Module, tuple, dict, list, set, deque)) and type(self.copy(kind)) is Barred:
            return self._uncopied(value, path)
        return super()._build(value, path)

    def _other(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if issubclass(kind, enum.Enum):
            return self._uncopied(value, path) if type(self.copy(kind)) is Barred else value
        if issubclass(kind, _IMMUTABLE) and not is_machinery(dotted_name(kind)):
            return self._subclassed_constant(value, path)
        if issubclass(kind, _IMMUTABLE) or kind in (object, Barred, Silent) or kind.__module__ == "typing":
            return value
        if issubclass(kind, type):
            return self._copied_class(value)
        if kind in (Namespace, Operator):  # from an earlier evaluation
            return self.copy(attributes_of(value)[ORIGINAL], path)
        if issubclass(kind, ModuleType):
            return Namespace(value, functools.partial(self._member, value))
        if kind in _NATIVE_CALLABLES or kind.__name__ == "cython_function_or_method":
            return self._if_allowed(value)
        if kind in (staticmethod, classmethod):
            return kind(self.copy(value.__func__, path))
        if kind is property:
            return property(*(self.copy(part, path) for part in (value.fget, value.fset, value.fdel)))
        if kind is type(_unsafe_method_in):  # `functools.cache`
            return self.copy(value.__wrapped__, path)
        if kind is frozenset:
            return frozenset(self.copy(item, path) for item in value)
        if kind is contextvars.ContextVar:
            return contextvars.ContextVar(value.name, default=self.copy(value.get(None), path))  # noqa: B039
        if issubclass(kind, logging.Logger):
            return Silent()
        if value is os.environ:
            return dict(value)
        if kind is torch.jit.ScriptFunction and not _SCRIPTED_EFFECT.search(str(value.inlined_graph)):
            return internals.rescripted(value)
        if issubclass(kind, internals.OPERATORS):
            return self._operator(value, path)
        return DataCopier._build(self, value, path)

    def _subclassed_constant(self, value: Any, path: Path) -> Any:
        native: Any = type(value).__mro__[-2]
        if native not in (int, float, str) or not self._is_data(type(value)):
            return self._uncopied(value, path)
        twin = native.__new__(self._class(type(value)), *native.__getnewargs__(value))
        return self._fill(self._remember(value, twin), value, path)

    def _uncopied(self, value: Any, path: Path) -> Any:
        return Barred(f"`{'.'.join(path[-2:])}`, a `{type(value).__name__}` that is not copied", self._budget)

    def _if_allowed(self, value: Any) -> Any:
        return value if is_allowed(value) else self._barred(value)

    def _barred(self, code: Any) -> Barred:
        return Barred(f"`{dotted_name(code).removeprefix('builtins.').strip('.')}`", self._budget)

    def _key(self, key: Any, path: Path) -> Any:
        return self.copy(key, path)

    def _is_data(self, kind: type) -> bool:
        return type(self.copy(kind)) is not Barred

    def _class(self, kind: type) -> Any:
        twin = self.copy(kind)
        if not issubclass(kind, nn.Module) or ORIGINAL in vars(twin) or "__deprecated__" in vars(twin):
            return twin
        if twin not in self._layers:  # one of torch's
            members = {"forward": self._quiet(twin.forward), **self._own_members(twin)}
            self._layers[twin] = type(twin)(twin.__name__, (twin,), members)
        return self._layers[twin]

    def _own_members(self, kind: type) -> dict[str, Any]:
        members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, ORIGINAL: kind}
        if issubclass(kind, nn.Module):
            members |= {name: self._quiet(function) for name, function in internals.MODULE_CALL.items()}
        return members

    def _copied_class(self, kind: type) -> Any:
        members = dict(type.__getattribute__(kind, "__dict__"))
        if ORIGINAL in members:
            return self.copy(members[ORIGINAL])
        if is_allowed(kind) and not (issubclass(kind, Function) and internals.is_operator(kind)):
            if self._added and (method := replaced_method(kind)):
                self._budget.refuse(NotPure(f"it uses `{method}`, which has been replaced"))
            return kind
        if issubclass(kind, enum.Enum):
            return kind if is_plain_enum(kind) else self._barred(kind)
        is_internal = is_machinery(dotted_name(kind)) and not issubclass(kind, (nn.Module, Function))
        if not kind.__flags__ & _HEAP_TYPE or is_internal:
            return self._barred(kind)
        bases = tuple(self.copy(base) for base in kind.__bases__ if base not in (typing.Generic, typing.Protocol))
        metaclass = abc.ABCMeta if type(kind) is type(typing.Protocol) else self.copy(type(kind))
        if id(kind) in self._memo:  # a base refers to it
            return self.copy(kind)
        if Barred in map(type, (metaclass, *bases)):
            return self._barred(kind)
        # Made empty and past the user's metaclass, so that none of their code runs and its members can refer to it.
        maker: Any = next(each for each in _METACLASSES if issubclass(metaclass, each))
        parts = kind.__name__, bases, self._own_members(kind)
        twin = self._remember(kind, maker.__new__(metaclass, *parts))
        maker.__init__(twin, *parts)
        self._classes_under_way += 1
        for name, member in members.items():
            if name in _SHARED or type(member) is internals.TUPLE_FIELD:
                type.__setattr__(twin, name, member)
            elif name not in _NOT_COPIED and type(member) is not types.MemberDescriptorType:
                type.__setattr__(twin, name, self.copy(member, (kind.__name__, name)))
                if issubclass(type(member), (Tensor, np.ndarray, dict, list)):
                    self._class_data.append((twin, name))
        self._classes_under_way -= 1
        return twin

    def _method(self, method: Any, path: Path) -> Any:
        owner = method.__self__
        if type(method) is MethodType and type(method.__func__) is FunctionType:
            return MethodType(self.copy(method.__func__, path), self.copy(owner, path))
        if owner is None or issubclass(type(owner), ModuleType) or type(owner).__name__.startswith(("pybind", "PyCap")):
            return self._if_allowed(method)
        twin = self.copy(owner, path)
        return twin if type(twin) is Barred else getattr(twin, method.__name__)

    def _function(self, function: FunctionType, path: Path) -> Any:
        if function in (uncheckpointed, no_context):
            return function
        if inner := internals.uncompiled(function):
            return self.copy(inner, path)
        real = _real_globals(function)
        name = f"{real.get('__name__')}.{function.__code__.co_name}"
        if real is vars(nn.functional):
            return self._quiet(function)
        if is_allowed_name(name):  # what it decorates is in its closure
            if _is_numerics_own(function):
                name = f"{function.__module__}.{function.__name__}"
                return function if is_allowed_name(name) else Barred(f"`{name}`", self._budget)
            return self._with_globals(function, real, path) if function.__closure__ else function
        if is_machinery(name) and not name.startswith(_QUANTISATION):
            return Barred(f"`{name}`", self._budget)
        if unsafe := _unsafe_method_in(function.__code__):
            return Barred(f"`{function.__name__}`, which calls `{unsafe}`", self._budget)
        if self._added and (added := next(filter(self._added.get, names_in(function.__code__)), "")):
            return Barred(f"`{self._added[added].__name__}.{added}`, which is not torch's own", self._budget)
        scope = self._scope(real, self._global)
        twin = self._with_globals(function, scope, path)
        # The weights of a function's global modules are checked too, so they must be met before it runs.
        for name in () if self._classes_under_way else names_in(function.__code__):
            if issubclass(type(real.get(name)), (Tensor, nn.Module)):
                scope["__builtins__"][name]
        return twin

    def _quiet(self, function: Any) -> Any:
        """Torch's function, without its warnings and without the global hooks of modules."""
        if id(function) in self._memo and self._memo[id(function)][1] is not function:
            return self._memo[id(function)][1]
        real = _real_globals(function) if type(function) is FunctionType else {}
        if not str(real.get("__name__")).startswith(("torch.nn.modules.", "torch.nn.functional")):
            return self.copy(function)
        return self._with_globals(function, self._scope(real, self._global_of_torch), ())

    def _scope(self, real: dict[str, Any], find: Callable[[dict[str, Any], str], Any]) -> dict[str, Any]:
        if id(real) not in self._scopes:
            lookup = Globals(real, functools.partial(find, real))
            lookup["__import__"] = functools.partial(self._import, real)
            # Python drops a warning from a module whose name is None, whatever the filters say.
            self._scopes[id(real)] = {"__name__": None, "__builtins__": lookup}
        return self._scopes[id(real)]

    def _global(self, real: dict[str, Any], name: str) -> Any:
        return self.copy(real[name] if name in real else vars(builtins)[name], (name,))

    def _global_of_torch(self, real: dict[str, Any], name: str) -> Any:
        value = real[name] if name in real else vars(builtins)[name]
        if value is warnings or value is nn.functional:
            return self.copy(value)
        if type(value) is FunctionType and value.__globals__ is real and not value.__closure__:
            return self._quiet(value)
        return {} if internals.is_global_hook_table(name) else value

    def _member(self, module: ModuleType, name: str) -> Any:
        members = attributes_of(module)
        home = str(members.get("__name__"))
        # These load some of their members late. Another module's `__getattr__` might do anything.
        if name not in members and home.partition(".")[0] not in NUMERICS:
            raise AttributeError(f"module {home!r} has no attribute {name!r}")
        with internals.unobserved():
            value = members[name] if name in members else getattr(module, name)
        return self.copy(value, (home, name))

    def _import(
        self, real: dict[str, Any], name: str, _: Any = None, __: Any = None, members: Any = (), level: int = 0
    ) -> Any:
        full = importlib.util.resolve_name("." * level + name, real.get("__package__"))
        if full not in sys.modules and full.partition(".")[0] not in NUMERICS:
            Barred(f"`{full}`, which is not imported yet", self._budget)()
        importlib.import_module(full)
        return self.copy(sys.modules[full if members or level else full.partition(".")[0]])

    def _operator(self, op: Any, path: Path) -> Any:
        if definition := internals.definition_of(op):
            return self.copy(definition, path) if definition is not op else Operator(op, self.copy)
        return op if internals.is_torchs_operator(op) else Barred(f"`{op}`", self._budget)


def _real_globals(function: FunctionType) -> dict[str, Any]:
    lookup = function.__globals__.get("__builtins__")
    return lookup.real if type(lookup) is Globals else function.__globals__


def _is_numerics_own(function: FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] in ("numpy", "scipy")


@functools.lru_cache(maxsize=8192)
def _unsafe_method_in(code: CodeType) -> str:
    return next((name for name in names_in(code) if name in UNSAFE_METHODS), "")
