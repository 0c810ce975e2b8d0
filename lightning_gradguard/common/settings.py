"""Validation shared by every public constructor."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from numbers import Integral, Real


class SettingError(ValueError):
    """A setting is wrong. It is the one kind of exception from a check that ends the run."""


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise SettingError(f"`{name}` must be a whole number of at least 1, not {value!r}")
    return int(value)


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise SettingError(f"`{name}` must be a number above 0, not {value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"`{name}` must be True or False, not {value!r}")
    return value


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise SettingError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}")


def strings(name: str, value: object) -> tuple[str, ...]:
    """Read a list of strings; a bare string is a list of one."""
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for item in items:
        if not isinstance(item, str) or not item.strip():
            raise SettingError(f"`{name}` takes a non-empty string or a list of them, not {item!r}")
    return tuple(str(item).strip() for item in items)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """The end of an error message that offers the nearest known names, if there are any."""
    names = [name for name in known if name]
    nearest = difflib.get_close_matches(wrong, names, n=3, cutoff=0.5)
    if nearest:
        return "; did you mean " + " or ".join(f"`{name}`" for name in nearest) + "?"
    return "; known are " + ", ".join(f"`{name}`" for name in names[:12]) + ", ..." * (len(names) > 12) if names else ""
