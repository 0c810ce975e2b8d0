"""Reads many tensors in one pass and one transfer, whatever their layout, type and device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_gradguard.evidence.parameters import Floats

NO_GRADIENT = -1.0
"""In place of a norm: the parameter requires a gradient and its ``.grad`` is None."""

FROZEN = -2.0
"""In place of a norm: the parameter requires no gradient."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Norms(NamedTuple):
    """Unscaled L2 norms.

    Attributes:
        each: That of each parameter's gradient, or ``NO_GRADIENT`` or ``FROZEN``.
        total: That of all together.
        scale: The loss scale that they were divided by.
    """

    each: Floats
    total: float
    scale: float


def gradient_norms(parameters: Sequence[Tensor], loss_scale: Tensor | None = None) -> Norms:
    """It takes one pass and one transfer, unless a norm overflows."""
    gradients = [parameter.grad if parameter.requires_grad else None for parameter in parameters]
    present = [grad if type(grad) is Tensor else local(grad) for grad in gradients if grad is not None]
    scale = 1.0
    if loss_scale is None:
        norms = _to_list(_norms(present))
    else:
        *norms, scale = _to_list([*_norms(present), loss_scale])
        norms = [norm / (scale or 1.0) for norm in norms]
    total = math.hypot(*norms)
    if total == math.inf:
        pairs = zip(present, norms, strict=True)
        norms = [_rescaled_norm(grad) / (scale or 1.0) if norm == math.inf else norm for grad, norm in pairs]
        total = math.hypot(*norms)
    if len(present) < len(gradients):
        found = iter(norms)
        norms = [
            next(found) if grad is not None else NO_GRADIENT if parameter.requires_grad else FROZEN
            for parameter, grad in zip(parameters, gradients, strict=True)
        ]
    return Norms(np.array(norms, dtype=np.float64), total, scale)


def correct_underflows(parameters: Sequence[Tensor], norms: Norms) -> bool:
    """Replace norms that are zero only because elements below 1e-22 have no square. Says whether there were any."""
    zeros = np.flatnonzero(norms.each == 0).tolist()
    gradients = [gradient for index in zeros if (gradient := parameters[index].grad) is not None]
    nonzero = _to_list([stored_values(gradient).any() for gradient in gradients])
    for index, gradient, underflowed in zip(zeros, gradients, nonzero, strict=True):
        norms.each[index] = _rescaled_norm(gradient) / (norms.scale or 1.0) if underflowed else 0.0
    return any(nonzero)


def fetch(scalars: Sequence[Tensor]) -> Floats:
    """Read zero-dimensional tensors."""
    return np.array(_to_list(scalars), dtype=np.float64)


def _to_list(scalars: Sequence[Tensor]) -> list[float]:
    if not scalars:
        return []
    try:
        return torch.stack(tuple(scalars)).tolist()
    except RuntimeError:  # several devices
        return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()


def local(tensor: Tensor) -> Tensor:
    """This rank's piece of a distributed tensor; any other tensor as it is."""
    return tensor.detach().to_local() if hasattr(tensor, "placements") else tensor  # type: ignore[attr-defined]


def stored_values(tensor: Tensor) -> Tensor:
    """The real numbers that a tensor stores on this rank."""
    tensor = tensor if type(tensor) is Tensor else local(tensor)
    if tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def spread_samples(tensors: Sequence[Tensor], count: int) -> tuple[list[int], Floats]:
    """At most ``count`` evenly spaced values of each tensor: how many each gave, and all of them end to end."""
    if not tensors:
        return [], np.zeros(0)
    lengths, pieces = [], []
    with torch.no_grad():
        for tensor in tensors:
            plain = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
            values = tensor if plain and tensor.is_floating_point() else stored_values(tensor.detach())
            size = values.numel()
            # Widths are mostly even, so an odd stride visits every column.
            length, stride = (size, 1) if size <= count else (count, (size // count - 1) | 1)
            lengths.append(length)
            if values.is_contiguous():
                pieces.append(values.as_strided((length,), (stride,)))
            else:  # cloned, so that only one whole copy exists at a time
                pieces.append(values.reshape(-1)[: stride * length : stride].clone())
        try:
            joined = torch.cat(pieces)
        except RuntimeError:  # several devices
            joined = torch.cat([piece.to(pieces[0].device) for piece in pieces])
    return lengths, np.asarray(joined.cpu().double().numpy())


def checksums(tensors: Sequence[Tensor]) -> list[tuple[float, ...]]:
    """Values that change when any element does."""
    values = [stored_values(tensor.detach()) for tensor in tensors]
    bits = [value.view(_INTEGERS[value.element_size()]) for value in values]
    sums = fetch([pattern.sum(dtype=pattern.dtype).long() % 2**52 for pattern in bits])
    return list(zip(sums.tolist(), np.nan_to_num(fetch(_norms(values))).tolist(), strict=True))


def _norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    if not tensors:
        return []
    try:
        return torch._foreach_norm(tensors)
    except (RuntimeError, NotImplementedError):  # sparse tensors have no fused norm
        return torch._foreach_norm([stored_values(tensor) for tensor in tensors])


def _rescaled_norm(tensor: Tensor) -> float:
    """A plain norm overflows above 65504 in float16 and from 1e19 in float32, where it also reads 1e-23 as zero."""
    values = stored_values(tensor.detach())
    largest = float(values.abs().max())
    if not np.isfinite(largest):
        return largest
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return largest * float(torch.linalg.vector_norm(wide / largest))
