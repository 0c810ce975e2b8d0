"""The order in which submodules get their routine probe."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_gradguard.source.frames import is_users_class, origin_of


class _Contents(NamedTuple):
    """What a module holds with all its parts. A weight that two of them share counts twice."""

    weights: int
    padded: bool
    learns: bool


def in_probing_order(modules: Mapping[str, nn.Module], max_elements: int) -> list[str]:
    """The user's own code first, then one of each other class, and last those that can give no verdict."""
    known: dict[int, _Contents] = {}
    own = {name for name, module in modules.items() if _is_users(module)}
    keys: dict[str, tuple[bool, bool, bool]] = {}
    seen: set[type] = set()
    for name in sorted(modules, key=lambda name: (False, 0) if name in own else _library_key(modules[name], known)):
        if name and not isinstance(module := modules[name], Metric):
            weights, padded, learns = _contents(module, known)
            no_verdict = padded or (weights > 0 and not learns) or weights > max_elements
            keys[name] = no_verdict, name not in own, type(module) in seen
            seen.add(type(module))
    return sorted(keys, key=keys.__getitem__)


def _is_users(module: nn.Module) -> bool:
    """Also a library's module whose ``forward`` they have replaced."""
    code = getattr(vars(module).get("forward") or type(module).forward, "__code__", None)
    return is_users_class(type(module)) or (code is not None and origin_of(code.co_filename) == "user")


def _library_key(module: nn.Module, known: dict[int, _Contents]) -> tuple[bool, float]:
    """There is little to find in a library's layers, and less in torch's, so the cheapest come first."""
    return type(module).__module__.startswith("torch."), _contents(module, known).weights or math.inf


def _contents(module: nn.Module, known: dict[int, _Contents]) -> _Contents:
    if id(module) not in known:
        known[id(module)] = _Contents(0, False, False)  # a part may refer back to it
        parts = [_contents(part, known) for _, part in module._modules.items() if part is not None]
        weights = [each for _, each in module._parameters.items() if each is not None and not is_lazy(each)]
        known[id(module)] = _Contents(
            sum(each.numel() for each in weights) + sum(part.weights for part in parts),
            vars(module).get("padding_idx") is not None or any(part.padded for part in parts),
            any(each.requires_grad for each in weights) or any(part.learns for part in parts),
        )
    return known[id(module)]
