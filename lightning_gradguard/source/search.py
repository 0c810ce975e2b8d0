"""Finds a class's methods, and the statements that no trace can see: assignments, loops and ``with`` blocks."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType

from lightning_gradguard.common import names
from lightning_gradguard.findings import Location
from lightning_gradguard.source.frames import Frame, Stack, origin_of
from lightning_gradguard.source.locate import code_of, locate_node, syntax_of
from lightning_gradguard.source.syntax import enclosing, nodes_of, statement_at

_GRAD_MODE = re.compile(r"\b(no_grad|inference_mode|set_grad_enabled)\b")
_REGISTERING = re.compile(r"(\w+\.)*(Parameter|ModuleList|ModuleDict|ParameterList|ParameterDict|Sequential)")
_ZERO = re.compile(r"0|0\.0|.*zeros.*|.*tensor\(0(\.0)?[,)].*")
_BY_NAME = ("register_parameter", "add_module", "register_module", "setattr")


def methods_of(kind: type) -> Iterator[CodeType]:
    """The methods of a class and its bases, outside the frameworks."""
    for base in kind.__mro__:
        # A library may add methods to torch's own classes.
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        for name, member in () if file and origin_of(file) == "framework" else vars(base).items():
            # From Python 3.14 on, a class keeps its annotations as a function.
            is_method = callable(member) and not isinstance(member, type) and name != "__annotate_func__"
            code = code_of(member) if is_method else None
            if code is not None and origin_of(code.co_filename) != "framework":
                yield code


def functions_of(kind: type) -> Iterator[CodeType]:
    """Those, and the user's own functions that they name."""
    for code in methods_of(kind):
        yield code
        method = inspect.getattr_static(kind, code.co_name, None)
        namespace = getattr(inspect.unwrap(method), "__globals__", {}) if callable(method) else {}
        named = map(namespace.get, code.co_names)
        codes = (code_of(each) for each in named if inspect.isfunction(each))
        yield from (each for each in codes if each is not None and origin_of(each.co_filename) == "user")


def assignments(kind: type, attribute: str, unregistered: bool = False) -> list[Location]:
    """Where the methods of a class give ``self.<attribute>`` a value other than None.

    Args:
        kind: The class.
        attribute: A name or dotted path.
        unregistered: Leave out the assignments that would register what they assign.
    """
    found = []
    for code in methods_of(kind):
        here = set()
        for node in nodes_of(code, ast.Assign, ast.AnnAssign, ast.Call):
            value = assigned_value(node, attribute)
            if value is None or (isinstance(value, ast.Constant) and value.value is None):
                continue
            if not (unregistered and isinstance(value, ast.Call) and _REGISTERING.fullmatch(ast.unparse(value.func))):
                assert isinstance(node, ast.stmt | ast.expr)
                here.add(locate_node(code, node))
        found += sorted(here, key=lambda location: location.line)
    # A subclass comes before its bases: its assignment replaces theirs.
    return sorted(dict.fromkeys(found), key=lambda location: not location.function.endswith("__init__"))


def definition_of(name: str, classes: Mapping[str, type], unregistered: bool = False) -> Location | None:
    """The assignment of a module or tensor; failing that, of the nearest container around it."""
    for target in reversed(list(names.lineage(name))):
        for owner, attribute in reversed(names.owners(target)):
            if owner in classes and (found := assignments(classes[owner], attribute, unregistered)):
                return found[0]
    return None


def reassignment_of(name: str, classes: Mapping[str, type]) -> Location | None:
    """Where the user's code assigns a module again, after ``__init__`` has assigned it and handed it on."""
    owner, _, attribute = name.rpartition(".")
    found = assignments(classes.get(owner, object), attribute)
    again = len(found) > 1 and found[0].function.endswith("__init__") and not found[-1].function.endswith("__init__")
    if not again or origin_of(found[-1].file) != "user":
        return None
    bodies = (syntax_of(code) for code in methods_of(classes[owner]) if code.co_name == "__init__")
    handing = re.compile(rf"(= |[(\[=]|, )self\.{re.escape(attribute)}([,)\]]|$)", re.MULTILINE)
    return found[-1] if any(body and handing.search(ast.unparse(body)) for body in bodies) else None


def grad_mode_switch(stack: Stack) -> Location | None:
    """The innermost ``with`` block or decorator around a stack that turns gradients off."""
    for frame in stack:
        definition = syntax_of(frame.code)
        if definition is None:
            continue
        blocks = enclosing(frame, ast.With)
        for switch in [item.context_expr for block in blocks for item in block.items] + definition.decorator_list:
            if _GRAD_MODE.search(ast.unparse(switch)) and not ast.unparse(switch).endswith("set_grad_enabled(True)"):
                return locate_node(frame.code, switch)
    return None


def loop_over(stack: Stack, attribute: str) -> Location | None:
    """The innermost loop around a stack that iterates over an attribute, or indexes it."""
    mention = re.compile(rf"\.{re.escape(attribute)}\b")
    for frame in stack:
        for loop in enclosing(frame, ast.For, ast.ListComp, ast.GeneratorExp, ast.DictComp):
            header = loop.iter if isinstance(loop, ast.For) else loop.generators[0].iter  # type: ignore[attr-defined]
            if mention.search(ast.unparse(loop)):
                return locate_node(frame.code, header)
    return None


def starts_a_sum(frame: Frame) -> bool:
    """Whether the zero that the frame adds to is that of ``sum()``, or the first value of the variable it assigns."""
    statement = statement_at(frame)
    if statement is None or re.search(r"(?<![.\w])sum\(", ast.unparse(statement)):
        return True
    targets = [statement.target] if isinstance(statement, ast.AugAssign) else getattr(statement, "targets", [])
    assignments = nodes_of(frame.code, ast.Assign)
    zeroed = {ast.unparse(t) for node in assignments if _ZERO.fullmatch(ast.unparse(node.value)) for t in node.targets}
    return any(ast.unparse(target) in zeroed for target in targets)


def assigned_value(node: ast.AST, attribute: str) -> ast.expr | None:
    """What a node gives ``self.<attribute>``, if anything."""
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        for target in targets:
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            paths = [re.sub(r"""\[['"]?(\w+)['"]?\]""", r".\1", ast.unparse(part)) for part in parts]
            if (path := f"self.{attribute}") in paths:
                values = node.value.elts if isinstance(node.value, ast.Tuple) else []
                return values[paths.index(path)] if len(values) == len(paths) else node.value
    if isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("self.") in _BY_NAME and len(node.args) > 1:
        name = node.args[-2]
        return node.args[-1] if isinstance(name, ast.Constant) and name.value == attribute else None
    return None
