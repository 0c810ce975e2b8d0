"""Frozen dataclasses that are quick to define, since every run pays for importing a hundred of them."""

from __future__ import annotations

from dataclasses import FrozenInstanceError, dataclass, field, fields
from typing import Any, TypeVar

from typing_extensions import dataclass_transform

Kind = TypeVar("Kind", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(kind: Kind) -> Kind:
    """A dataclass whose fields are set once. ``frozen=True`` compiles six methods for each class; this, one."""
    for name, method in {"__setattr__": _setattr, "__eq__": _eq, "__hash__": _hash, "__repr__": _repr}.items():
        if name not in vars(kind):
            setattr(kind, name, method)
    dataclass(kind, eq=False, repr=False)
    return kind


def _setattr(self: Any, name: str, value: object) -> None:
    if name in (attributes := self.__dict__):
        raise FrozenInstanceError(f"cannot assign to field {name!r}")
    attributes[name] = value


def _eq(self: Any, other: object) -> Any:
    return _values(self) == _values(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(_values(self))


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self))
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _values(instance: Any) -> tuple[object, ...]:
    return tuple(map(instance.__dict__.__getitem__, instance.__match_args__))
