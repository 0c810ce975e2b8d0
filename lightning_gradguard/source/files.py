"""Source files, each version read once and trusted only for code that they still compile to."""

from __future__ import annotations

import ast
import linecache
import os
import re
import tokenize
from collections.abc import Iterator
from functools import cached_property
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

_MAX_FILES = 256
_MAX_VERSIONS = 4
# Reading a file must not repeat Python's warnings about it, and their filters are shared by all threads.
_ESCAPE = re.compile(r"\\(.)")
_VALID_ESCAPES = "\\'\"abfnrtv01234567xNuU"
_BACKSLASH = "\x1a"
_INEXACT = "@py"
_snapshots: dict[str, list[SourceFile]] = {}
_originals: WeakKeyDictionary[CodeType, CodeType] = WeakKeyDictionary()


class SourceFile:
    """The text of a file or notebook cell at one moment."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.on_disk = os.path.isfile(name)
        self.stamp = _stamp(name)
        self.lines = _read(name) if self.on_disk else linecache.getlines(name)

    @cached_property
    def tree(self) -> ast.Module | None:
        return _parse("".join(self.lines))

    @cached_property
    def functions(self) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
        pending: list[ast.AST] = [self.tree] if self.tree else []
        for node in pending:  # no expression holds a `def`
            pending += (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr))
        return [node for node in pending if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]

    @cached_property
    def _compiled(self) -> dict[tuple[str, int], list[CodeType]]:
        found: dict[tuple[str, int], list[CodeType]] = {}
        if (tree := _parse("".join(self.lines))) is None:
            return found
        _replace_dubious_tests(tree)
        try:
            module = compile(tree, self.name, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            return found
        for code in _nested(module):
            found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
        return found

    def is_source_of(self, code: CodeType) -> bool:
        if not self.on_disk:
            return bool(self.lines)  # a cell gets a new name when it is edited
        candidates = self._compiled.get((code.co_name, code.co_firstlineno), [])
        names = [name for each in (code, *candidates) for name in each.co_names + each.co_varnames]
        if any(name.startswith(_INEXACT) for name in names):
            return bool(candidates)  # pytest rewrote its asserts, or we a test, so the bytecode cannot match
        return any(_fingerprint(candidate) == _fingerprint(code) for candidate in candidates)


def remember(name: str) -> list[SourceFile]:
    """Keep the file's present text, so that an edit during the run does not cost the excerpt.

    Returns:
        The known versions of the file, newest first.
    """
    versions = _snapshots.pop(name, [])
    if not versions or not versions[0].on_disk or versions[0].stamp != _stamp(name):
        versions = [SourceFile(name), *(version for version in versions if version.on_disk)]
        del versions[_MAX_VERSIONS - 1 : -1]
    if len(_snapshots) >= _MAX_FILES:
        del _snapshots[next(iter(_snapshots))]
    _snapshots[name] = versions
    return versions


def stands_in(code: CodeType, original: CodeType) -> None:
    """Note that some code was compiled from a part of the original's text."""
    _originals.update(dict.fromkeys(_nested(code), original))


def source_of(code: CodeType) -> SourceFile | None:
    """The text that ``code`` was compiled from, or None if it is gone. The newest such text has the latest comments."""
    code = _originals.get(code, code) if _originals else code
    return next((version for version in remember(code.co_filename) if version.is_source_of(code)), None)


def _stamp(name: str) -> tuple[int, int] | None:
    try:
        status = os.stat(name)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


def _read(name: str) -> list[str]:
    try:
        with tokenize.open(name) as file:
            return file.readlines()
    except (OSError, SyntaxError, UnicodeDecodeError):
        return []


def _parse(text: str) -> ast.Module | None:
    """The backslash of an invalid escape, as in a regular expression, is hidden from the parser."""
    hidden = _ESCAPE.sub(lambda escape: escape[0] if escape[1] in _VALID_ESCAPES else _BACKSLASH + escape[1], text)
    try:
        tree = ast.parse(hidden)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree) if hidden != text else ():
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = node.value.replace(_BACKSLASH, "\\")
        elif isinstance(node, ast.Constant) and isinstance(node.value, bytes):
            node.value = node.value.replace(_BACKSLASH.encode(), b"\\")
    return tree


def _replace_dubious_tests(tree: ast.Module) -> None:
    """The compiler warns of ``x is 1``, of ``assert (x, "why")`` and of a jump out of ``finally``."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple):
            node.test = ast.copy_location(ast.Name(_INEXACT, ast.Load()), node.test)
        elif isinstance(node, ast.Compare) and _tests_identity_of_literal(node):
            node.left = ast.copy_location(ast.Name(_INEXACT, ast.Load()), node.left)
            node.ops = [ast.Eq() for _ in node.ops]
        elif final := getattr(node, "finalbody", None):
            _replace_jumps(final)


def _replace_jumps(block: list[Any]) -> None:
    for index, node in enumerate(block):
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            name = ast.copy_location(ast.Name(_INEXACT, ast.Load()), node)
            # The value may hold functions of its own.
            parts = [name, *([node.value] if isinstance(node, ast.Return) and node.value else [])]
            block[index] = ast.copy_location(ast.Expr(ast.copy_location(ast.List(parts, ast.Load()), node)), node)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for field in ("body", "orelse", "handlers", "cases"):
                _replace_jumps(getattr(node, field, []))


def _tests_identity_of_literal(node: ast.Compare) -> bool:
    tests_identity = any(isinstance(test, ast.Is | ast.IsNot) for test in node.ops)
    return tests_identity and any(map(_is_literal, (node.left, *node.comparators)))


def _is_literal(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str | bytes | int | float | complex) and not isinstance(node.value, bool)
    return isinstance(node, ast.Tuple) or (isinstance(node, ast.UnaryOp) and _is_literal(node.operand))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _fingerprint(code: CodeType) -> tuple[object, ...]:
    constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
    positions = list(code.co_positions() if hasattr(code, "co_positions") else code.co_lines())
    return code.co_code, code.co_names, code.co_varnames, constants, positions
