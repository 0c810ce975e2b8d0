"""Takes from a loop's body the statements that lead from a call of the model to the backward pass."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from lightning_gradguard.source.files import stands_in
from lightning_gradguard.source.locate import syntax_of

_BLOCKS = ("body", "orelse", "finalbody")
_DEFINITIONS = ast.FunctionDef | ast.ClassDef


class Slice(NamedTuple):
    """``values`` are those that ``run`` starts from."""

    run: Callable[[], None]
    values: list[Any]


def slice_of(
    code: CodeType, first: int, last: int, variables: Mapping[str, Any], namespace: dict[str, Any]
) -> Slice | None:
    """A function that runs the statement at the last line, after the assignments since the first that it depends on.

    It has variables of its own, and its lines are those of ``code``. None if a value that it needs has been replaced.
    """
    definition = syntax_of(code)
    block = _between(definition.body, first, last) if definition and first <= last else []
    if not block:
        return None
    needed: set[str] = set()
    body = _needed(copy.deepcopy(block), last, needed)
    if not needed.isdisjoint(_names(block, ast.Store)) or _fills_a_needed_object(block, body, last):
        return None
    if "next" in needed:  # the run would lose that batch
        return None
    given = {name: variables[name] for name in sorted(needed) if name in variables}
    module: Any = ast.parse(f"def function({', '.join(given)}): pass")
    function = ast.increment_lineno(module, code.co_firstlineno - 1).body[0]
    function.name, function.body, function.end_lineno = code.co_name, body, block[-1].end_lineno
    made = next(each for each in compile(module, code.co_filename, "exec").co_consts if isinstance(each, CodeType))
    if hasattr(code, "co_qualname"):
        made = made.replace(co_qualname=code.co_qualname)
    stands_in(made, code)
    return Slice(lambda: FunctionType(made, namespace)(**given), list(given.values()))


def _between(block: Sequence[ast.stmt], first: int, last: int) -> list[ast.stmt]:
    """The statements from one line to the other, in the innermost block that has both."""
    chosen = [each for each in block if each.lineno <= last and first <= (each.end_lineno or 0)]
    for inner in (getattr(chosen[0], name, ()) for name in _BLOCKS) if len(chosen) == 1 else ():
        if inner and inner[0].lineno <= first and last <= inner[-1].end_lineno:
            return _between(inner, first, last)
    return chosen


def _needed(block: Sequence[ast.stmt], last: int, needed: set[str]) -> list[ast.stmt]:
    """Walks backwards. ``needed`` has the names that must have a value before the statements so far."""
    kept: list[ast.stmt] = []
    for statement in reversed([each for each in block if each.lineno <= last and not isinstance(each, _DEFINITIONS)]):
        if hasattr(statement, "body"):
            wanted = _reduce_compound(statement, last, needed)
        elif wanted := last <= (statement.end_lineno or 0) or _feeds(statement, needed):
            if not isinstance(statement, ast.AugAssign):
                needed -= _names([statement], ast.Store)
            needed |= _names([statement], ast.Load)
        kept += [statement] * wanted
    return kept[::-1]


def _reduce_compound(statement: Any, last: int, needed: set[str]) -> bool:
    """Says whether anything in it is needed."""
    branches = {name: set(needed) for name in _BLOCKS if hasattr(statement, name)}
    blocks = {name: _needed(getattr(statement, name), last, names) for name, names in branches.items()}
    if not any(blocks.values()):
        return False
    for name, block in blocks.items():
        setattr(statement, name, block or [ast.copy_location(ast.Pass(), statement)])
    for handler in getattr(statement, "handlers", ()):
        handler.body = [ast.copy_location(ast.Raise(), handler)]
    header = [each for each in ast.iter_child_nodes(statement) if not isinstance(each, ast.stmt)]
    before = branches["body"] | branches["orelse"] if isinstance(statement, ast.If) else branches["body"]
    needed.clear()
    needed |= (before - _names(header, ast.Store)) | _names(header, ast.Load)
    return True


def _feeds(statement: ast.stmt, needed: set[str]) -> bool:
    """Whether it assigns a needed name, and no attribute or item."""
    stores = [node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]
    if any(isinstance(node, ast.Attribute | ast.Subscript) for node in stores):
        return False
    return not needed.isdisjoint(_names([statement], ast.Store))


def _fills_a_needed_object(block: Sequence[ast.stmt], body: Sequence[ast.stmt], last: int) -> bool:
    """Whether a statement that is left out, such as ``terms.append(loss)``, has a part in the result."""
    used = _names(body, ast.Load)
    for node in (each for statement in block for each in ast.walk(statement)):
        stored = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        filled = isinstance(node, ast.Attribute) and node.attr in ("append", "extend", "update")
        if (stored or filled) and getattr(node, "lineno", last) < last and ast.unparse(node.value) in used:  # type: ignore[attr-defined]
            return True
    return False


def _names(nodes: Sequence[ast.AST], context: type) -> set[str]:
    """Those of comprehensions are their own."""
    every = [each for node in nodes for each in ast.walk(node)]
    targets = (each.target for each in every if isinstance(each, ast.comprehension))
    inner = {each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)}
    return {each.id for each in every if isinstance(each, ast.Name) and isinstance(each.ctx, context)} - inner
