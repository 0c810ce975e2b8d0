"""Whether the ranks' copies of the weights are equal, from checksums that travel when a window ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.numerics import bit_sums
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import ParameterTable

# With windows of 40 steps, every element has its turn within 640.
_TURNS = 16
_WHOLE = 2**14


@record
class Replica:
    """What one rank tells the others.

    Attributes:
        sums: Of a part of each parameter, by name.
        norms: Of the last gradient of each.
        rates: Of every parameter group.
    """

    sums: Mapping[str, int | None]
    norms: Mapping[str, float]
    rates: Sequence[float]


@record
class Replicas:
    """The comparison at the end of a window. It is the same on all ranks.

    Attributes:
        apart: For each parameter that differs, the ranks that are unlike the most common copy.
        unsynchronised: Those of them that were frozen or absent when DDP wrapped the model.
        own_gradients: Those whose gradients differ too.
        only_frozen: None of them has ever required a gradient.
        rates: Each rank's, of the first parameter group for which they have differed.
    """

    apart: Mapping[str, Sequence[int]] = field(default_factory=dict)
    unsynchronised: Collection[str] = ()
    own_gradients: Collection[str] = ()
    only_frozen: bool = False
    rates: Sequence[float] = ()


class ReplicaReader:
    """Sums another sixteenth of each large tensor in each window, and stays with a part that differs.

    Args:
        wrapped: The ``id`` of each parameter that required a gradient when DDP wrapped the model.
        exempt: The names that DDP is told to leave alone.
    """

    def __init__(self, wrapped: Collection[int], exempt: Collection[str]) -> None:
        self._wrapped, self._exempt = wrapped, exempt
        self._turn = 0
        self._pinned: dict[str, int] = {}
        self._rates: Sequence[float] = ()
        self._unwrapped: set[str] = set()
        self._trainable: set[str] = set()

    def read(self, table: ParameterTable, gradients: Gradients | None, optimizers: Optimizers | None) -> Replica:
        self._turn += 1
        listed = zip(table.names, table.tensors, table.parameters.registered, strict=True)
        named = {name: each for name, each, known in listed if known and name not in self._exempt and not is_lazy(each)}
        self._unwrapped = {name for name, each in named.items() if each.requires_grad and id(each) not in self._wrapped}
        self._trainable |= {name for name, each in named.items() if each.requires_grad}
        with torch.no_grad():
            sums = bit_sums([_part(each, self._pinned.get(name, self._turn)) for name, each in named.items()])
        last = gradients.norms[-1].tolist() if gradients is not None and len(gradients.norms) else []
        rates = [] if optimizers is None else [rate.value for _, rate in optimizers.rates]
        return Replica(dict(zip(named, sums, strict=True)), dict(zip(table.names, last, strict=False)), rates)

    def compare(self, replicas: Sequence[Replica]) -> Replicas:
        apart = {}
        for name in replicas[0].sums if any(each.sums != replicas[0].sums for each in replicas) else ():
            sums = [each.sums.get(name) for each in replicas]
            if None not in sums and len(set(sums)) > 1:
                usual = Counter(sums).most_common(1)[0][0]
                apart[name] = [rank for rank, each in enumerate(sums) if each != usual]
        self._pinned = {name: self._pinned.get(name, self._turn) for name in apart}
        groups = zip(*(each.rates for each in replicas), strict=False)
        self._rates = self._rates or next((rates for rates in groups if max(rates) > min(rates)), ())
        own = {name for name in apart if len({each.norms.get(name) for each in replicas}) > 1}
        return Replicas(apart, self._unwrapped & apart.keys(), own, self._trainable.isdisjoint(apart), self._rates)


def _part(tensor: Tensor, turn: int) -> Tensor:
    if tensor.numel() <= _WHOLE or tensor.layout != torch.strided or type(tensor) is not torch.nn.Parameter:
        return tensor
    axis = max(range(tensor.ndim), key=lambda axis: (tensor.shape[axis] >= _TURNS, -axis))
    return tensor.tensor_split(_TURNS, axis)[turn % _TURNS]
