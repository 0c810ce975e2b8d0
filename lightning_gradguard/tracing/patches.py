"""Temporary replacements of attributes, safe when two Trainers run in two threads."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()
_lock = threading.Lock()
_layers: dict[tuple[int, str], list[object]] = {}


@contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """The original comes back when the last replacement ends, in whatever order they do."""
    key = id(owner), name
    with _lock:
        layers = _layers.setdefault(key, [vars(owner).get(name, _ABSENT)])
        layers.append(replacement)
        setattr(owner, name, replacement)
    try:
        yield
    finally:
        with _lock:
            layers.remove(replacement)
            if layers[-1] is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, layers[-1])
            if len(layers) == 1:
                del _layers[key]
