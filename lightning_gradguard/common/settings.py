"""Validation shared by every public constructor."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Literal

# The command line's parser refuses what these types do not list, before a constructor can read it.
Count = int | float
Unset = Literal["None", "none"] | None
Names = str | int | Sequence[str | int] | None


class SettingError(ValueError):
    """A setting is wrong. It is the one kind of exception from a check that ends the run."""


def is_unset(value: object) -> bool:
    """YAML reads Python's word for it as a string."""
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def positive_int(name: str, value: object) -> int:
    """Takes ``2e7`` too."""
    number = _number(value)
    if not 1 <= number < math.inf or number % 1:
        raise SettingError(f"`{name}` must be a whole number of at least 1, not {value!r}")
    return int(number)


def optional_int(name: str, value: object) -> int | None:
    return None if is_unset(value) else positive_int(name, value)


def positive_number(name: str, value: object) -> float:
    if not _number(value) > 0:
        raise SettingError(f"`{name}` must be a number above 0, not {value!r}")
    return _number(value)


def _number(value: object) -> float:
    """NaN if it is none. PyYAML reads ``2e7`` as a string."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, Real | str) and not isinstance(value, bool):
            return float(value)
    return math.nan


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"`{name}` must be True or False, not {value!r}")
    return value


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word not in choices:
        raise SettingError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return word


def strings(name: str, value: object) -> tuple[str, ...]:
    """Read a list of names. A bare one is a list of one, and a layer of a ``Sequential`` is named by its number."""
    if is_unset(value):
        return ()
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | Integral) or not str(item).strip():
            raise SettingError(f"`{name}` takes a non-empty string or a list of them, not {item!r}")
    return tuple(str(item).strip() for item in items)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """The end of an error message that offers the nearest known names, if there are any."""
    names = [name for name in known if name]
    nearest = difflib.get_close_matches(wrong, names, n=3, cutoff=0.5)
    if nearest:
        return "; did you mean " + " or ".join(f"`{name}`" for name in nearest) + "?"
    return "; known are " + ", ".join(f"`{name}`" for name in names[:12]) + ", ..." * (len(names) > 12) if names else ""
