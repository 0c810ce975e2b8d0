"""Cuts an expensive call down to a few samples. Any input that the target accepts is a valid test."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.copying import DataCopier, Path, attributes_of, tensors_in

SAMPLES = 3

# In multiplications. A cheaper call stays whole, since a fault may show on rare values only.
_EXPENSIVE = 50_000_000
_COST_OF_AN_ELEMENT = 100


def is_expensive(call: Call) -> bool:
    """Estimate from shapes, not from a clock, so that every run probes the same input."""
    inputs = tensors_in((call.args, call.kwargs))
    weights = count_weights(call.target) if isinstance(call.target, nn.Module) else 0
    positions = max((math.prod(x.shape[:-1] if x.is_floating_point() else x.shape) for x in inputs), default=0)
    return positions * weights + _COST_OF_AN_ELEMENT * sum(x.numel() for x in inputs) > _EXPENSIVE


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in nn.Module.parameters(module) if not nn.parameter.is_lazy(weight))


def smaller_calls(call: Call, batch_size: int | None = None) -> Iterator[Call]:
    """The call with its batch cut, once for each guess at the batch size, likeliest first."""
    arguments = [*call.args, *call.kwargs.values()]
    sizes = [int(value.batch_sizes[0]) for value in arguments if isinstance(value, PackedSequence)]
    if not sizes:
        shapes = [tensor.shape[:2] for tensor in tensors_in(arguments) if tensor.ndim]
        guesses = list(shapes[0]) if shapes else []
        if attributes_of(call.target).get("batch_first") is False:
            guesses.reverse()
        guesses.sort(key=lambda size: -sum(size in shape for shape in shapes))
        sizes = [batch_size, *guesses] if batch_size and any(batch_size in shape for shape in shapes) else guesses
    for size in dict.fromkeys(sizes):
        if size > SAMPLES:
            yield _cut(call, size)


def _cut(call: Call, size: int) -> Call:
    def cut_tensor(tensor: Tensor, path: Path) -> Tensor:
        if size not in tensor.shape[:2]:
            return tensor
        return tensor.detach().narrow(tensor.shape.index(size), 0, SAMPLES).requires_grad_(tensor.requires_grad)

    copier = DataCopier(cut_tensor)

    def cut(value: Any) -> Any:
        if isinstance(value, PackedSequence):
            return _repack(value)
        if isinstance(value, list) and len(value) == size:  # one entry per sample, such as a length
            return value[:SAMPLES]
        return copier.copy(value)

    return call.with_arguments(cut)


def _repack(sequence: PackedSequence) -> PackedSequence:
    padded, lengths = pad_packed_sequence(sequence._replace(data=sequence.data.detach()).cpu())
    smaller = pack_padded_sequence(padded[:, :SAMPLES], lengths[:SAMPLES], enforce_sorted=False)
    smaller.data.requires_grad_(sequence.data.requires_grad)
    return smaller
