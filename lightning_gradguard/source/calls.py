"""Finds calls by name in the methods of a class."""

from __future__ import annotations

import ast
import re

from lightning_gradguard.findings import Location
from lightning_gradguard.source.locate import locate_node, syntax_of
from lightning_gradguard.source.search import methods_of


def calls_in(kind: type, pattern: str) -> list[Location]:
    """Where the methods of a class call something whose name matches the pattern."""
    return [
        locate_node(code, node)
        for code in methods_of(kind)
        if (definition := syntax_of(code)) is not None
        for node in ast.walk(definition)
        if isinstance(node, ast.Call) and re.fullmatch(pattern, ast.unparse(node.func).rpartition(".")[2])
    ]
