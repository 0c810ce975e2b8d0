"""Labels autograd's nodes, and measures the gradients that pass through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

from torch import Tensor

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.common.nodes import link, walk
from lightning_gradguard.tracing.magnitudes import largest
from lightning_gradguard.tracing.record import MAX_OPERATIONS, Node, Value, too_large
from lightning_gradguard.tracing.sharding import Gathered

_KEY = "gradguard"
# A layer makes several nodes.
_MAX_NODES = 2 * MAX_OPERATIONS
_REARRANGING = ("ViewBackward0", "UnsafeViewBackward0", "TransposeBackward0", "PermuteBackward0", "TBackward0")


class Graph:
    """Keeps its labels in the nodes' own metadata, so that they go when the nodes do.

    Args:
        bit_of: Gives the bit of a leaf tensor, or zero.
        gathered: Tells which nodes stand for one.
    """

    def __init__(self, bit_of: Callable[[Tensor], int], gathered: Gathered) -> None:
        self._bit_of, self._leaf_at = bit_of, gathered.leaf_at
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
        nodes = _all_nodes(root, lambda node: self._leaf_at(node) is None and self.label_of(node) is None)
        if len(nodes) > 1:
            new = set(nodes)
            sources = {node: [source for source, _ in node.next_functions if source in new] for node in nodes}
            nodes = list(TopologicalSorter(sources).static_order())
        for node in nodes:
            reached = hidden if node is root else 0
            for source, _ in node.next_functions:
                if source is not None:
                    leaf = self._leaf_at(source)
                    reached |= source.metadata[_KEY][1] if leaf is None else self._bit_of(leaf)
            link(node)
            node.metadata[_KEY] = (self._token, reached, value)
        return reached

    def measure(self, loss: Tensor, pending: list[Pending[object]], cleanup: ExitStack) -> list[Node]:
        """Copy the graph. As the backward pass runs, ``pending`` gets the readings that fill in the copy."""
        records = {}
        for node in _all_nodes(loss.grad_fn):
            label = self.label_of(node)
            record = records[node] = Node(type(node).__name__, label[1] if label else None)
            record.backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
            if (leaf := self._leaf_at(node)) is not None:
                record.parameter = self._bit_of(leaf)
            else:
                cleanup.callback(node.register_hook(partial(_note_gradients, record, pending)).remove)
        for node, record in records.items():
            record.edges = [None if source is None else (records[source], slot) for source, slot in node.next_functions]
        return list(records.values())


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors whose ``.grad`` a backward pass from the loss would write."""
    leaves = [node.variable for node in walk([loss.grad_fn], _MAX_NODES).nodes if hasattr(node, "variable")]
    return [loss] if loss.is_leaf and loss.requires_grad else leaves


def _note_gradients(
    record: Node, pending: list[Pending[object]], outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor | None]
) -> None:
    # Reading a gradient costs about as much as computing it, so the same numbers are read once.
    outgoing = incoming if record.name in _REARRANGING else outgoing
    distinct = {id(gradient): gradient for gradient in (*incoming, *outgoing)}
    readings = {key: largest(gradient) for key, gradient in distinct.items()}
    record.incoming, record.outgoing = [], []
    for sizes, gradients in ((record.incoming, incoming), (record.outgoing, outgoing)):
        pending += [readings[id(gradient)].then(sizes.append) for gradient in gradients]


def _all_nodes(root: Any, wanted: Callable[[Any], bool] | None = None) -> list[Any]:
    nodes, complete = walk([root], _MAX_NODES, wanted)
    if not complete:
        raise too_large()
    return nodes
