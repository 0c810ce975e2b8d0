"""Keeps the user's source as it is when training begins. People go on editing while a job runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType

from lightning_gradguard.source.files import remember
from lightning_gradguard.source.frames import is_users_class, origin_of

_MAX_VISITS = 2000


def keep_sources(classes: Iterable[type]) -> None:
    """Those of the user's classes among these, and of the functions and classes that their code names."""
    pending: list[object] = list(dict.fromkeys(base for kind in classes for base in kind.__mro__))
    seen, files = set(map(id, pending)), set()
    for _, value in zip(range(_MAX_VISITS), pending, strict=False):
        found: Iterable[object] = ()
        if type(value) is FunctionType and origin_of(value.__code__.co_filename) == "user":
            files.add(value.__code__.co_filename)
            found = _named_by(value)
        elif isinstance(value, type) and is_users_class(value):
            found = [member.__func__ if type(member) is staticmethod else member for member in vars(value).values()]
        for each in found:
            if issubclass(type(each), FunctionType | type) and id(each) not in seen:
                seen.add(id(each))
                pending.append(each)
    for file in files:
        remember(file)


def _named_by(function: FunctionType) -> Iterator[object]:
    names = function.__code__.co_names
    for value in map(function.__globals__.get, names):
        yield from map(vars(value).get, names) if type(value) is ModuleType else [value]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
