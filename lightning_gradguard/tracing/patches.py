"""Temporary wrappers around attributes, safe when two Trainers run in two threads."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_lock = threading.RLock()
_users: Counter[tuple[object, str]] = Counter()
_undo: dict[tuple[object, str], Callable[[], None]] = {}


@contextmanager
def wrapped(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace an attribute by ``wrap(attribute)``, from the first block that asks until the last one ends.

    All threads share the one wrapper, so it must find out for itself whether its thread is watched.
    """
    key = owner, name
    with _lock:
        if not _users[key]:
            original = inspect.getattr_static(owner, name)
            _undo[key] = partial(setattr, *key, original) if name in vars(owner) else partial(delattr, *key)
            setattr(owner, name, wrap(original))
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                _undo.pop(key)()
