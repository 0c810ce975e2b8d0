"""Turns frames, functions and syntax nodes into locations with excerpts."""

from __future__ import annotations

import ast
import inspect
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any, cast

from lightning_gradguard.findings import Location
from lightning_gradguard.source.files import source_of
from lightning_gradguard.source.frames import Frame, Stack

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


def locate_frame(frame: Frame) -> Location:
    """The expression that the frame was evaluating."""
    if hasattr(frame.code, "co_positions"):
        line, last_line, start, end = next(islice(frame.code.co_positions(), frame.instruction // 2, None))
        if line is not None and start is not None:
            return _location(frame.code, line, start, end if last_line == line else None)
    return _location(frame.code, frame.line)


def locate_stack(stack: Stack) -> Location | None:
    """The innermost expression of a stack."""
    return locate_frame(stack[0]) if stack else None


def locate_node(code: CodeType, node: ast.expr | ast.stmt) -> Location:
    """A syntax node inside the function ``code``."""
    return _location(
        code, node.lineno, node.col_offset, node.end_col_offset if node.end_lineno == node.lineno else None
    )


def locate_function(function: object) -> Location | None:
    """The ``def`` line of a function, below any decorators."""
    code = code_of(function)
    if code is None:
        return None
    definition = syntax_of(code)
    return _location(code, definition.lineno if definition else code.co_firstlineno)


def code_of(function: object) -> CodeType | None:
    """The code that the user wrote for a function or method, inside any wrappers."""
    function = getattr(function, "__func__", function)
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    return code if isinstance(code, CodeType) else None


def syntax_of(code: CodeType) -> FunctionNode | None:
    """The syntax tree of a function; for a lambda or comprehension, that of the function around it.

    A script or a notebook's cell counts as a function, without the functions and classes that it defines.
    """
    return _syntax_of(code, code.co_filename)


# Code objects compare equal across files, so the file is part of the key.
@lru_cache(maxsize=512)
def _syntax_of(code: CodeType, file: str) -> FunctionNode | None:
    source = source_of(code)
    if source is None or source.tree is None:
        return None
    if is_script(code):
        script: Any = ast.parse("def script(): pass").body[0]
        script.body = [node for node in source.tree.body if not isinstance(node, FunctionNode | ast.ClassDef)]
        return cast(FunctionNode, script)
    around = [node for node in source.functions if _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)]
    return max(around, key=_first_line, default=None)


def is_script(code: CodeType) -> bool:
    return code.co_name.startswith(("<module>", "<cell"))


def _first_line(function: FunctionNode) -> int:
    return min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])


def _qualified_name(code: CodeType) -> str:
    """Python 3.10 does not record it."""
    source = source_of(code)
    nodes = ast.walk(source.tree) if source is not None and source.tree is not None else ()
    scopes = [node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)]
    around = [scope for scope in scopes if scope.lineno < code.co_firstlineno <= (scope.end_lineno or 0)]
    parts = [scope.name + ".<locals>" * (not isinstance(scope, ast.ClassDef)) for scope in around]
    return ".".join([*parts, code.co_name])


def _short_name(code: CodeType) -> str:
    """From the innermost class on: the function in which a class is defined says nothing about its method."""
    parts = (getattr(code, "co_qualname", "") or _qualified_name(code)).split(".<locals>.")
    start = max((index for index, part in enumerate(parts) if "." in part), default=0)
    return ".".join(parts[start:])


def _location(code: CodeType, line: int, start: int | None = None, end: int | None = None) -> Location:
    function = _short_name(code)
    source = source_of(code)
    if source is None or not 0 < line <= len(source.lines):
        return Location(code.co_filename, line, function)
    text = source.lines[line - 1].rstrip()
    indent = len(text) - len(text.lstrip())
    span = None
    if start is not None:
        # Python counts columns in UTF-8 bytes.
        first, last = (len(text.encode()[:column].decode(errors="ignore")) for column in (start, end))
        span = (max(0, first - indent), last - indent)
    return Location(code.co_filename, line, function, text[indent:], span)
