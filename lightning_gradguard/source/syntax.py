"""The syntax nodes of a function, and those that a frame was evaluating."""

from __future__ import annotations

import ast
from itertools import islice
from types import CodeType
from typing import TypeVar

from lightning_gradguard.source.frames import Frame
from lightning_gradguard.source.locate import syntax_of

Node = TypeVar("Node", bound=ast.AST)


def nodes_of(code: CodeType, *kinds: type[Node]) -> list[Node]:
    """The nodes of some kinds in a function, outermost first; none if its source is gone."""
    definition = syntax_of(code)
    return [node for node in ast.walk(definition) if isinstance(node, kinds)] if definition else []


def enclosing(frame: Frame, *kinds: type[Node]) -> list[Node]:
    """The nodes of some kinds around the frame's line, innermost first."""
    nodes, line = reversed(nodes_of(frame.code, *kinds)), frame.line
    return [node for node in nodes if getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0)]


def statement_at(frame: Frame) -> ast.stmt | None:
    return next(iter(enclosing(frame, ast.stmt)), None)


def expression_at(frame: Frame) -> ast.AST | None:
    """What the frame was evaluating; its whole statement where Python gives no columns."""
    if hasattr(frame.code, "co_positions") and (nodes := nodes_of(frame.code, ast.expr)):
        position = next(islice(frame.code.co_positions(), frame.instruction // 2, None))
        for node in nodes:
            if (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) == position:
                return node if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else statement_at(frame)
    return statement_at(frame)


def text_at(frame: Frame) -> str:
    node = expression_at(frame)
    return "" if node is None else ast.unparse(node)


def call_at(frame: Frame) -> ast.Call | None:
    """The call that a frame was making, unless its line has several and Python gives no columns."""
    node = expression_at(frame)
    calls = [node] if isinstance(node, ast.expr) or node is None else ast.walk(node)
    found = [each for each in calls if isinstance(each, ast.Call)]
    return found[0] if len(found) == 1 else None


def called_name(call: ast.Call | None) -> str:
    """``Adam`` for ``torch.optim.Adam(...)``."""
    return ast.unparse(call.func).rpartition(".")[2] if call else ""
