"""Keeps a computation in float64, whatever types its code asks for."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}


def wide_copy(tensor: Tensor) -> Tensor:
    """A detached copy in double precision. Integers keep their type."""
    with torch.no_grad():
        return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype), copy=True)


def narrowed(tensor: Tensor) -> Tensor:
    """A wide copy in single precision."""
    return tensor.to({torch.float64: torch.float32, torch.complex128: torch.complex64}.get(tensor.dtype, tensor.dtype))


def widened(value: Any, keep: Collection[int] = ()) -> Any:
    """An operator's argument or result in double precision, except for the tensors whose ids are in ``keep``."""
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER and id(value) not in keep else value
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    if type(value) in (tuple, list):
        return type(value)([widened(item, keep) for item in value])
    return value


def fits_float32(values: Tensor) -> bool:
    """Whether float64 values have all passed through float32, as in NumPy code that casts."""
    return torch.equal(values, values.float().double())
