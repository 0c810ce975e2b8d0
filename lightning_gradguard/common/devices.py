"""Reads from an accelerator with as few waits for it as possible."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Result = TypeVar("Result", covariant=True)
Other = TypeVar("Other")

# Tensors travel joined, which takes this much memory on their device.
_BYTES_AT_ONCE = 32 * 2**20
_OF_NUMPY = frozenset({torch.float32, torch.float64, torch.int32, torch.int64, torch.bool})


class Pending(Generic[Result]):
    """A result whose numbers may still be on the device.

    Args:
        finish: Makes it from one float64 array for each tensor.
        tensors: Small ones that nobody writes to.
    """

    __slots__ = ("finish", "parts")

    def __init__(self, finish: Callable[..., Result], *tensors: Tensor) -> None:
        self.finish = finish
        # Small tensors kept between large ones would stop the CPU's allocator from reusing those.
        self.parts: list[Any] = [_array(tensor) if tensor.is_cpu else tensor for tensor in tensors]

    def result(self) -> Result:
        return results([self])[0]

    def then(self, convert: Callable[[Result], Other]) -> Pending[Other]:
        following = Pending(lambda *arrays: convert(self.finish(*arrays)))
        following.parts = self.parts
        return following


def known(result: Other) -> Pending[Other]:
    return Pending(lambda: result)


def results(pending: Sequence[Pending[Result]]) -> list[Result]:
    """All of them after one wait, finished in order."""
    bring(pending)
    return [each.finish(*each.parts) for each in pending]


def bring(pending: Sequence[Pending[Any]]) -> None:
    """Wait once for their numbers, so that finishing them takes no further wait."""
    if not pending:
        return
    distinct = {id(each.parts): each.parts for each in pending}.values()
    places = [(parts, at) for parts in distinct for at, part in enumerate(parts) if isinstance(part, Tensor)]
    for (parts, at), tensor in zip(places, to_cpu([parts[at] for parts, at in places]), strict=True):
        parts[at] = _array(tensor)


def to_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same values and strides on the CPU, to be read only. Tensors that are there already are not copied."""
    fetched = [tensor.detach() for tensor in tensors]
    for group in _groups(tensors):
        if len(group) == 1:
            fetched[group[0]] = fetched[group[0]].cpu()
            continue
        raw = [_bytes_of(fetched[index]) for index in group]
        for index, piece in zip(group, torch.cat(raw).cpu().split([len(part) for part in raw]), strict=True):
            original = fetched[index]
            values = piece.view(original.dtype).view(original.shape)
            fetched[index] = (
                values if original.is_contiguous() else torch.empty_like(original, device="cpu").copy_(values)
            )
    return fetched


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured: a read would spoil it, and any other work would become a part of it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def failure_of(device: torch.device) -> str:
    """The error that a device gives for all work, as it does after an assert in a kernel; empty if it works."""
    try:
        if device.type not in ("cpu", "xla") and not is_capturing():
            torch.zeros(1, device=device).cpu()
    except torch.OutOfMemoryError:
        return ""
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return ""


def _groups(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """The indices of tensors that can travel together. The widest types come first, so that each is aligned."""
    joinable: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu or tensor.is_meta:
            continue
        plain = type(tensor) in (Tensor, nn.Parameter) and not (tensor.is_nested or tensor.is_quantized)
        if plain and tensor.layout is torch.strided and tensor.numel():
            joinable.setdefault(tensor.device, []).append(index)
        else:
            yield [index]
    for indices in joinable.values():
        group, size = list[int](), 0
        for index in sorted(indices, key=lambda index: -tensors[index].element_size()):
            if group and size + tensors[index].nbytes > _BYTES_AT_ONCE:
                yield group
                group, size = [], 0
            group.append(index)
            size += tensors[index].nbytes
        yield group


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _array(tensor: Tensor) -> Any:
    return (tensor if tensor.dtype in _OF_NUMPY else tensor.double()).numpy(force=True).astype(np.float64)
