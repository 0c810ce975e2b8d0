"""A loss's graph just before its backward pass, with the tensors that it has saved for that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.common.nodes import MAX_NODES, walk
from lightning_gradguard.evidence.derivatives import gradients_at, unpacked
from lightning_gradguard.evidence.graph import COMPILED, LossGraph, Operation, operations_of
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.fits import is_plain
from lightning_gradguard.tracing.recorder import Recorder
from lightning_gradguard.tracing.sharding import Gathered

IS_COMPILED = "compiled code hides the operations"
NOT_SAVED = "the graph's tensors are checkpointed, sharded, or freed by a direct `backward()`"


class LiveGraph:
    """Readers turn it into plain records. It must not outlive the hook in which it is made.

    Args:
        loss: It has a graph.
        names: Those of the parameters, by ``id``.
        step: The step.
        samples: As in ``LossGraph``.
        gathered: What FSDP has put in the place of parameters.
        recorder: That of the batch, if it is traced.
        limit: How many nodes are read.
        data: The batch.

    Attributes:
        unseen: Why something that a reader asked for could not be read, if so.
    """

    def __init__(
        self,
        loss: Tensor,
        names: Mapping[int, str] | None = None,
        step: int = 0,
        samples: Sequence[int] = (),
        gathered: Gathered | None = None,
        recorder: Recorder | None = None,
        limit: int = MAX_NODES,
        data: Any = None,
    ) -> None:
        walked = walk([loss.grad_fn], limit)
        operations = operations_of(walked, names or {}, gathered or Gathered())
        self.graph = LossGraph(step, list(operations.values()), walked.complete, samples)
        self.loss, self.traced, self.unseen = loss, recorder is not None, ""
        self._nodes = {operation: node for node, operation in operations.items()}
        self._recorder, self.data = recorder, data

    def note_compiled(self, operations: Sequence[Operation]) -> None:
        if any(operation.name == COMPILED for operation in operations):
            self.unseen = IS_COMPILED

    def saved(self, operation: Operation, name: str) -> Tensor | None:
        """To be read only."""
        tensors = unpacked(self._nodes[operation], name)
        if tensors is None:
            self.unseen = self.unseen or NOT_SAVED
        return tensors[0].detach() if tensors and is_plain(tensors[0]) else None

    def has(self, operation: Operation, name: str) -> bool:
        """Whether it was given an optional tensor, or may have been."""
        node = self._nodes[operation]
        return hasattr(type(node), f"_raw_saved_{name}") and unpacked(node, name) != []

    def option(self, operation: Operation, name: str, default: Any = None) -> Any:
        """A saved argument that is no tensor."""
        return getattr(self._nodes[operation], f"_saved_{name}", default)

    def constant_of(self, product: Operation) -> Tensor | None:
        """The operand of a product or quotient that has no gradient."""
        node, name = self._nodes[product], "self" if product.inputs[0] is None else "other"
        if not hasattr(type(node), f"_raw_saved_{name}"):
            return torch.tensor(self.option(product, name), device="cpu")
        return self.saved(product, name)

    def factor_of(self, operation: Operation) -> float:
        """The plain number by which it multiplies its input; NaN if that is not what it does."""
        if operation.name not in ("Mul", "Div") or operation.inputs[0] is None or len(operation.graded) > 1:
            return math.nan
        number = self.constant_of(operation)
        if number is None or number.ndim or not number.is_cpu:
            return math.nan
        return float(number if operation.name == "Mul" else 1 / number)

    def leaf(self, operation: Operation) -> Tensor | None:
        tensor = getattr(self._nodes.get(operation), "variable", None)
        return tensor.detach() if tensor is not None and is_plain(tensor) else None

    def order(self, operation: Operation) -> int:
        """Grows with the time at which it ran."""
        return int(self._nodes[operation]._sequence_nr())

    def stack(self, operation: Operation) -> Stack:
        """Where it ran, if the batch is traced."""
        node = self._nodes.get(operation)
        value = self._recorder.maker_of(node) if self._recorder and node is not None else None
        return () if value is None else value.site.stack

    def pass_back(
        self, start: Operation, gradient: Tensor, wanted: Sequence[Operation]
    ) -> Iterator[tuple[Operation, Tensor]]:
        """What a gradient for the result of ``start`` comes to at the results of the wanted operations."""
        operations = {self._nodes[operation]: operation for operation in wanted}
        arrivals = gradients_at(self._nodes[start], gradient, operations)
        if arrivals is None:
            self.unseen = self.unseen or "the graph holds a custom function, or tensors that cannot be read"
        return ((operations[node], arrived) for node, arrived in arrivals or ())

    def weight_of(self, operation: Operation) -> Tensor | None:
        """How much each element of its result counts in the loss."""
        if 0 in operation.shape:
            return None
        if not is_plain(self.loss):
            self.unseen = self.unseen or NOT_SAVED
            return None
        return dict(self.pass_back(self.graph.loss, torch.ones_like(self.loss.detach()), [operation])).get(operation)
