"""The table of parameters that every per-parameter array is aligned with."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_gradguard.common.names import clean

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
HALVES = ("bfloat16", "float16")


@dataclass(frozen=True, eq=False)
class Parameters:
    """The model's parameters in order, a tied one once, followed by tensors that learn but are not registered.

    Attributes:
        names: Dotted names; an unregistered tensor goes by its attribute path.
        shapes: The shape of each; ``(0,)`` for a lazy parameter that has none yet.
        dtypes: The name of each one's type, such as ``"float32"``.
        registered: Which of them ``module.parameters()`` yields.
        embeddings: Which are the table of an embedding.
    """

    names: Sequence[str]
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[str]
    registered: Mask
    embeddings: Mask

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """The number of elements of each."""
        return np.array([math.prod(shape) for shape in self.shapes], dtype=np.int64)

    @cached_property
    def halves(self) -> Mask:
        """Those in half precision."""
        return np.array([dtype in HALVES for dtype in self.dtypes], dtype=bool)

    @cached_property
    def biases(self) -> Mask:
        return np.array(["bias" in name.rpartition(".")[2] for name in self.names], dtype=bool)

    @cached_property
    def matrices(self) -> Mask:
        """Weights with several dimensions. The gradient of a vector is mere noise in many healthy models."""
        wide = [sum(length > 1 for length in shape) > 1 or len(shape) == 2 for shape in self.shapes]
        return np.logical_and(wide, ~self.biases)

    def select(self, mask: NDArray[Any]) -> list[str]:
        """The names where ``mask`` is true."""
        return [self.names[index] for index in np.flatnonzero(mask).tolist()]

    def mask(self, names: Sequence[str] | Set[str]) -> Mask:
        """The reverse of ``select``."""
        chosen = set(names)
        return np.array([name in chosen for name in self.names] if chosen else np.zeros(len(self)), dtype=bool)

    def per_element(self, norms: Floats) -> Floats:
        """Root mean squares from L2 norms, so that tensors of different sizes compare."""
        return np.asarray(norms / np.sqrt(np.maximum(self.sizes, 1)))


class ParameterTable:
    """The tensors behind ``Parameters``, which only readers see.

    Args:
        module: The model.
        unregistered: Further tensors, by name.
        true_shapes: By ``id``, the shapes of parameters that a strategy stores as flat pieces.
    """

    def __init__(
        self,
        module: nn.Module,
        unregistered: Mapping[str, Tensor] | None = None,
        true_shapes: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        named: list[tuple[str, Tensor]] = [(clean(name), tensor) for name, tensor in module.named_parameters()]
        known = {id(tensor) for _, tensor in named}
        named += [(name, tensor) for name, tensor in (unregistered or {}).items() if id(tensor) not in known]
        self.names = [name for name, _ in named]
        self.tensors = [tensor for _, tensor in named]
        self.index = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self._layouts = [(_shape(each), each.dtype) for each in self.tensors]
        self._module, self._registered, self._true_shapes = module, len(known), true_shapes or {}

    @cached_property
    def parameters(self) -> Parameters:
        tables = {
            id(weight)
            for module in self._module.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
            for weight in module.parameters(recurse=False)
        }
        shapes = zip(self.index, self._layouts, strict=True)
        return Parameters(
            names=tuple(self.names),
            shapes=tuple(tuple(self._true_shapes.get(key, shape)) for key, (shape, _) in shapes),
            dtypes=tuple(str(dtype).removeprefix("torch.") for _, dtype in self._layouts),
            registered=np.arange(len(self.names)) < self._registered,
            embeddings=np.array([key in tables for key in self.index], dtype=bool),
        )

    def named(self) -> dict[str, Tensor]:
        """Of two tensors with one name, the registered one."""
        return dict(zip(self.names, self.tensors, strict=True)) | dict(
            zip(self.names[: self._registered], self.tensors, strict=False)
        )

    def trainable(self) -> list[str]:
        return [name for name, tensor in zip(self.names, self.tensors, strict=True) if tensor.requires_grad]

    def indices(self, tensors: Sequence[Tensor]) -> list[int]:
        """The places of those of the tensors that are in the table."""
        return [self.index[id(tensor)] for tensor in tensors if id(tensor) in self.index]

    def same_as(self, other: ParameterTable) -> bool:
        return (self.index, self.names, self._layouts) == (other.index, other.names, other._layouts)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return (0,) if is_lazy(tensor) else (tensor.numel(),) if tensor.is_nested else tensor.shape


def realign(values: NDArray[Any], old: Sequence[str], new: Sequence[str], fill: float) -> NDArray[Any]:
    """Carry per-parameter values over to another table, by name."""
    position = {name: index for index, name in enumerate(old)}
    return np.append(values, fill).astype(values.dtype)[[position.get(name, -1) for name in new]]
