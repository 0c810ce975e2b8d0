"""Reads numbers from the user's tensors without copying them, and unseen by the user's code."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_gradguard.common.devices import Pending, is_capturing, known

# A prime, so that its multiples fall in step with no axis.
_STRIDE = 2_654_435_761


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block's operations from subclasses, modes, transforms and autocast."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext(),
    ):
        yield


def is_readable(tensor: Tensor) -> bool:
    """Whether it has numbers of its own. Reading a fake or distributed tensor would run its Python."""
    return not (
        is_capturing()
        or tensor.is_meta
        or tensor.is_nested
        or tensor.layout not in (torch.strided, torch.sparse_coo)
        or (type(tensor) is not Tensor and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        # FSDP frees the memory of a gathered weight, and keeps the tensor.
        or (tensor.layout == torch.strided and tensor.numel() > 0 and not tensor.untyped_storage().nbytes())
    )


def largest(tensor: Tensor | None) -> Pending[float | None]:
    """The largest magnitude; NaN if any element is NaN. None if there is no tensor, or it cannot be read."""
    if tensor is None:
        return known(None)
    with unobserved():
        try:
            tensor = _own_piece(tensor)
            return _largest(tensor.detach()) if is_readable(tensor) else known(None)
        except (RuntimeError, TypeError, ValueError):  # torch has no reductions for some types
            return known(None)


def _own_piece(tensor: Tensor) -> Tensor:
    """What this rank holds of a ``DTensor``, and the result of a collective that is under way."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def _largest(values: Tensor) -> Pending[float]:
    values = values.coalesce().values() if values.is_sparse else values
    if not values.numel():
        return known(0.0)
    if values.dtype == torch.bool:
        return Pending(float, values.any())
    if values.is_complex():
        values = torch.view_as_real(values.conj() if values.is_conj() else values)
    # `aminmax` would copy a tensor that is not contiguous.
    ends = torch.aminmax(values) if values.is_contiguous() else (values.amin(), values.amax())
    return Pending(_larger_magnitude, torch.stack(ends))


def _larger_magnitude(ends: Any) -> float:
    return float(max(map(abs, ends.tolist())))


def positions(count: int, among: int | Tensor, device: torch.device) -> Tensor:
    """So many indices, spread over ``range(among)``; the same ones each time, and from no random generator."""
    indices = torch.arange(count, device=device)
    return indices if isinstance(among, int) and count == among else indices * _STRIDE % among


def unravel(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """Unlike ``torch.unravel_index``, it copies nothing to the device."""
    return tuple(indices // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def sample(tensor: Tensor, budget: int) -> Tensor:
    """At most ``budget`` elements in float32, as rows of the first axis. Tensors of one shape give the same places."""
    tensor = torch.atleast_1d(tensor)
    height, width = len(tensor), math.prod(tensor.shape[1:])
    if tensor.numel() <= budget:
        return tensor.reshape(height, width).float()
    count = min(height, max(math.isqrt(budget), budget // width))
    rows = positions(count, height, tensor.device)
    columns = positions(min(width, budget // count), width, tensor.device)
    return tensor[(rows[:, None], *unravel(columns, tensor.shape[1:]))].float()
