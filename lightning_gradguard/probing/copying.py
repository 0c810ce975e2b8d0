"""Structural copies of arguments, modules and functions. Making one calls no method of the user's.

``copy.deepcopy`` does, raises on locks and cached activations, and leaves closures pointing at the original.
"""

from __future__ import annotations

import argparse
import enum
import functools
import io
import operator
import random
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradguard.probing import internals
from lightning_gradguard.probing.limits import Budget, Inconclusive, OverBudget
from lightning_gradguard.probing.randomness import seeded_like
from lightning_gradguard.source.frames import origin_of

Path = tuple[str, ...]
"""The attributes, keys and indices that lead to a value."""

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype})
_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_RECORDS = (SimpleNamespace, argparse.Namespace, torch.distributions.Distribution, torch.distributions.Transform)
# Without these, `self.log` in a copied LightningModule reaches no logger.
_TRAINER_LINKS = ("_trainer", "_fabric")
_TABLES, _OF_EVERY_MODULE = (dict, OrderedDict, set), frozenset(vars(nn.Module()))
# A longer container is a data set, and is not looked into.
_MAX_ITEMS = 10_000
_MAX_VALUES = 200_000


class DataCopier:
    """Copies tensors and what holds them, keeping their ties. Modules, functions and machinery are shared.

    Args:
        convert: Gives what takes the place of a tensor.
        max_array_elements: NumPy arrays are copied while they fit into this many elements.
    """

    def __init__(self, convert: Callable[[Tensor, Path], Tensor], max_array_elements: int = 0) -> None:
        self._convert = convert
        self._array_room = max_array_elements
        # The original stays referenced, so that its id is not reused.
        self._memo: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any, path: Path = ()) -> Any:
        if type(value) in _CONSTANTS:
            return value
        if id(value) not in self._memo:
            if len(self._memo) > _MAX_VALUES:
                raise OverBudget(f"it holds more than {_MAX_VALUES} objects")
            self._remember(value, self._build(value, path))
        return self._memo[id(value)][1]

    def _remember(self, value: Any, twin: Any) -> Any:
        self._memo[id(value)] = (value, twin)
        return twin

    def _build(self, value: Any, path: Path) -> Any:
        kind = type(value)  # `isinstance` would ask the value for its `__class__`
        if issubclass(kind, Tensor):
            return self._convert(value, path)
        if issubclass(kind, tuple):
            return self._tuple(value, path)
        if issubclass(kind, _CONTAINERS):
            return self._container(value, path)
        if issubclass(kind, np.ndarray):
            return self._array(value, path)
        return self._object(value, path) if self._is_data(kind) else self._uncopied(value, path)

    def _uncopied(self, value: Any, path: Path) -> Any:
        return value

    def _class(self, kind: type) -> Any:
        """The class of a copy."""
        return kind

    def _key(self, key: Any, path: Path) -> Any:
        return key

    def _is_data(self, kind: type) -> bool:
        """Whether its objects are plain, unlike a logger, a process group or a Trainer."""
        if issubclass(kind, _RECORDS):
            return True
        if _has_finaliser(kind):
            return False
        # A subclass of the user's is still the framework's machinery; only abstract interfaces leave it plain.
        homes = {base.__module__ for base in kind.__mro__[:-1]} - {"abc", "collections", "collections.abc", "typing"}
        files = [getattr(sys.modules.get(home), "__file__", None) or "" for home in homes]
        return kind is not object and "builtins" not in homes and "framework" not in map(origin_of, files)

    def _array(self, value: Any, path: Path) -> Any:
        plain = np.asarray(value)
        if plain.size > self._array_room or plain.dtype.hasobject:
            return self._uncopied(value, path)
        self._array_room -= plain.size
        return value.copy() if type(value).__module__.startswith("numpy") else plain.copy()

    def _tuple(self, value: tuple[Any, ...], path: Path) -> Any:
        kind, originals = type(value), list(tuple.__iter__(value))
        if len(originals) > _MAX_ITEMS:
            return self._uncopied(value, path)
        names = getattr(kind, "_fields", range(len(originals)))
        items = [self.copy(item, (*path, str(name))) for name, item in zip(names, originals, strict=True)]
        if hasattr(kind, "n_fields"):  # a native one, such as the result of `torch.max`
            return value if all(map(operator.is_, items, originals)) else kind(items)
        return tuple.__new__(self._class(kind), items)

    def _container(self, value: Any, path: Path) -> Any:
        native: Any = next(base for base in _CONTAINERS if issubclass(type(value), base))
        if native.__len__(value) > _MAX_ITEMS or _has_finaliser(self._class(type(value))):
            return self._uncopied(value, path)
        twin = self._remember(value, native.__new__(self._class(type(value))))
        # Listed in one step, since another thread may be adding to it.
        if issubclass(native, dict):
            for key, item in list(native.items(value)):
                name = str(key) if type(key) in (str, int) else type(key).__name__
                native.__setitem__(twin, self._key(key, path), self.copy(item, (*path, name)))
        elif native is set:
            set.update(twin, [self._key(item, path) for item in list(set.__iter__(value))])
        else:
            items = [self.copy(item, (*path, str(index))) for index, item in enumerate(list(native.__iter__(value)))]
            native.__init__(twin, items, *([value.maxlen] if native is deque else []))
        if native is defaultdict:
            twin.default_factory = self.copy(value.default_factory, path)
        return twin if type(value) is native else self._fill(twin, value, path)

    def _object(self, value: Any, path: Path) -> Any:
        kind = type(value)
        try:
            twin = SimpleNamespace() if kind is SimpleNamespace else object.__new__(self._class(kind))
        except TypeError:  # it has state in native code
            return self._uncopied(value, path)
        return self._fill(self._remember(value, twin), value, path)

    def _fill(self, twin: Any, value: Any, path: Path) -> Any:
        for name, item in list(attributes_of(value).items()):
            attributes_of(twin)[name] = self.copy(item, (*path, name))
        for base in type(value).__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):  # the slot is empty
                        object.__setattr__(twin, name, self.copy(slot.__get__(value), (*path, name)))
        return twin


