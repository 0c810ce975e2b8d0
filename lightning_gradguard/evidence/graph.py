"""The finished autograd graph of a loss. Names, edges and shapes cost no run of anything, and touch no saved tensor."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lightning_gradguard.common.nodes import walk

_SUFFIX = re.compile(r"Backward\d*$")
_UNSIGNED = 2**64


@dataclass(slots=True, eq=False)
class Operation:
    """A node of the graph.

    Attributes:
        name: As ``Add`` for ``AddBackward0``. ``Leaf`` is a tensor that collects a gradient, ``Parameter`` such a one
            of that class, and ``Unread`` stands for what lies beyond the limit of the walk.
        shape: That of its first result.
        inputs: One for each tensor that it took; None for one without a gradient.
        parameter: The name of a leaf that the model is known to have.
        dim: The axis along which it works, if it has a single one.
    """

    name: str
    shape: tuple[int, ...] = ()
    inputs: list[Operation | None] = field(default_factory=list)
    parameter: str = ""
    dim: int | None = None


@dataclass(frozen=True)
class LossGraph:
    """The graph of one backward pass.

    Attributes:
        step: When it was read.
        operations: The loss first, then by their distance from it.
        complete: None was left out.
        samples: Each number of samples that the batch may be read as having; empty if it may have only one.
    """

    step: int
    operations: Sequence[Operation]
    complete: bool = True
    samples: Sequence[int] = ()

    @property
    def loss(self) -> Operation:
        return self.operations[0]


def read_graph(loss: Tensor, names: Mapping[int, str], step: int, samples: Sequence[int] = ()) -> LossGraph | None:
    """None if the loss has no graph. ``names`` gives those of the parameters, by ``id``."""
    nodes, complete = walk([loss.grad_fn])
    operations = {node: _operation(node, names) for node in nodes}
    unread = Operation("Unread")
    for node, operation in operations.items():
        operation.inputs = [None if each is None else operations.get(each, unread) for each, _ in node.next_functions]
    return LossGraph(step, list(operations.values()), complete, samples) if operations else None


def name_of(node: Any) -> str:
    return _SUFFIX.sub("", type(node).__name__)


def _operation(node: Any, names: Mapping[int, str]) -> Operation:
    results = node._input_metadata
    shape = () if not results or results[0].is_nested_tensor else tuple(results[0].shape)
    if (leaf := getattr(node, "variable", None)) is not None and not node.next_functions:
        return Operation("Parameter" if isinstance(leaf, nn.Parameter) else "Leaf", shape, [], names.get(id(leaf), ""))
    dim = getattr(node, "_saved_dim", None)
    dim = dim[0] if isinstance(dim, tuple) and len(dim) == 1 else dim
    # torch reports a negative axis as an unsigned number.
    signed = dim - _UNSIGNED * (dim >= _UNSIGNED // 2) if isinstance(dim, int) else None
    return Operation(name_of(node), shape, dim=signed)
