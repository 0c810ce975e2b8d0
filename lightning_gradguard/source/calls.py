"""Finds calls and statements in the methods of a class, by their names and text."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from types import CodeType

from lightning_gradguard.findings import Location
from lightning_gradguard.source.files import source_of
from lightning_gradguard.source.frames import origin_of
from lightning_gradguard.source.locate import locate_node
from lightning_gradguard.source.search import methods_of
from lightning_gradguard.source.syntax import Node, called_name, nodes_of

_RATE = re.compile(r"\b(lr|learning_rate|step_size)\b")
_FREEZES = re.compile(r"\.requires_grad = (?!True$)|\.requires_grad_\((?!(True)?\))|\.freeze\(\)")
_UPDATES = re.compile(r"^(?![^\s(]*\.grad\b)\S+( [-+]= |\.(add|sub|copy)_\(|\.data = ).*\.grad\b")
_LOADER = re.compile(r"(Loader|(?<!train_data)loader)\(")
_NOT_FOR_TRAINING = re.compile(r"(?<![a-z])(val|valid\w*|test|eval|held|dev)(?![a-z])", re.IGNORECASE)
_NON_FINITE = re.compile(
    r"(\{'loss': )?(?P<tensor>\w+\.\w*tensor\()?(float\('(nan|inf)'\)|(\w+\.)?(nan|inf))((, .*)?\))?\}?",
    re.IGNORECASE,
)


def nodes_in(kind: type, wanted: type[Node]) -> list[tuple[CodeType, Node]]:
    return [(code, node) for code in methods_of(kind) for node in nodes_of(code, wanted)]


def calls_in(kind: type, pattern: str) -> list[Location]:
    """Where the methods of a class call something whose name matches the pattern."""
    calls = nodes_in(kind, ast.Call)
    return [locate_node(code, call) for code, call in calls if re.fullmatch(pattern, called_name(call))]


def freezes_in(kind: type) -> list[Location]:
    """Where the methods of a class may switch off ``requires_grad``."""
    statements = [*nodes_in(kind, ast.Assign), *nodes_in(kind, ast.Expr)]
    return [locate_node(code, node) for code, node in statements if _FREEZES.search(ast.unparse(node))]


def statements_in(kind: type, pattern: re.Pattern[str]) -> list[Location]:
    """The simple statements in the methods of a class whose text has the pattern."""
    simple = (each for each in nodes_in(kind, ast.stmt) if not hasattr(each[1], "body"))
    return [locate_node(code, node) for code, node in simple if pattern.search(ast.unparse(node))]


def loader_line(kinds: Sequence[type]) -> Location | None:
    """Where a ``train_dataloader`` method makes its loader, or else the one call in the first class's file that may."""
    found = (each for kind in kinds for each in statements_in(kind, _LOADER))
    if (in_method := next((each for each in found if each.function.endswith("train_dataloader")), None)) is not None:
        return in_method
    code = next((code for code in methods_of(kinds[0]) if origin_of(code.co_filename) == "user"), None)
    source = code and source_of(code)
    if code is None or source is None or source.tree is None:
        return None
    calls = [
        node
        for node in ast.walk(source.tree)
        if isinstance(node, ast.Call) and _LOADER.search(f"{ast.unparse(node.func)}(")
    ]
    statements = {call: source.lines[call.lineno - 1] + ast.unparse(call) for call in calls}
    calls = [call for call, text in statements.items() if not _NOT_FOR_TRAINING.search(text)]
    if len(calls) != 1:
        return None
    around = [
        node for node in ast.walk(source.tree) if isinstance(node, ast.FunctionDef) and calls[0] in ast.walk(node)
    ]
    return replace(locate_node(code, calls[0]), function=around[-1].name if around else "<module>")


def generator_line(kind: type) -> Location | None:
    """Where the methods of a class make or seed a random generator."""
    return next(iter(calls_in(kind, "default_rng|RandomState|Random|Generator|(manual_)?seed")), None)


def non_finite_return(kind: type, method: str, tensor: bool) -> Location | None:
    """Where a method returns a NaN or an Inf that is written out, not computed: as a tensor, or else a number."""
    for code, node in nodes_in(kind, ast.Return):
        written = _NON_FINITE.fullmatch(ast.unparse(node.value)) if code.co_name == method and node.value else None
        if written and bool(written["tensor"]) == tensor:
            return locate_node(code, node)
    return None


def overrides(kind: type, method: str) -> bool:
    return any(code.co_name == method for code in methods_of(kind))


def sets_rate(kind: type) -> bool:
    """Whether a method of the class writes a learning rate by hand."""
    return any(ast.unparse(node.targets[0]).endswith("['lr']") for _, node in nodes_in(kind, ast.Assign))


def updates_by_hand(kind: type) -> list[Location]:
    """Where the methods of a class change a tensor by a multiple of a gradient."""
    statements = [*nodes_in(kind, ast.AugAssign), *nodes_in(kind, ast.Expr), *nodes_in(kind, ast.Assign)]
    return [locate_node(code, node) for code, node in statements if _UPDATES.search(ast.unparse(node))]


def last_use_of_rate(code: CodeType) -> Location | None:
    """The last statement of a function that computes with a learning rate; in an optimizer, that is the update."""
    nodes = nodes_of(code, ast.stmt)
    statements = [node for node in nodes if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign)]
    uses = [
        each
        for each in statements
        if isinstance(each.value, ast.Call | ast.BinOp) and _RATE.search(ast.unparse(each.value))
    ]
    return locate_node(code, max(uses, key=lambda each: each.lineno)) if uses else None
