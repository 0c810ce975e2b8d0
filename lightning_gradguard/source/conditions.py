"""Whether a line runs only during one part of training."""

from __future__ import annotations

import ast
import re

from lightning_gradguard.source.frames import Frame, Stack
from lightning_gradguard.source.locate import syntax_of

_CLOCK = re.compile(r"epoch|step|iter", re.IGNORECASE)


def runs_for_a_while(stack: Stack) -> bool:
    """Whether a test of the epoch or the step against a limit leads to the line, in any of the frames."""
    return any(_compares_clock(test) for frame in stack for test in _conditions(frame))


def _conditions(frame: Frame) -> list[ast.expr]:
    """Those around the line, and those that return before it."""
    definition = syntax_of(frame.code)
    branches = [node for node in (ast.walk(definition) if definition else ()) if isinstance(node, ast.If)]
    return [
        node.test
        for node in branches
        if node.lineno <= frame.line and (frame.line <= (node.end_lineno or 0) or isinstance(node.body[-1], ast.Return))
    ]


def _compares_clock(test: ast.expr) -> bool:
    comparisons = [ast.unparse(node) for node in ast.walk(test) if isinstance(node, ast.Compare)]
    return any(_CLOCK.search(text) and "%" not in text for text in comparisons)
