"""How the tab's data is stored in event files.

TensorBoard keeps only a sample of each tag's records, but always the last. So only the last one counts here, and the
heat map is spread over a fixed number of tags: a layout that names the rows, and pages of columns.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

PLUGIN = "gradguard"
FORMAT = 1
REPORT_TAG = "gradguard/tab/report"
MAP_TAGS = "gradguard/tab/map/"
PAGES = 16
PAGE_COLUMNS = 16


class UnknownFormat(ValueError):
    """The record comes from another release."""


def layout_tag(first_step: int) -> str:
    """A resumed fit begins at another step, and so leaves the records of the earlier one alone."""
    return f"{MAP_TAGS}{first_step}"


def page_tag(first_step: int, page: int) -> str:
    return f"{layout_tag(first_step)}/{page}"


def pack(header: Mapping[str, Any], body: bytes = b"") -> bytes:
    """A line of JSON and a body, compressed."""
    return zlib.compress(json.dumps({"format": FORMAT, **header}, separators=(",", ":")).encode() + b"\n" + body, 1)


def unpack(record: bytes) -> tuple[dict[str, Any], bytes]:
    line, _, body = zlib.decompress(record).partition(b"\n")
    header = json.loads(line)
    if header["format"] != FORMAT:
        raise UnknownFormat(f"it has format {header['format']}, and this release of GradGuard reads format {FORMAT}")
    return header, body
