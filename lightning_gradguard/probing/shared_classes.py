"""What a user has put on the classes that a confined copy shares with the original: torch's, and enums."""

from __future__ import annotations

import enum
import functools
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.probing.allowed import is_machinery

_PUBLIC = (Tensor, torch.autograd.Function, *vars(nn).values(), *vars(torch.distributions).values())
_TORCH_CLASSES = {base for each in _PUBLIC if isinstance(each, type) for base in each.__mro__[:-1]}
_NOT_THE_USERS = ("lightning_gradguard.", "typing_extensions")  # the latter wraps what torch has deprecated
_PRINTING = {"__repr__", "__str__", "__format__"}
# These make, find, compare, annotate or print an enum's members.
_ENUM_BASICS = {"__new__", "__new_member__", "_new_member_", "__init__", "_generate_next_value_", "_missing_"}
_ENUM_BASICS |= {"__eq__", "__hash__", "__annotate_func__", *_PRINTING}
_CONSTANTS = (type(None), int, float, complex, str, bytes, torch.dtype, enum.Enum)


def added_to_torch() -> dict[str, type]:
    """The names of the functions and data that others have put on torch's classes, each with its class."""
    return {
        name: kind
        for kind in _TORCH_CLASSES
        for name, member in list(vars(kind).items())
        if _is_users_code(member) or not (name.startswith("__") or _is_code(member) or _defines(kind, name))
    }


def replaced_method(kind: type) -> str:
    """A method of the user's on one of torch's classes that runs without being named in the user's code."""
    for base in _TORCH_CLASSES.intersection(kind.__mro__):
        for name, member in list(vars(base).items()):
            if name in _PRINTING or not _is_users_code(member):
                continue
            if name.startswith("__") or _defines(base, name) or hasattr(base.__base__, name):
                return f"{base.__name__}.{name}"
    return ""


def is_plain_enum(kind: type[enum.Enum]) -> bool:
    """Whether its members have no behaviour and no state."""
    code = {name for base in kind.__mro__ for name, member in vars(base).items() if _is_users_code(member)}
    data = (item for each in kind.__members__.values() for item in vars(each).values() if item is not kind)
    return code <= _ENUM_BASICS and all(map(_is_constant, data))


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) in (tuple, frozenset) else issubclass(type(value), _CONSTANTS)


def _is_code(member: Any) -> bool:
    return hasattr(type(member), "__get__")


def _is_users_code(member: Any) -> bool:
    kind = type(member)
    if kind is FunctionType:  # the two differ under a decorator
        return _is_users_module(member.__globals__.get("__name__")) or _is_users_module(member.__module__)
    if kind in (staticmethod, classmethod):
        return _is_users_code(member.__func__)
    if kind in (functools.partialmethod, functools.cached_property):
        return _is_users_code(member.func)
    return kind is property and _is_users_code(member.fget)


@functools.cache
def _is_users_module(name: str | None) -> bool:
    return name is not None and not (is_machinery(name) or name.startswith(_NOT_THE_USERS))


def _defines(kind: type, name: str) -> bool:
    """Whether the file of the class defines the name. Without the file, it is taken to."""
    return _is_defined_in(getattr(sys.modules.get(kind.__module__), "__file__", None) or "", name)


@functools.cache
def _is_defined_in(file: str, name: str) -> bool:
    source = _source_of(file)
    return not source or any(f"{start}{name}{end}" in source for start in ("    ", " def ") for end in (" =", ":", "("))


@functools.lru_cache(maxsize=1)
def _source_of(file: str) -> str:
    try:
        return Path(file).read_text(encoding="utf-8")
    except (OSError, ValueError):
        return ""
