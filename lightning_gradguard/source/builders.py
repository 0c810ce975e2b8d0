"""Finds the user's line that builds a layer of a library."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from types import CodeType

from lightning_gradguard.common import names
from lightning_gradguard.findings import Location
from lightning_gradguard.source.frames import Stack, origin_of, user_frame
from lightning_gradguard.source.locate import locate_node
from lightning_gradguard.source.search import assigned_value, methods_of
from lightning_gradguard.source.syntax import called_name, expression_at, nodes_of


def library_module(name: str, classes: Mapping[str, type]) -> str | None:
    """The outermost module of a library around a name, with none of the user's own in between."""
    outermost = None
    for module in reversed(["", *names.lineage(name)]):
        kind = classes.get(module, object)
        origins = {origin_of(code.co_filename) for code in methods_of(kind)}
        if "library" in origins:
            outermost = module
        if "user" in origins:
            break
    return outermost


def builder_of(name: str, classes: Mapping[str, type]) -> Location | None:
    """The call of the class or factory that gave the library's module around a name."""
    module = library_module(name, classes)
    if not module:
        return None
    for target in reversed(list(names.lineage(module))):
        for code, value in _assigned(target, classes):
            calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
            named = [call for call in calls if called_name(call) == classes[module].__name__]
            if named or (calls and target == module):
                return locate_node(code, (named or calls)[0])
    return None


def arguments_given(stack: Stack) -> int | None:
    """How many arguments the user's code gives a library's layer; None if it calls a method or a function by name."""
    own = user_frame(stack)
    if own is None:
        return None
    call = expression_at(own)
    calls = [node for node in (ast.walk(call) if call else ()) if isinstance(node, ast.Call)]
    calls = calls[:1] if isinstance(call, ast.Call) else calls
    inside = {frame.code.co_name for frame in stack[: stack.index(own)]} - {"forward"}
    if not calls or any(called_name(each) in inside for each in calls):
        return None
    # `*` and `**` stand for several.
    unpacked = any(isinstance(each, ast.Starred) for each in calls[0].args) or not all(k.arg for k in calls[0].keywords)
    return len(calls[0].args) + len(calls[0].keywords) + unpacked


def _assigned(target: str, classes: Mapping[str, type]) -> Iterator[tuple[CodeType, ast.expr]]:
    """What the user's methods assign to a module, directly or through a local variable."""
    for owner, attribute in reversed(names.owners(target)):
        for code in methods_of(classes.get(owner, object)):
            nodes = nodes_of(code, ast.AST) if origin_of(code.co_filename) == "user" else []
            for value in filter(None, (assigned_value(node, attribute) for node in nodes)):
                yield code, value
                for node in nodes if isinstance(value, ast.Name) else ():
                    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(value):
                        yield code, node.value
