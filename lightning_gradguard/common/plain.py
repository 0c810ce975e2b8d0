"""Findings and probe results as plain data, for checkpoints and reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, TypeVar, cast

from lightning_gradguard.findings import Location

Record = TypeVar("Record")


def to_plain(value: Any) -> Any:
    """A copy in built-in types alone, since any other makes a whole checkpoint fail under ``weights_only=True``.

    Raises:
        TypeError: If a value has no such form.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping) and all(isinstance(key, str | Real) for key in value):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [to_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return to_plain(value.tolist())
    raise TypeError(f"only numbers, strings, lists and dicts can be saved, not a `{type(value).__name__}`")


def from_plain(kind: type[Record], data: Mapping[str, Any]) -> Record:
    """The reverse of ``to_plain`` for a dataclass of strings, numbers, sequences and locations.

    A key that the class lacks is passed over, since a later release may add some.
    """
    known = {field.name for field in fields(cast(Any, kind))}
    values: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in data.items() if key in known
    }
    for key in ("location", "call", "built"):
        if data.get(key) is not None:
            values[key] = from_plain(Location, data[key])
    return kind(**values)
