"""Guesses from the source whether a plain Python value can have gone from one expression into another."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Set
from functools import lru_cache

from lightning_gradguard.source.frames import Frame, Stack
from lightning_gradguard.source.syntax import expression_at, nodes_of

_RETURNED = "<returned>"
_COLLECTING = frozenset({"append", "extend", "insert", "add", "update", "appendleft"})


def may_flow(source: Stack, destination: Stack, spent: frozenset[Frame]) -> bool:
    """Whether the result of the innermost expression of ``source`` may be read by that of ``destination``.

    Args:
        source: Where the value is made.
        destination: Where it may be read.
        spent: Expressions that are known not to hand it on.
    """
    shared = 0
    while shared < min(len(source), len(destination)) - 1 and source[-1 - shared] == destination[-1 - shared]:
        shared += 1
    inner, reader = source[: len(source) - shared], destination[: len(destination) - shared]
    codes = {frame.code for frame in (*inner, *reader)}
    nodes = (_expression(frame) for frame in spent.difference(inner, reader) if frame.code in codes)
    closed = frozenset(node for node in nodes if node is not None)
    # Where Python gives no columns, a statement is one node. It is spent only if that happens after the value is made.
    closed -= {_expression(frame) for frame in inner if not _is_spent_later(frame, spent.difference(inner, reader))}
    for frame in inner:
        tainted = _tainted_by(frame, closed)
        attributes = {name for name in tainted if "." in name}
        if any(_reads(_expression(other), attributes, closed) for other in reader):
            return True
        if frame is inner[-1] and reader and frame.code is reader[-1].code:
            origin, target = _expression(frame), _expression(reader[-1])
            return _reads(target, tainted, closed) or _holds(target, origin, closed)
        if _RETURNED not in tainted and not frame.code.co_name.startswith("<"):
            return False
        if frame.code.co_name.startswith("<") and reader and _reads(_expression(reader[-1]), tainted, closed):
            return True
    return False


def _is_spent_later(frame: Frame, spent: frozenset[Frame]) -> bool:
    later = (other for other in spent if other.code is frame.code and other.instruction > frame.instruction)
    return any(_expression(other) is _expression(frame) for other in later)


@lru_cache(maxsize=2048)
def _expression(frame: Frame) -> ast.AST | None:
    return expression_at(frame)


@lru_cache(maxsize=256)
def _tainted_by(frame: Frame, closed: frozenset[ast.AST]) -> frozenset[str]:
    """The names in the frame's function that may hold what the frame computed."""
    origin = _expression(frame)
    transfers = [
        transfer for node in nodes_of(frame.code, ast.AST) if node not in closed and (transfer := _transfer(node))
    ]
    tainted: set[str] = set()
    while True:
        count = len(tainted)
        for node, value, targets in transfers:
            if node is origin or _reads(value, tainted, closed) or _holds(value, origin, closed):
                tainted |= targets
        if len(tainted) == count:
            return frozenset(tainted)


def _transfer(node: ast.AST) -> tuple[ast.AST, ast.AST, set[str]] | None:
    """A node that moves a value: the node, what it reads, and the names that it writes."""
    if isinstance(node, ast.Assign):
        return node, node.value, {name for target in node.targets for name in _written(target)}
    if isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value is not None:
        return node, node.value, _written(node.target)
    if isinstance(node, ast.For | ast.comprehension):
        return node, node.iter, _written(node.target)
    if isinstance(node, ast.Return | ast.Yield) and node.value is not None:
        return node, node.value, {_RETURNED}
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        collects = isinstance(call.func, ast.Attribute) and call.func.attr in _COLLECTING
        return (node, call, _written(call.func.value)) if collects else None  # type: ignore[attr-defined]
    return None


def _written(target: ast.AST) -> set[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return {name for element in target.elts for name in _written(element)}
    if isinstance(target, ast.Subscript | ast.Starred):
        return _written(target.value)
    return {_name(target)} - {""}


def _reads(expression: ast.AST | None, names: Set[str], closed: Set[ast.AST]) -> bool:
    return bool(names) and any(_name(node) in names for node in _walk(expression, closed))


def _holds(expression: ast.AST | None, part: ast.AST | None, closed: Set[ast.AST]) -> bool:
    return any(node is part for node in _walk(expression, closed))


def _walk(node: ast.AST | None, closed: Set[ast.AST]) -> Iterator[ast.AST]:
    if node is not None and node not in closed:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk(child, closed)


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
