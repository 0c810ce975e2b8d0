"""Loggers buffer, so a write of ours to a full disk would fail later, inside Lightning, and end the run."""

from __future__ import annotations

import os
import tempfile

_MARGIN = 8192


def prove_room(folder: str | None, size: int = 0) -> bool:
    """Raise ``OSError`` unless the folder takes that many bytes now. False if it is not on a local disk."""
    if folder is None or not os.path.isdir(folder):
        return False
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(size + _MARGIN))
    return True
