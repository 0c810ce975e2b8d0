"""What a backward pass goes through: which Functions, and which outputs of a call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from lightning_gradguard.common.nodes import walk
from lightning_gradguard.common.records import record
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.copying import Path, paths_in
from lightning_gradguard.probing.watching import on_return

Edge = tuple[Any, int]
"""A node, and the number of one of its outputs."""


@record
class Reach:
    """The graph behind some tensors. It keeps that graph alive, so it is not kept.

    Attributes:
        edges: The outputs that get a gradient.
        functions: The custom Functions, each with the outputs that get none.
        partial: There is more, inside a reentrant checkpoint or beyond the limit of the walk.
    """

    edges: Collection[Edge]
    functions: Mapping[type[Function], frozenset[Path]]
    partial: bool


def reach_of(outputs: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> Reach:
    """With ``inputs``, the Functions are only those that lie between them and the outputs."""
    nodes, complete = walk(output.grad_fn for output in outputs)
    edges = {(output.grad_fn, output.output_nr) for output in outputs}
    edges.update(edge for node in nodes for edge in node.next_functions)
    functions: dict[type[Function], frozenset[Path]] = {}
    for node in _leading_to(inputs, nodes) if inputs else nodes:
        if function := internals.function_of(node):
            numbers = range(internals.output_count(node))
            unused = frozenset[Path]((str(number),) for number in numbers if (node, number) not in edges)
            functions[function] = functions.get(function, unused) & unused
    return Reach(edges, functions, not complete or CheckpointFunction in functions)


def _leading_to(inputs: Sequence[Tensor], nodes: Sequence[Any]) -> list[Any]:
    users = defaultdict(list)
    for node in nodes:
        for source, _ in node.next_functions:
            users[source].append(node)
    leaves = {id(tensor) for tensor in inputs}
    pending = [tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None]
    pending += [node for node in nodes if id(getattr(node, "variable", None)) in leaves]
    found = set()
    for source in pending:
        fresh = [node for node in users.pop(source, ()) if node not in found]
        found.update(fresh)
        pending += fresh
    return [node for node in nodes if node in found]


class Returned:
    """Tells which outputs of a running ``forward`` no backward pass reaches."""

    def __init__(self, frame: FrameType) -> None:
        self._unreached: dict[Path, Edge] = {}
        self._compared = False
        on_return(frame, self._keep)

    @property
    def unused(self) -> frozenset[Path]:
        return frozenset(self._unreached if self._compared else ())

    def note(self, reach: Reach) -> None:
        self._compared = True
        unreached = () if reach.partial else self._unreached.items()
        self._unreached = {path: edge for path, edge in unreached if edge not in reach.edges}

    def _keep(self, result: object) -> None:
        with internals.unobserved():
            edges = {path: (tensor.grad_fn, tensor.output_nr) for path, tensor in paths_in(result)}
        self._unreached, self._compared = {path: edge for path, edge in edges.items() if edge[0] is not None}, False
