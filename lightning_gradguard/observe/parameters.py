"""The table of parameters that every per-parameter array is aligned with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_gradguard.common.names import clean


class Parameters:
    """The model's parameters in order, a tied one once, followed by tensors that learn but are not registered.

    Attributes:
        names: Dotted names; an unregistered tensor goes by its attribute path.
        tensors: The tensors themselves.
        sizes: The number of elements of each; 0 for a lazy parameter that has no shape yet.
        registered: Which of them ``module.parameters()`` yields.
        unflattened: The true shapes, by ``id``, of those that a strategy stores as flat pieces.
    """

    def __init__(self, module: nn.Module, unregistered: Mapping[str, Tensor] | None = None) -> None:
        named: list[tuple[str, Tensor]] = [(clean(name), tensor) for name, tensor in module.named_parameters()]
        count = len(named)
        known = {id(tensor) for _, tensor in named}
        named += [(name, tensor) for name, tensor in (unregistered or {}).items() if id(tensor) not in known]
        self.names = [name for name, _ in named]
        self.tensors = [tensor for _, tensor in named]
        self.sizes = np.array([0 if is_lazy(tensor) else tensor.numel() for tensor in self.tensors], dtype=np.int64)
        self.registered = np.arange(len(named)) < count
        self.unflattened: Mapping[int, Sequence[int]] = {}
        self.index = {id(tensor): index for index, tensor in enumerate(self.tensors)}

    def __len__(self) -> int:
        return len(self.names)

    def select(self, mask: NDArray[Any]) -> list[str]:
        """The names where ``mask`` is true."""
        return [self.names[index] for index in np.flatnonzero(mask)]

    def per_element(self, norms: NDArray[np.float64]) -> NDArray[np.float64]:
        """Root mean squares from L2 norms, so that tensors of different sizes compare."""
        return np.asarray(norms / np.sqrt(np.maximum(self.sizes, 1)))

    def indices(self, tensors: Sequence[Tensor]) -> list[int]:
        """The places of those of the tensors that are in the table."""
        return [self.index[id(tensor)] for tensor in tensors if id(tensor) in self.index]

    def same_as(self, other: Parameters) -> bool:
        return self.index == other.index and self.names == other.names and np.array_equal(self.sizes, other.sizes)


def realign(values: NDArray[Any], old: Sequence[str], new: Sequence[str], fill: float) -> NDArray[Any]:
    """Carry per-parameter values over to another table, by name."""
    position = {name: index for index, name in enumerate(old)}
    return np.append(values, fill).astype(values.dtype)[[position.get(name, -1) for name in new]]
