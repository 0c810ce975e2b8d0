"""``GRADGUARD=1``. Lightning imports this for every Trainer, so without the variable it imports nothing more."""

from __future__ import annotations

import os

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def callbacks() -> list[object]:
    value = os.environ.get("GRADGUARD", "")
    word = value.strip().strip("\"'").lower()
    if word in _OFF:
        return []
    if word not in _ON:
        raise ValueError(f"the environment variable GRADGUARD must be 1 or 0, not {value!r}")
    from lightning_gradguard.added_guard import GuardAdder

    return [GuardAdder()]
