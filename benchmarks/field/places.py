"""Finds the statements of a model's source at which a fault can be planted, and rewrites them."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from architectures import Task
from torch import Tensor, nn


class Place(NamedTuple):
    """A statement `variable = layer(...)` or `variable, ... = layer(...)` in the method of a module."""

    kind: type
    method: str
    first: int
    last: int
    variable: str

    @property
    def function(self) -> Any:
        return inspect.unwrap(getattr(self.kind, self.method))


def places_in(task: Task) -> list[Place]:
    """Every such statement that runs in a training step and assigns a tensor with a gradient."""
    found: dict[Place, None] = {}

    def note(layer: nn.Module, inputs: object, output: Any) -> None:
        frame = sys._getframe(1)
        while frame.f_back and not Path(frame.f_code.co_filename).parent.match("transformers/models/*"):
            frame = frame.f_back
        at = inspect.getframeinfo(frame, context=0).positions
        owner = frame.f_locals.get("self")
        if at is None or not isinstance(owner, nn.Module) or not hasattr(owner, frame.f_code.co_name):
            return
        statement = _assigned_calls(frame.f_code.co_filename).get(tuple(at))
        if statement is None:
            return
        target = statement.targets[0]
        if isinstance(target, ast.Tuple):
            target, output = target.elts[0], output[0]
        if isinstance(target, ast.Name) and isinstance(output, Tensor) and output.requires_grad:
            lines = statement.lineno, statement.end_lineno or statement.lineno
            found[Place(type(owner), frame.f_code.co_name, *lines, target.id)] = None

    for layer in list(task.model.modules())[1:]:
        layer.register_forward_hook(note)
    task.training_step(next(iter(task.train_dataloader())), 0)
    return list(found)


@contextmanager
def rewritten(place: Place, edit: Callable[[list[str], str], list[str]], copy: Path) -> Iterator[None]:
    """Make the method run from an edited copy of its file. `edit` gets the statement's lines and their indentation."""
    original = place.function.__code__
    lines = Path(original.co_filename).read_text(encoding="utf-8").splitlines()
    statement = lines[place.first - 1 : place.last]
    lines[place.first - 1 : place.last] = edit(statement, statement[0].removesuffix(statement[0].lstrip()))
    text = "\n".join(lines) + "\n"
    copy.write_text(text, encoding="utf-8")
    codes = _codes_in(compile(text, str(copy), "exec"))
    place.function.__code__ = next(code for code in codes if code.co_qualname == original.co_qualname)
    try:
        yield
    finally:
        place.function.__code__ = original


@cache
def _assigned_calls(file: str) -> dict[tuple[int | None, ...], ast.Assign]:
    tree = ast.parse(Path(file).read_text(encoding="utf-8"))
    return {
        (call.lineno, call.end_lineno, call.col_offset, call.end_col_offset): node
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and isinstance(call := node.value, ast.Call)
    }


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)
