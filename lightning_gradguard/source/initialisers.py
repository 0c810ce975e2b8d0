"""Finds the user's line that gives a weight its first values. It ran before GradGuard was there to see it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from types import CodeType

from lightning_gradguard.common import names
from lightning_gradguard.findings import Location
from lightning_gradguard.source.builders import builder_of
from lightning_gradguard.source.frames import origin_of
from lightning_gradguard.source.locate import locate_node
from lightning_gradguard.source.search import definition_of, functions_of
from lightning_gradguard.source.syntax import called_name, nodes_of

CONSTANT = "constant_?|zeros?_?|ones_?|fill_|full|(zeros|ones|full)_like|repeat|expand"
RANDOM = "(trunc_)?normal_?|uniform_?|randn?(_like)?|mul_|(xavier|kaiming|orthogonal).*"
_NOT_WEIGHTS = re.compile(r"bias|grad\b")


def initialiser_of(weight: str, classes: Mapping[str, type], calls: str, size: float) -> Location | None:
    """The likeliest of the ``calls`` to give weights of this size; failing that, the line that builds the layer."""
    parts = [part for part in weight.split(".") if part != "weight" and not part.isdigit()]
    found = []
    for owner in reversed(["", *names.lineage(weight)]):
        for code in _setting_up(classes[owner]) if owner in classes else ():
            for statement, call in _calls(code, calls):
                text = ast.unparse(statement)
                named = bool(parts) and bool(re.search(rf"\.{re.escape(parts[-1])}\b", text))
                is_about_weights = named or re.search(r"weight|init\.|\.data\b|param|\bp\.", text, re.IGNORECASE)
                # `self.head.weight` is another layer's.
                foreign = not named and re.search(r"self\.(?!weight)[\w.\[\]-]+\.weight", text)
                if is_about_weights and not foreign and not _NOT_WEIGHTS.search(text) and _may_give(call, size):
                    found.append((not named, locate_node(code, call)))
    best = min(found, key=lambda pair: pair[0], default=None)
    return best[1] if best else builder_of(weight, classes) or definition_of(weight, classes)


def _may_give(call: ast.Call, size: float) -> bool:
    """Unless its ``std`` or its constant is written out, and is another."""
    name = called_name(call)
    given = [each.value for each in call.keywords if each.arg in ("std", "val")]
    given += call.args[-1:] if name.startswith(("constant", "fill")) else []
    stated = [each.value for each in given if isinstance(each, ast.Constant)] + [0] * name.startswith("zero")
    return not any(abs(number - size) > abs(size) / 2 for number in stated if isinstance(number, int | float))


def _setting_up(kind: type) -> Iterator[CodeType]:
    own = (code for code in functions_of(kind) if origin_of(code.co_filename) == "user")
    return (code for code in own if not code.co_name.endswith(("forward", "_step")))


def _calls(code: CodeType, pattern: str) -> Iterator[tuple[ast.stmt, ast.Call]]:
    for statement in nodes_of(code, ast.Expr, ast.Assign, ast.AugAssign):
        for call in ast.walk(statement):
            if isinstance(call, ast.Call) and re.fullmatch(pattern, called_name(call)):
                yield statement, call
