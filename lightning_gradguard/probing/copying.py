"""Structural copies of modules, functions and arguments that share no state with the original.

``copy.deepcopy`` raises on locks and cached activations, and leaves closures pointing at the original.
"""

from __future__ import annotations

import argparse
import copy
import enum
import functools
import io
import random
import sys
import threading
import weakref
from collections import deque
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
from lightning_gradguard.probing.limits import Budget, Inconclusive
from lightning_gradguard.source.frames import origin_of

Path = tuple[str, ...]
"""The attributes, keys and indices that lead to a value."""

_IMMUTABLE = (type(None), int, float, complex, str, bytes, type, ModuleType, enum.Enum, torch.Size, torch.dtype)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_RECORDS = (SimpleNamespace, argparse.Namespace, torch.distributions.Distribution, torch.distributions.Transform)
# Without these, `self.log` in a copied LightningModule reaches no logger.
_TRAINER_LINKS = ("_trainer", "_fabric")


class Copier:
    """Copies values, keeping the ties between all that it has copied. What it cannot copy, it shares.

    Args:
        convert: Gives what takes the place of a tensor.
        budget: Bounds the time spent and the size of NumPy arrays.
    """

    def __init__(self, convert: Callable[[Tensor, Path], Tensor], budget: Budget | None = None) -> None:
        self._convert = convert
        self._budget = budget
        self._array_elements = 0
        # The original stays referenced, so that its id is not reused.
        self._memo: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any, path: Path = ()) -> Any:
        if issubclass(type(value), _IMMUTABLE):
            return value
        if id(value) not in self._memo:
            if self._budget is not None:
                self._budget.check_time()
            self._remember(value, self._build(value, path))
        return self._memo[id(value)][1]

    def _remember(self, value: Any, twin: Any) -> Any:
        self._memo[id(value)] = (value, twin)
        return twin

    def _build(self, value: Any, path: Path) -> Any:
        if type(value) in weakref.ProxyTypes:
            return self.copy(value.__repr__.__self__, path)  # a bound method gives the referent away
        if isinstance(value, Tensor):
            return self._convert(value, path)
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if isinstance(value, tuple):
            return self._tuple(value, path)
        if isinstance(value, list | deque | set | dict):
            return self._container(value, path)
        if isinstance(value, FunctionType):
            return self._function(value, path)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__, path))
        if isinstance(value, BuiltinMethodType) and isinstance(value.__self__, Tensor | list | dict):
            return getattr(self.copy(value.__self__, path), value.__name__)
        if isinstance(value, functools.partial):
            function, args, keywords = (self.copy(part, path) for part in (value.func, value.args, value.keywords))
            return functools.partial(function, *args, **keywords)
        if type(value) is weakref.ref and isinstance(value(), nn.Module | Tensor):
            return weakref.ref(self.copy(value(), path))
        if isinstance(value, np.ndarray):
            self._array_elements += value.size
            if self._budget is not None:
                self._budget.check_size(self._array_elements)
            return value.copy()
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            return copy.deepcopy(value)
        if isinstance(value, _LOCKS):
            return threading.RLock()
        if isinstance(value, io.IOBase):
            return io.StringIO() if isinstance(value, io.TextIOBase) else io.BytesIO()
        return self._object(value, path) if _is_plain_object(value) else value

    def _module(self, module: nn.Module, path: Path) -> Any:
        if (inner := internals.unwrapped(module)) is not module:
            return self.copy(inner, path)
        if isinstance(module, torch.jit.ScriptModule):
            raise Inconclusive("a TorchScript module cannot be copied to float64")
        if type(module).__module__.startswith("torch.distributed.fsdp"):
            raise Inconclusive("its weights are sharded across ranks")
        twin = self._remember(module, object.__new__(type(module)))
        for name, value in internals.state_without_hooks(module).items():
            inside = path if internals.is_registry(name) else (*path, name)
            vars(twin)[name] = None if name in _TRAINER_LINKS else self.copy(value, inside)
        return twin

    def _tuple(self, value: tuple[Any, ...], path: Path) -> Any:
        names = getattr(value, "_fields", range(len(value)))
        items = [self.copy(item, (*path, str(name))) for name, item in zip(names, value, strict=True)]
        return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)

    def _container(self, value: Any, path: Path) -> Any:
        twin = self._remember(value, copy.copy(value))
        if isinstance(value, dict):
            for key, item in value.items():
                twin[key] = self.copy(item, (*path, key if isinstance(key, str) else str(key)[:20]))
        elif not isinstance(value, set):
            twin.clear()
            twin.extend([self.copy(item, (*path, str(index))) for index, item in enumerate(value)])
        return twin

    def _function(self, function: FunctionType, path: Path) -> Any:
        code = function.__code__
        is_users = origin_of(code.co_filename) == "user"
        if not is_users and not function.__closure__:
            return function
        scope = dict(function.__globals__) if is_users else function.__globals__
        cells = tuple(CellType() for _ in code.co_freevars)
        twin = self._remember(function, FunctionType(code, scope, function.__name__, None, cells))
        vars(twin).update(vars(function))
        twin.__defaults__ = self.copy(function.__defaults__, path)
        twin.__kwdefaults__ = self.copy(function.__kwdefaults__, path)
        for name, cell, original in zip(code.co_freevars, cells, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                cell.cell_contents = self.copy(original.cell_contents, (*path, name))
        if is_users:
            for name in names_in(code):
                if name in scope:
                    scope[name] = self.copy(function.__globals__[name], (*path, name))
        return twin

    def _object(self, value: Any, path: Path) -> Any:
        kind = type(value)
        try:
            twin = self._remember(value, SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind))
        except TypeError:  # it has state in native code
            return value
        for name, item in list(getattr(value, "__dict__", {}).items()):
            vars(twin)[name] = self.copy(item, (*path, name))
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType):
                    with suppress(AttributeError):  # the slot is empty
                        slot.__set__(twin, self.copy(slot.__get__(value), (*path, name)))
        return twin


def tensors_in(value: Any) -> list[Tensor]:
    """The distinct tensors anywhere inside a value, in a repeatable order."""
    found: list[Tensor] = []

    def collect(tensor: Tensor, path: Path) -> Tensor:
        found.append(tensor)
        return tensor

    Copier(collect).copy(value)
    return found


def operands_in(value: Any) -> Iterator[Tensor]:
    """The tensors among the arguments or results of a torch operation; much quicker than ``tensors_in``."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from operands_in(item)


def _is_plain_object(value: object) -> bool:
    """Whether an object is data, rather than machinery such as a logger, a process group or a Trainer."""
    if isinstance(value, _RECORDS):
        return True
    kind = type(value)
    if hasattr(kind, "__del__"):  # the copy would release what the original still uses
        return False
    # A subclass of the user's is still the framework's machinery; only abstract interfaces leave it plain.
    homes = {base.__module__ for base in kind.__mro__[:-1]} - {"abc", "collections", "collections.abc", "typing"}
    files = [getattr(sys.modules.get(home), "__file__", None) or "" for home in homes]
    return "builtins" not in homes and all(origin_of(file) != "framework" for file in files)


def names_in(code: CodeType) -> Iterator[str]:
    """The global and attribute names that a function uses, in its nested functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
