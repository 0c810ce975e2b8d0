"""How the tab's data is stored in event files.

TensorBoard keeps only a sample of each tag's records, but always the last. So only the last one counts here, and the
heat map is spread over a fixed number of tags: a layout that names the rows, and pages of columns. A page holds its
cells, then the loss and the learning rates of the same columns.

Format 1 has neither of those curves, always 16 columns in a page, and at most 1,024 rows, which neighbours share.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

PLUGIN = "gradguard"
FORMAT = 2
REPORT_TAG = "gradguard/tab/report"
MAP_TAGS = "gradguard/tab/map/"
COLUMNS = 256
_MOST_PAGE_COLUMNS = 16
_PAGE_ROWS = 16 * 1024


class UnknownFormat(ValueError):
    """The record comes from another release."""


def page_columns(rows: int) -> int:
    """Each window writes its page again, so a large model gets narrow ones."""
    return max(1, min(_MOST_PAGE_COLUMNS, _PAGE_ROWS // max(rows, 1)))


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
    if header["format"] not in range(1, FORMAT + 1):
        raise UnknownFormat(f"it has format {header['format']}, and this release of GradGuard reads up to {FORMAT}")
    return header, body
