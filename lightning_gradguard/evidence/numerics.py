"""Reads many tensors in one pass and one transfer, whatever their layout, type and device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_gradguard.common.devices import Pending, to_cpu
from lightning_gradguard.common.failures import OWN_ERRORS
from lightning_gradguard.evidence.parameters import Floats

Result = TypeVar("Result")

NO_GRADIENT = -1.0
"""In place of a norm: the parameter requires a gradient and its ``.grad`` is None."""

FROZEN = -2.0
"""In place of a norm: the parameter requires no gradient, or has one that cannot be read. No rule judges it."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ORDINARY = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})


class Norms(NamedTuple):
    """Unscaled L2 norms.

    Attributes:
        each: That of each parameter's gradient, or ``NO_GRADIENT`` or ``FROZEN``.
        total: That of all together.
        scale: The loss scale that they were divided by.
        unreadable: The places of the gradients that have no norm.
    """

    each: Floats
    total: float
    scale: float
    unreadable: Sequence[int] = ()


def gradient_norms(parameters: Sequence[Tensor], loss_scale: Tensor | None = None) -> Norms:
    """It takes one pass and one transfer, unless a norm overflows."""
    gradients, scalars, marks, unreadable = _measure(parameters)
    scale = 1.0
    if loss_scale is None:
        norms = _to_list(scalars)
    else:
        *norms, scale = _to_list([*scalars, loss_scale])
    if math.inf in norms:
        overflowed = [index for index, norm in enumerate(norms) if norm == math.inf]
        for index, norm in zip(overflowed, _rescaled_norms([gradients[index] for index in overflowed]), strict=True):
            norms[index] = norm
    if scale not in (0, 1):
        norms = [norm / scale for norm in norms]
    return Norms(_with_marks(norms, marks), math.hypot(*norms), scale, unreadable)


def gradient_norms_later(parameters: Sequence[Tensor], loss_scale: Tensor | None = None) -> Pending[Floats]:
    """Without a wait, so a norm that overflows stays infinite."""
    _, scalars, marks, _ = _measure(parameters)

    def finish(norms: Floats, scale: Floats | float = 1.0) -> Floats:
        return _with_marks((norms / (scale or 1.0)).tolist(), marks)

    return Pending(finish, stacked(scalars), *([] if loss_scale is None else [loss_scale.clone()]))


def correct_underflows(parameters: Sequence[Tensor], norms: Norms) -> bool:
    """Replace norms that are zero only because elements below 1e-22 have no square. Says whether there were any."""
    if not (zeros := np.flatnonzero(norms.each == 0).tolist()):
        return False
    gradients = {index: _for_norm(gradient) for index in zeros if (gradient := parameters[index].grad) is not None}
    nonzero = _to_list([widened(gradient).any() for gradient in gradients.values()])
    tiny = [index for index, underflowed in zip(gradients, nonzero, strict=True) if underflowed]
    norms.each[tiny] = np.divide(_rescaled_norms([gradients[index] for index in tiny]), norms.scale or 1.0)
    return bool(tiny)


def fetch(scalars: Sequence[Tensor]) -> Floats:
    """Read zero-dimensional tensors."""
    return np.array(_to_list(scalars), dtype=np.float64)


def stacked(scalars: Sequence[Tensor]) -> Tensor:
    return _joined(torch.stack, scalars)


def local(tensor: Tensor) -> Tensor:
    """This rank's piece of a distributed tensor; any other tensor as it is."""
    return tensor.detach().to_local() if hasattr(tensor, "placements") else tensor  # type: ignore[attr-defined]


