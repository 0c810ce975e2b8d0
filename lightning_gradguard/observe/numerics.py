"""Reads many tensors in one pass and one transfer, whatever their layout, type and device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.observe.observations import FROZEN, NO_GRADIENT, Floats

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def gradient_norms(parameters: Sequence[Tensor], loss_scale: Tensor | None = None) -> tuple[Floats, float]:
    """The unscaled L2 norm of each gradient, or ``NO_GRADIENT`` or ``FROZEN``; and the scale as a number."""
    gradients = [parameter.grad if parameter.requires_grad else None for parameter in parameters]
    present = [
        gradient if type(gradient) is Tensor else local(gradient) for gradient in gradients if gradient is not None
    ]
    scalars = _norms(present)
    if loss_scale is None:
        norms, scale = fetch(scalars), 1.0
    else:
        values = fetch([*scalars, loss_scale])
        norms, scale = values[:-1], float(values[-1])
    if not np.isfinite(norms.sum()):
        for index in np.flatnonzero(np.isinf(norms)):
            norms[index] = _rescaled_norm(present[index])
    if not norms.all():
        zeros = np.flatnonzero(norms == 0)
        for index in zeros[fetch([stored_values(present[index]).any() for index in zeros]) > 0]:
            norms[index] = _rescaled_norm(present[index])
    if scale not in (0.0, 1.0):
        norms /= scale
    if len(present) == len(gradients):
        return norms, scale
    row = np.array([NO_GRADIENT if parameter.requires_grad else FROZEN for parameter in parameters])
    row[[gradient is not None for gradient in gradients]] = norms
    return row, scale


def fetch(scalars: Sequence[Tensor]) -> Floats:
    """Read zero-dimensional tensors."""
    if not scalars:
        return np.zeros(0)
    try:
        stacked = torch.stack(list(scalars))
    except RuntimeError:  # several devices
        stacked = torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
    return np.array(stacked.tolist(), dtype=np.float64)


def fetch_vectors(vectors: Sequence[Tensor]) -> Floats:
    """Read one-dimensional tensors, end to end."""
    if not vectors:
        return np.zeros(0)
    device = vectors[0].device
    joined = torch.cat([vector if vector.device == device else vector.to(device) for vector in vectors])
    return np.asarray(joined.detach().cpu().double().numpy())


def local(tensor: Tensor) -> Tensor:
    """This rank's piece of a distributed tensor; any other tensor as it is."""
    return tensor.detach().to_local() if hasattr(tensor, "placements") else tensor  # type: ignore[attr-defined]


def stored_values(tensor: Tensor) -> Tensor:
    """The real numbers that a tensor stores on this rank."""
    tensor = tensor if type(tensor) is Tensor else local(tensor)
    if tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def spread_sample(tensor: Tensor, count: int) -> Tensor:
    """At most ``count`` evenly spaced values, without copying a contiguous tensor."""
    values = stored_values(tensor.detach())
    size = values.numel()
    if size <= count:
        return values.reshape(-1)
    # Widths are mostly even, so an odd stride visits every column.
    stride = (size // count - 1) | 1
    return values.reshape(-1)[: stride * count : stride]


def checksums(tensors: Sequence[Tensor]) -> list[tuple[float, ...]]:
    """Values that change when any element does."""
    values = [stored_values(tensor.detach()) for tensor in tensors]
    bits = [value.view(_INTEGERS[value.element_size()]) for value in values]
    sums = fetch([pattern.sum(dtype=pattern.dtype).long() % 2**52 for pattern in bits])
    return list(zip(sums.tolist(), np.nan_to_num(fetch(_norms(values))).tolist(), strict=True))


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    try:
        return list(torch._foreach_norm(tensors))
    except (RuntimeError, NotImplementedError):  # sparse tensors have no fused norm
        return list(torch._foreach_norm([stored_values(tensor) for tensor in tensors]))


def _rescaled_norm(tensor: Tensor) -> float:
    """A plain norm overflows above 65504 in float16 and from 1e19 in float32, where it also reads 1e-23 as zero."""
    values = stored_values(tensor.detach())
    largest = float(values.abs().max())
    if not np.isfinite(largest):
        return largest
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return largest * float(torch.linalg.vector_norm(wide / largest))
