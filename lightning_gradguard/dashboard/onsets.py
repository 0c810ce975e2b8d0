"""When a fault began, which can be long before a rule was sure of it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# A report has no key for it, in any format; the rules that know the step say it in one of these ways.
_ONSET = re.compile(r"\b(?:began at|since|since about|seen from|first seen at|to zero at) step (\d+)")


def onset(finding: Mapping[str, Any]) -> int:
    """The step that the finding names as its beginning, or else the one at which it was found."""
    named = [int(step) for text in (finding["message"], *finding["notes"]) for step in _ONSET.findall(text)]
    return min([int(finding["step"]), *named])
