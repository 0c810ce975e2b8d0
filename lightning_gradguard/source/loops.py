"""What the source of a plain training loop says of it."""

from __future__ import annotations

import ast
import dis
import inspect
import operator
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from lightning_gradguard.source.frames import Frame
from lightning_gradguard.source.locate import syntax_of
from lightning_gradguard.source.search import methods_of
from lightning_gradguard.source.syntax import call_at, called_name, enclosing, expression_at, nodes_of

RUNNING = "running code"
"""The attribute of a loop's class that has the code of the frames around the training."""
_EVALUATION = re.compile(
    r"(?<![a-z])(val|valid(at\w+)?|test(ing)?|eval(uat\w+)?|dev_?(loader|set|data|dl)\w*|held_?out)(?![a-z])", re.I
)
_FUSED = re.compile(r"(?<![a-z])(val|valid|test|eval)(?=(data)?(loader|set)|dl)", re.I)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class Loop(NamedTuple):
    """How often it runs, if its header says, and whether it has a ``break``."""

    count: int | None  # type: ignore[assignment]
    breaks: bool


class _Function:
    """Stands for code that has no function object, as that of a script."""

    def __init__(self, code: CodeType) -> None:
        self.__code__ = code

    def __call__(self) -> None: ...


def as_class(codes: Iterable[CodeType], model: type, running: Iterable[CodeType] = ()) -> type:
    """A class with this code and the model's as its methods, since that is what the searches take."""
    unique = {id(code): code for code in (*codes, *methods_of(model))}
    methods = {f"_{key}": _Function(code) for key, code in unique.items()}
    return type("Loop", (), {"__module__": "", RUNNING: tuple(running), **methods})


def names_evaluation(frame: Frame, with_function: bool) -> bool:
    """Whether the call's arguments, the loops around it or its function are named for validation or a test."""
    call = expression_at(frame)
    parts = [*getattr(call, "args", ()), *(loop.iter for loop in enclosing(frame, ast.For))]
    text = " ".join([*map(ast.unparse, parts), frame.code.co_name * with_function])
    return bool(_EVALUATION.search(text) or _FUSED.search(text))


def around(frame: Frame, variables: Mapping[str, Any]) -> list[Loop]:
    """The loops around a frame's line, innermost first."""
    return [
        Loop(_count(getattr(loop, "iter", None), variables), any(isinstance(x, ast.Break) for x in ast.walk(loop)))
        for loop in enclosing(frame, ast.For, ast.While)
    ]


def assignment_before(frame: Frame, name: str, owner: type) -> Frame | None:
    """The call whose result the frame's variable got last; for ``self.name``, the only one in the owner's methods."""
    if name.startswith("self."):
        found = [Frame(code, at) for code in methods_of(owner) for at in _stores(code, name[5:], attribute=True)]
        return found[0] if len(found) == 1 else None
    earlier = [Frame(frame.code, at) for at in _stores(frame.code, name, attribute=False) if at < frame.instruction]
    # Of the branches of an `if`, any may have run.
    return earlier[-1] if earlier and (len(earlier) == 1 or not enclosing(earlier[-1], ast.If)) else None


@lru_cache(maxsize=256)
def asks_for_locals(code: CodeType) -> bool:
    calls = nodes_of(code, ast.Call)
    return syntax_of(code) is None or any(ast.unparse(call) in ("locals()", "vars()") for call in calls)


def only_call_of(name: str, codes: Iterable[CodeType], model: type) -> Frame | None:
    """The call of a class by its name, if this code and the model's methods have just one. An override hides."""
    methods = {code.co_name: code for code in reversed(list(methods_of(model)))}
    for group in (codes, methods.values()):
        naming = {id(code): code for code in group if name in code.co_names}
        calls = [
            Frame(code, each.offset)
            for code in naming.values()
            for each in dis.get_instructions(code)
            if each.opname.startswith("CALL")
        ]
        found = [call for call in calls if _callee(call) == name]
        if found:
            return found[0] if len(found) == 1 else None
    return None


@lru_cache(maxsize=1024)
def _callee(frame: Frame) -> str:
    return called_name(call_at(frame))


@lru_cache(maxsize=256)
def _stores(code: CodeType, name: str, attribute: bool) -> list[int]:
    """The calls whose result is stored under a name."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    distance = 1 + attribute
    return [
        call.offset
        for call, store in zip(instructions, instructions[distance:], strict=False)
        if call.opname.startswith("CALL")
        and store.opname.startswith("STORE_")
        and (store.opname == "STORE_ATTR") == attribute
        and name == (store.argval[0] if isinstance(store.argval, tuple) else store.argval)
    ]


def _count(header: ast.expr | None, variables: Mapping[str, Any]) -> int | None:
    if not isinstance(header, ast.Call):
        return None
    name = called_name(header)
    if name in ("tqdm", "enumerate", "track") and header.args:
        return _count(header.args[0], variables)
    limits = [_value(each, variables) for each in header.args]
    if name not in ("range", "trange") or not all(type(each) is int for each in limits):
        return None
    return len(range(*limits)) or None


def _value(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """As far as that takes none of the user's code."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, variables), node.attr, None)
    if isinstance(node, ast.Subscript) and type(table := _value(node.value, variables)) is dict:
        return table.get(key) if type(key := _value(node.slice, variables)) is str else None
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left, right = _value(node.left, variables), _value(node.right, variables)
        return _OPERATORS[type(node.op)](left, right) if type(left) is type(right) is int else None
    return None
