"""Our state in a checkpoint: plain data with a format version, and a checksum that shows any damage."""

from __future__ import annotations

import json
import warnings
import zlib
from contextlib import suppress
from typing import Any

from lightning_gradguard.engine import format_1
from lightning_gradguard.engine.judging import Judge
from lightning_gradguard.engine.reports import Reports

FORMAT = 2


def save(judge: Judge, reports: Reports) -> dict[str, Any]:
    return seal({"rules": judge.state(), **reports.state()})


def restore(state: dict[str, Any], judge: Judge, reports: Reports, rank: int) -> dict[str, Any]:
    """Returns the state, unless it cannot be read. That costs a warning and a fresh start."""
    try:
        contents = unseal(state)
        judge.forget()
        reports.clear()
        reports.restore(contents)
        judge.restore(contents["rules"], reports.diagnosis.standing(rank), reports.diagnosis.explained)
    except Exception as error:
        judge.forget()
        reports.clear()
        if rank == 0:
            with suppress(UserWarning):  # raised where warnings are errors
                message = f"GradGuard cannot read its state in the checkpoint and starts afresh: {error!r}"
                warnings.warn(message, stacklevel=2)
        return {}
    return state


def seal(contents: dict[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT, "checksum": _checksum(contents), "contents": contents}


def unseal(state: dict[str, Any]) -> dict[str, Any]:
    """The contents. Raises if they cannot be trusted: a wrong value would surface much later, or as a false finding."""
    if state["format"] not in (1, FORMAT):
        raise ValueError(f"its format is {state['format']!r}, and this release reads up to {FORMAT}")
    contents: dict[str, Any] = state["contents"]
    if state["checksum"] != _checksum(contents):
        raise ValueError("it is damaged")
    return format_1.checkpoint(contents) if state["format"] == 1 else contents


def _checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents).encode())
