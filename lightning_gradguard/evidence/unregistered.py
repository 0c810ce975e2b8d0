"""Finds tensors that receive gradients but that ``parameters()`` does not yield."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from lightning_gradguard.common.names import clean
from lightning_gradguard.source.frames import is_users_class

MODULE_INTERNALS = frozenset(vars(nn.Module()))
_NOT_SEARCHED = MODULE_INTERNALS | {"_trainer", "_fabric", "_hparams_initial"}
_MAX_DEPTH = 4
_MAX_ITEMS = 1000
_MAX_CASTS = 4
# A list that begins with so many items that cannot learn is a data set.
_SAMPLES_OF_DATA = 32


def find_unregistered(model: nn.Module) -> dict[str, Tensor]:
    """Leaves with a gradient that the model's attributes hold, by attribute path."""
    modules = list(model.named_modules())
    seen = {id(module) for _, module in modules} | {id(parameter) for parameter in model.parameters()}
    found: dict[str, Tensor] = {}
    for name, module in modules:
        for attribute, value in vars(module).items():
            if attribute not in _NOT_SEARCHED and not isinstance(value, int | float | str):
                found.update(_search(value, clean(f"{name}.{attribute}".lstrip(".")), seen, _MAX_DEPTH))
    return {path: leaf for path, leaf in found.items() if leaf.grad is not None}


def _search(value: object, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Tensor]]:
    if value is None or isinstance(value, int | float | str) or id(value) in seen or depth < 0:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        leaf = _leaf_behind(value) if value.requires_grad else None
        if leaf is not None and (leaf is value or id(leaf) not in seen):
            seen.add(id(leaf))
            yield path, leaf
        return
    may_be_data = isinstance(value, list | tuple)
    for count, (key, item) in enumerate(islice(_contents(value), _MAX_ITEMS)):
        if may_be_data and count == _SAMPLES_OF_DATA:
            return
        found = list(_search(item, f"{path}.{key}", seen, depth - 1))
        may_be_data &= not (found or isinstance(item, nn.Module | nn.Parameter))
        yield from found


def _contents(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, nn.Module):
        yield from value.named_parameters()
    elif isinstance(value, dict):
        yield from ((key, item) for key, item in value.items() if isinstance(key, str | int))
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, SimpleNamespace) or is_users_class(type(value)):
        yield from getattr(value, "__dict__", {}).items()


def _leaf_behind(tensor: Tensor) -> Tensor | None:
    """The tensor itself, or the parameter that it is a cast or a view of, as after ``nn.Parameter(x).to(device)``."""
    node: Any = tensor.grad_fn
    if node is None:
        return tensor
    for _ in range(_MAX_CASTS):
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) != 1:
            return None
        node = sources[0]
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            return leaf
    return None
