"""Findings and probe results as plain data, for checkpoints and reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from lightning_gradguard.findings import Location

Record = TypeVar("Record")


def to_plain(value: Any) -> Any:
    """Turn dataclasses into dicts and sequences into lists."""
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def from_plain(kind: type[Record], data: Mapping[str, Any]) -> Record:
    """The reverse of ``to_plain`` for a dataclass of strings, numbers, sequences and locations."""
    values: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
    for key in ("location", "call"):
        if data.get(key) is not None:
            values[key] = from_plain(Location, data[key])
    return kind(**values)
