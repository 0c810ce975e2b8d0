"""Labels autograd's nodes, and measures the gradients that pass through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.tracing.record import Node, Value

_KEY = "gradguard"
_REARRANGING = ("ViewBackward0", "UnsafeViewBackward0", "TransposeBackward0", "PermuteBackward0", "TBackward0")


class Graph:
    """Keeps its labels in the nodes' own metadata, so that they go when the nodes do.

    Args:
        bit_of: Gives the bit of a leaf tensor, or zero.
    """

    def __init__(self, bit_of: Callable[[Tensor], int]) -> None:
        self._bit_of = bit_of
        self._token = object()

    def label_of(self, node: Any) -> tuple[int, Value] | None:
        """The parameters that a node reaches and the value that made it, if this trace has seen the node."""
        label = node.metadata.get(_KEY)
        return label[1:] if label is not None and label[0] is self._token else None

    def claim(self, root: Any, value: Value, hidden: int = 0) -> int:
        """Attribute the new nodes behind ``root`` to a value, and return the parameters that it reaches.

        Args:
            root: The node of the value's tensor.
            value: The value.
            hidden: Parameters that the node reaches by a graph of its own, as a reentrant checkpoint does.
        """
        pending, reached = [root], 0
        while pending:
            node = pending[-1]
            reached, unlabelled = hidden if node is root else 0, []
            for source, _ in node.next_functions:
                if source is None:
                    continue
                if hasattr(source, "variable"):
                    reached |= self._bit_of(source.variable)
                elif (label := self.label_of(source)) is not None:
                    reached |= label[0]
                else:
                    unlabelled.append(source)
            if unlabelled:
                pending += unlabelled
            else:
                node.metadata[_KEY] = (self._token, reached, value)
                pending.pop()
        return reached

    def measure(self, loss: Tensor, cleanup: ExitStack) -> list[Node]:
        """Copy the graph, and fill in the copy as the backward pass runs."""
        records = {}
        for node in _walk(loss):
            label = self.label_of(node)
            record = records[node] = Node(type(node).__name__, label[1] if label else None)
            record.backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
            if hasattr(node, "variable"):
                record.parameter = self._bit_of(node.variable)
            else:
                cleanup.callback(node.register_hook(partial(_note_gradients, record)).remove)
        for node, record in records.items():
            record.edges = [None if source is None else (records[source], slot) for source, slot in node.next_functions]
        return list(records.values())


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors whose ``.grad`` a backward pass from the loss would write."""
    leaves = [node.variable for node in _walk(loss) if hasattr(node, "variable")]
    return [loss] if loss.is_leaf and loss.requires_grad else leaves


def largest(tensor: Tensor | None) -> float | None:
    """The largest magnitude; NaN if any element is NaN. None if there is no tensor, or it cannot be read."""
    if tensor is None:
        return None
    try:
        values = tensor.detach()
        values = values.coalesce().values() if values.is_sparse else values
        if not values.numel():
            return 0.0
        if values.is_complex() or values.dtype == torch.bool:
            values = values.abs() if values.is_complex() else values.to(torch.uint8)
        low, high = torch.aminmax(values)
        return max(abs(float(high)), abs(float(low)))
    except (RuntimeError, NotImplementedError, TypeError, ValueError):  # batched, nested and meta tensors
        return None


def _note_gradients(record: Node, outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
    record.incoming = list(map(largest, incoming))
    # Reading a gradient costs about as much as computing it, so the same numbers are read once.
    known = {id(gradient): size for gradient, size in zip(incoming, record.incoming, strict=True)}
    if record.name in _REARRANGING:
        record.outgoing = record.incoming
    else:
        record.outgoing = [known[id(gradient)] if id(gradient) in known else largest(gradient) for gradient in outgoing]


def _walk(loss: Tensor) -> list[Any]:
    nodes = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                nodes.append(source)
    return nodes