def stored_values(tensor: Tensor) -> Tensor:
    """The real numbers that a tensor stores on this rank."""
    tensor = tensor if type(tensor) is Tensor else local(tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def widened(values: Tensor) -> Tensor:
    """In a type that torch computes with; float8, for one, is only stored."""
    return values if values.dtype in _ORDINARY else values.dequantize() if values.is_quantized else values.float()


def if_readable(read: Callable[[Tensor], Result], tensor: Tensor) -> Result | None:
    """None for a type or a subclass that lacks the operations, so that one such tensor does not cost the others."""
    try:
        return None if tensor.is_meta else read(tensor)
    except OWN_ERRORS:
        if type(tensor) in (Tensor, Parameter) and tensor.dtype in _ORDINARY and tensor.layout is torch.strided:
            raise
        return None


def spread_samples(tensors: Sequence[Tensor], count: int) -> tuple[list[int], Tensor]:
    """At most ``count`` evenly spaced values of each tensor: how many each gave, and all of them end to end."""

    def of_unusual(tensor: Tensor) -> Tensor:
        sample = widened(_spread(stored_values(tensor.detach()), count))
        # A subclass may refuse to be joined with the others.
        return torch.zeros(len(sample), dtype=sample.dtype, device=sample.device).copy_(sample).as_subclass(Tensor)

    pieces = []
    with torch.no_grad():
        for tensor in tensors:
            plain = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided and not tensor.is_meta
            pieces.append(
                _spread(tensor, count) if plain and tensor.dtype in _ORDINARY else if_readable(of_unusual, tensor)
            )
        lengths = [0 if piece is None else piece.numel() for piece in pieces]
        return lengths, _joined(torch.cat, [piece for piece in pieces if piece is not None])


def checksums(tensors: Sequence[Tensor]) -> list[bytes | None]:
    """Values that change when any element does; None for a tensor that cannot be read."""
    sums = [if_readable(_checksum, tensor.detach()) for tensor in tensors]
    fetched = iter(to_cpu([each for each in sums if each is not None]))
    return [None if each is None else next(fetched).numpy().tobytes() for each in sums]


def bit_sums(tensors: Sequence[Tensor]) -> list[int | None]:
    """Unlike a checksum's norm, they are the same on any hardware. None for a tensor that cannot be read."""
    sums = [if_readable(_bit_sum, tensor.detach()) for tensor in tensors]
    fetched = iter(_to_list([each for each in sums if each is not None]))
    return [None if each is None else int(next(fetched)) for each in sums]


def _bit_sum(tensor: Tensor) -> Tensor:
    values = stored_values(tensor)
    bits = values.view(_INTEGERS[values.element_size()])
    return bits.sum(dtype=bits.dtype).long()


def _checksum(tensor: Tensor) -> Tensor:
    values = stored_values(tensor)
    norm = torch.linalg.vector_norm(widened(values)).float().nan_to_num()
    return torch.stack([_bit_sum(values), norm.view(torch.int32).long()])


def _spread(values: Tensor, count: int) -> Tensor:
    size = values.numel()
    if size <= count and values.ndim == 1:
        return values
    # Widths are mostly even, so an odd stride visits every column.
    length, stride = (size, 1) if size <= count else (count, (size // count - 1) | 1)
    if values.is_contiguous():
        return values.as_strided((length,), (stride,))
    return values.reshape(-1)[: stride * length : stride].clone()  # so that only one whole copy exists at a time


def _measure(parameters: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor], dict[int, float], Sequence[int]]:
    """The gradients that can be read, their norms, the marks of the others by place, and the unreadable ones."""
    gradients = [parameter.grad if parameter.requires_grad else None for parameter in parameters]
    unreadable: Sequence[int] = ()
    try:
        present = [g if type(g) is Tensor and not g.is_sparse else _for_norm(g) for g in gradients if g is not None]
        norms = torch._foreach_norm(present) if present else ()
    except OWN_ERRORS:
        each = {at: if_readable(_norm, gradient) for at, gradient in enumerate(gradients) if gradient is not None}
        unreadable = [at for at, norm in each.items() if norm is None]
        present = [gradient for at, gradient in enumerate(gradients) if gradient is not None and each[at] is not None]
        norms = tuple(norm for norm in each.values() if norm is not None)
    if len(present) == len(gradients):
        return present, norms, {}, ()
    absent = (at for at, gradient in enumerate(gradients) if gradient is None)
    marks = {at: NO_GRADIENT if parameters[at].requires_grad else FROZEN for at in absent}
    return present, norms, marks | dict.fromkeys(unreadable, FROZEN), unreadable


def _with_marks(norms: list[float], marks: dict[int, float]) -> Floats:
    if marks:
        found = iter(norms)
        norms = [marks.get(at) or next(found) for at in range(len(norms) + len(marks))]
    return np.array(norms, dtype=np.float64)


def _norm(gradient: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(widened(_for_norm(gradient)))
    return torch.zeros((), dtype=norm.dtype, device=norm.device).copy_(norm).as_subclass(Tensor)


def _for_norm(gradient: Tensor) -> Tensor:
    """Dense real values with the same norm. The rows of an embedding are added up here, since ``coalesce`` waits."""
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        return stored_values(gradient.detach())
    rows, order = gradient._indices()[0].sort()
    values = gradient._values().detach()[order]
    return stored_values(torch.zeros_like(values).index_add_(0, torch.searchsorted(rows, rows), values))


def _rescaled_norms(tensors: Sequence[Tensor]) -> list[float]:
    """A plain norm overflows above 65504 in float16 and from 1e19 in float32, where it also reads 1e-23 as zero."""
    parts = []
    for tensor in tensors:
        values = widened(_for_norm(tensor))
        largest = values.abs().max().to(torch.promote_types(values.dtype, torch.float32))
        parts += [largest, torch.linalg.vector_norm(values.to(largest.dtype) / largest)]
    pairs = fetch(parts).reshape(-1, 2).tolist()
    return [largest * share if math.isfinite(largest) else largest for largest, share in pairs]


def _to_list(scalars: Sequence[Tensor]) -> list[float]:
    return stacked(scalars).tolist() if scalars else []


def _joined(join: Callable[[tuple[Tensor, ...]], Tensor], tensors: Sequence[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(0, device="cpu")
    try:
        return join(tuple(tensors))
    except RuntimeError:  # several devices
        return join(tuple(to_cpu(tensors)))
