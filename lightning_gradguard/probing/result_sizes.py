"""How large the result of an operator will be, known before it runs."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradguard.probing import internals
from lightning_gradguard.probing.copying import operands_in

_WIDEST_ELEMENT = 16


class _Outline(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def result_exceeds(room: int, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it would take more bytes than ``room``. False where that depends on the data."""
    try:
        if _most_elements(operator, [*args, *kwargs.values()]) * _WIDEST_ELEMENT <= room:
            return False
        return _result_bytes(operator, _outline(args), _outline(tuple(kwargs.items()))) > room
    except Exception:  # it has no kernel for tensors without data
        return False


def _most_elements(operator: Any, arguments: list[Any]) -> float:
    """A quick bound: all sizes, of tensors or given as numbers, multiplied."""
    values = [item for value in arguments for item in (value if type(value) is list else [value])]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if (
        internals.has_tag(operator, torch.Tag.pointwise)
        and len({tensor.shape for tensor in tensors if tensor.ndim}) <= 1
    ):
        return max((tensor.numel() for tensor in tensors), default=1)
    numbers = [abs(value) + 1.0 for value in values if type(value) in (int, float)]
    return math.prod(numbers) * math.prod(tensor.numel() + 1.0 for tensor in tensors)


@lru_cache(maxsize=1024)
def _result_bytes(operator: Any, args: tuple[Any, ...], keywords: tuple[Any, ...]) -> int:
    args, kwargs = _without_data(args), dict(_without_data(keywords))
    if internals.takes(operator, "device"):
        kwargs["device"] = torch.device("meta")
    elif not list(operands_in(args)):
        return 0
    return sum(tensor.nbytes for tensor in operands_in(internals.run_quietly(operator, args, kwargs)))


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Outline(value.shape, value.dtype)
    if type(value) in (tuple, list):
        return tuple(map(_outline, value))
    return None if isinstance(value, torch.Generator) else value


def _without_data(value: Any) -> Any:
    if isinstance(value, _Outline):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return tuple(map(_without_data, value)) if type(value) is tuple else value
