"""Recognises code that hands tensors to a native or Triton kernel.

Such a kernel may read float64 memory as float32 or write past its end, so it is probed only when the user names it.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.autograd import Function

from lightning_gradguard.probing import internals
from lightning_gradguard.probing.copying import names_in
from lightning_gradguard.source.frames import origin_of

_KERNEL_PACKAGES = {"triton", "ctypes", "_ctypes", "cffi", "_cffi_backend", "cupy", "numba", "pycuda", "warp", "taichi"}
_TRUSTED_PACKAGES = {"torch", "numpy", "scipy", *sys.stdlib_module_names} - _KERNEL_PACKAGES
_DEPTH = 4


def belongs_to_torch(function: type[Function]) -> bool:
    """Whether torch wrote the backward. For an operator it only generates the class around the user's."""
    backward = internals.backward_of(function)
    return (getattr(backward, "__module__", None) or "").partition(".")[0] == "torch"


def is_opaque(target: nn.Module | type[Function]) -> bool:
    """Judge from the names that its Python code refers to, without running it."""
    return _reaches_kernel(target, (), _DEPTH, set())


def _reaches_kernel(value: Any, names: tuple[str, ...], depth: int, seen: set[tuple[int, int]]) -> bool:
    if _is_kernel(value):
        return True
    if isinstance(value, type) and issubclass(value, Function) and internals.forward_of(value) is None:
        return True
    key = id(value), id(names) * isinstance(value, ModuleType)
    if depth < 0 or key in seen:
        return False
    seen.add(key)
    if isinstance(value, FunctionType):
        value = inspect.unwrap(value)
        if not isinstance(value, FunctionType) or origin_of(value.__code__.co_filename) == "framework":
            return False
        names, depth = tuple(names_in(value.__code__)), depth - 1
        if "data_ptr" in names:
            return True
    return any(_reaches_kernel(each, names, depth, seen) for each in _references(value, names))


def _references(value: Any, names: tuple[str, ...]) -> Iterator[Any]:
    if isinstance(value, nn.Module):
        for module in value.modules():
            yield type(module).forward
            yield from (attribute for attribute in vars(module).values() if callable(attribute))
    elif isinstance(value, type) and issubclass(value, Function):
        yield from (internals.forward_of(value), internals.backward_of(value))
    elif isinstance(value, MethodType):
        yield value.__self__ if isinstance(value.__self__, type) else value.__func__
    elif isinstance(value, ModuleType) and _package(value.__name__) not in _TRUSTED_PACKAGES:
        yield from (vars(value)[name] for name in names if name in vars(value))
    elif isinstance(value, FunctionType):
        yield from (value.__globals__[name] for name in names if name in value.__globals__)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                yield cell.cell_contents


def _is_kernel(value: Any) -> bool:
    if isinstance(value, BuiltinFunctionType):
        home = _package(value.__module__ or "builtins")
        return home not in _TRUSTED_PACKAGES
    if isinstance(value, ModuleType):
        compiled = str(vars(value).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
        home = _package(value.__name__)
        return home in _KERNEL_PACKAGES or (compiled and home not in _TRUSTED_PACKAGES)
    return any(_package(kind.__module__) in _KERNEL_PACKAGES for kind in type(value).__mro__)


def _package(module: object) -> str:
    return str(module).partition(".")[0]
