"""Finds where a name is logged, and whether its value comes from the model."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator
from types import CodeType

from lightning_gradguard.findings import Location
from lightning_gradguard.source.calls import nodes_in
from lightning_gradguard.source.locate import locate_node
from lightning_gradguard.source.syntax import called_name

_ADDED_BY_LIGHTNING = re.compile(r"(_step|_epoch)?(/dataloader_idx_\d+)?$")
_Variable = tuple[CodeType | None, str]
"""A local name with its function, or an attribute of ``self``."""


def logging_line(kind: type, name: str) -> Location | None:
    """The call of ``log`` or ``log_dict`` that spells out the name."""
    return next((locate_node(code, call) for code, call, _, spelt in _logged(kind, name) if spelt), None)


def logged_from_outputs(kind: type, name: str, layers: Collection[str]) -> Location | None:
    """The call that logs the name, if its value may come from a call of the model or of these attributes."""
    tainted = _tainted(kind, {(None, layer) for layer in (*layers, "", "forward")})
    found = sorted(_logged(kind, name), key=lambda each: not each[3])
    found = [each for each in found if each[3] == found[0][3]]
    return next((locate_node(code, call) for code, call, value, _ in found if _reads(code, value) & tainted), None)


def _logged(kind: type, name: str) -> Iterator[tuple[CodeType, ast.Call, ast.expr, bool]]:
    """Each call that may log the name, with the value, and whether the name stands there."""
    wanted = (name, _ADDED_BY_LIGHTNING.sub("", name))
    for code, call in nodes_in(kind, ast.Call):
        method, given = called_name(call), [*call.args, *(each.value for each in call.keywords)]
        pairs: list[tuple[ast.expr | None, ast.expr]] = []
        if method == "log" and len(given) > 1:
            pairs = [(given[0], given[1])]
        elif method == "log_dict" and given:
            pairs = (
                list(zip(given[0].keys, given[0].values, strict=True))
                if isinstance(given[0], ast.Dict)
                else [(None, given[0])]
            )
        for key, value in pairs:
            parts = key.values if isinstance(key, ast.JoinedStr) else [key]
            texts = [re.escape(str(part.value)) if isinstance(part, ast.Constant) else ".*" for part in parts]
            if any(re.fullmatch("".join(texts), each) for each in wanted):
                yield code, call, value, set(texts) != {".*"}


def _tainted(kind: type, seeds: set[_Variable]) -> set[_Variable]:
    """All that may take its value from the seeds, in any order of the statements."""
    flows = [flow for code, node in nodes_in(kind, ast.AST) for flow in _flows(code, node)]
    tainted = set(seeds)
    while fresh := {each for targets, sources in flows if sources & tainted for each in targets} - tainted:
        tainted |= fresh
    return tainted


def _flows(code: CodeType, node: ast.AST) -> Iterator[tuple[set[_Variable], set[_Variable]]]:
    if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = [(target, node.value) for target in targets]
        if isinstance(targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
            parts = list(zip(targets[0].elts, node.value.elts, strict=False))
        yield from ((_reads(code, target), _reads(code, value)) for target, value in parts)
    elif isinstance(node, ast.For | ast.comprehension):
        yield _reads(code, node.target), _reads(code, node.iter)
    elif isinstance(node, ast.Return) and node.value:
        yield {(None, code.co_name)}, _reads(code, node.value)
    elif isinstance(node, ast.Call) and not re.fullmatch(
        r"(torch|F|np|nn)\..*|\w+|self\.log\w*", ast.unparse(node.func)
    ):
        # A list or a metric keeps what it is given; a method's parameters get it.
        given = {each for argument in (*node.args, *node.keywords) for each in _reads(code, argument)}
        yield _reads(code, node.func), given
    elif isinstance(node, ast.arg) and not code.co_name.endswith("_step") and node.arg != "self":
        yield {(code, node.arg)}, {(None, code.co_name)}


def _reads(code: CodeType, node: ast.AST) -> set[_Variable]:
    found: set[_Variable] = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Attribute) and ast.unparse(each.value) == "self":
            found.add((None, each.attr))
        elif isinstance(each, ast.Call) and ast.unparse(each.func) == "self":
            found.add((None, ""))
        elif isinstance(each, ast.Name) and each.id != "self":
            found.add((code, each.id))
    return found
