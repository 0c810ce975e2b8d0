"""Finds calls in the source: by name in the methods of a class, or the one that a frame was making."""

from __future__ import annotations

import ast
import re

from lightning_gradguard.findings import Location
from lightning_gradguard.source.frames import Frame
from lightning_gradguard.source.locate import locate_node, syntax_of
from lightning_gradguard.source.search import expression_at, methods_of


def calls_in(kind: type, pattern: str) -> list[Location]:
    """Where the methods of a class call something whose name matches the pattern."""
    return [
        locate_node(code, node)
        for code in methods_of(kind)
        if (definition := syntax_of(code)) is not None
        for node in ast.walk(definition)
        if isinstance(node, ast.Call) and re.fullmatch(pattern, ast.unparse(node.func).rpartition(".")[2])
    ]


def call_at(frame: Frame) -> ast.Call | None:
    """The call that a frame was making, unless its line has several and Python gives no columns."""
    node = expression_at(frame)
    calls = [node] if isinstance(node, ast.expr) or node is None else ast.walk(node)
    found = [each for each in calls if isinstance(each, ast.Call)]
    return found[0] if len(found) == 1 else None