class Copier(DataCopier):
    """Copies modules, functions and generators too. Classes, and the globals of their methods, are shared."""

    def __init__(self, convert: Callable[[Tensor, Path], Tensor], budget: Budget, max_array_elements: int) -> None:
        super().__init__(convert, max_array_elements)
        self._budget = budget

    def close(self) -> None:
        """Let go of the copies at once, without waiting for the garbage collector."""
        self._memo.clear()

    def _build(self, value: Any, path: Path) -> Any:
        self._budget.check_time()
        kind = type(value)
        if issubclass(kind, torch.cuda.CUDAGraph) or (kind is FunctionType and value.__module__ == "torch.cuda.graphs"):
            raise Inconclusive("it replays a CUDA graph, which would write to the tensors of the real step")
        if kind in weakref.ProxyTypes:
            return self.copy(value.__repr__.__self__, path)  # a bound method gives the referent away
        if issubclass(kind, Tensor):
            twin = self._remember(value, self._convert(value, path))
            return twin if twin is value else self._fill(twin, value, path)
        if kind is torch.device:
            return torch.device("cpu")
        if issubclass(kind, nn.Module):
            return self._module(value, path)
        if kind is FunctionType:
            return self._function(value, path)
        if kind in (MethodType, BuiltinMethodType):
            return self._method(value, path)
        if kind is functools.partial:
            function, args, keywords = (self.copy(part, path) for part in (value.func, value.args, value.keywords))
            return functools.partial(function, *args, **keywords)
        if kind is weakref.ref and issubclass(type(value()), (nn.Module, Tensor)):
            return weakref.ref(self.copy(value(), path))
        if kind in _GENERATORS:
            return seeded_like(kind)
        if kind in _LOCKS:
            return threading.RLock()
        return self._other(value, path)

    def _other(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if issubclass(kind, io.IOBase):
            return io.StringIO() if issubclass(kind, io.TextIOBase) else io.BytesIO()
        return value if issubclass(kind, (type, ModuleType, enum.Enum)) else super()._build(value, path)

    def _method(self, method: Any, path: Path) -> Any:
        if type(method) is MethodType:
            return MethodType(method.__func__, self.copy(method.__self__, path))
        if issubclass(type(method.__self__), (Tensor, list, dict)):
            return getattr(self.copy(method.__self__, path), method.__name__)
        return method

    def _module(self, module: nn.Module, path: Path) -> Any:
        if (inner := internals.unwrapped(module)) is not module:
            return self.copy(inner, path)
        if issubclass(type(module), torch.jit.ScriptModule):
            raise Inconclusive("a TorchScript module cannot be copied to float64")
        if type(module).__module__.startswith("torch.distributed.fsdp"):
            raise Inconclusive("its weights are sharded across ranks")
        twin = self._remember(module, object.__new__(self._class(type(module))))
        attributes = attributes_of(twin)
        for name, value in internals.state_without_hooks(attributes_of(module)).items():
            if type(value) in _CONSTANTS:
                attributes[name] = value
            elif type(value) in _TABLES and not value and name in _OF_EVERY_MODULE:
                attributes[name] = type(value)()
            elif name in _TRAINER_LINKS:
                attributes[name] = None
            else:
                attributes[name] = self.copy(value, path if internals.is_registry(name) else (*path, name))
        return twin

    def _function(self, function: FunctionType, path: Path) -> Any:
        if origin_of(function.__code__.co_filename) != "user":
            return self._with_globals(function, function.__globals__, path) if function.__closure__ else function
        scope = dict(function.__globals__)
        twin = self._with_globals(function, scope, path)
        for name in names_in(function.__code__):
            if name in scope:
                scope[name] = self.copy(function.__globals__[name], (*path, name))
        return twin

    def _with_globals(self, function: FunctionType, scope: dict[str, Any], path: Path) -> Any:
        code = function.__code__
        cells = tuple(CellType() for _ in code.co_freevars)
        twin = self._remember(function, FunctionType(code, scope, function.__name__, None, cells))
        twin.__module__ = function.__module__
        self._fill(twin, function, path)
        twin.__defaults__ = self.copy(function.__defaults__, path)
        twin.__kwdefaults__ = self.copy(function.__kwdefaults__, path)
        for name, cell, original in zip(code.co_freevars, cells, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                cell.cell_contents = self.copy(original.cell_contents, (*path, name))
        return twin


def _has_finaliser(kind: type) -> bool:
    """A copy would then release what the original still uses."""
    return any("__del__" in vars(base) for base in kind.__mro__)


def attributes_of(value: object) -> dict[str, Any]:
    """``vars``, past any ``__getattribute__``."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def tensors_in(value: Any) -> list[Tensor]:
    """The distinct tensors anywhere inside some data, in a repeatable order."""
    return [tensor for _, tensor in paths_in(value)]


def paths_in(value: Any) -> list[tuple[Path, Tensor]]:
    """The same, each with the first path that leads to it."""
    found: list[tuple[Path, Tensor]] = []

    def collect(tensor: Tensor, path: Path) -> Tensor:
        found.append((path, tensor))
        return tensor

    DataCopier(collect).copy(value)
    return found


def operands_in(value: Any) -> Iterator[Tensor]:
    """The tensors among the arguments or results of a torch operation; much quicker than ``tensors_in``."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from operands_in(item)


def names_in(code: CodeType) -> Iterator[str]:
    """The global and attribute names that a function uses, in its nested functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
