"""The envelope of our state in a checkpoint: a format version, and a checksum that shows any damage."""

from __future__ import annotations

import json
import zlib
from typing import Any

FORMAT = 1


def seal(contents: dict[str, Any]) -> dict[str, Any]:
    """Wrap plain data."""
    return {"format": FORMAT, "checksum": _checksum(contents), "contents": contents}


def unseal(state: dict[str, Any]) -> dict[str, Any]:
    """The contents. Raises if they cannot be trusted: a wrong value would surface much later, or as a false finding."""
    if state["format"] != FORMAT:
        raise ValueError(f"its format is {state['format']!r}, and this release reads {FORMAT}")
    contents: dict[str, Any] = state["contents"]
    if state["checksum"] != _checksum(contents):
        raise ValueError("it is damaged")
    return contents


def _checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents).encode())
