"""The finished autograd graph of a loss. Names, edges and shapes cost no run of anything, and touch no saved tensor."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from torch import nn

from lightning_gradguard.common.nodes import DDP_SINK, Walk
from lightning_gradguard.common.records import record
from lightning_gradguard.tracing.sharding import PASSING, Gathered

_DIMS = ("dim", "dims", "dim0", "dim1")
_SUFFIX = re.compile(r"Backward\d*$")
_UNSIGNED = 2**64
_UNSHARDED = Gathered()
_ADDING = frozenset({"Add", "Sub", "Rsub", "Stack", "Cat"})
_SCALING = frozenset({"Mul", "Div", "Dot", "Mv"})
_ROOTS = frozenset({"Sqrt", "Log", "Log1P", "Log2", "Log10"})
_FLAT = frozenset({"Round", "Floor", "Ceil", "Trunc", "Sign", "RoundedDiv", "Bernoulli", "Normal", "Poisson"})
_ROUNDED_DIVISIONS = ("DivBackward2", "DivBackward3")
RESHAPES = frozenset({
    "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Permute", "Transpose", "T",
})  # fmt: skip
"""Give each number of their input once."""
SELECTIONS = frozenset({"Slice", "Select", "Index", "IndexSelect", "MaskedSelect", "Split", "SplitWithSizes", "Unbind"})
"""Give some of the numbers of their input."""
_LINEAR = RESHAPES | {"Sum", "Mean", "Nansum", "Neg", "Expand", "Redistribute", "_ToTorchTensor", "_FromTorchTensor"}
_LAYER = re.compile(
    "Addmm|Mm|Bmm|Baddbmm|Linear|.*(Convolution|Embedding|Rnn|Lstm|Attention|(Batch|Layer|Group)Norm).*"
)
COMPILED = "CompiledFunction"
_MAX_TAIL = 300


@dataclass(slots=True, eq=False)
class Operation:
    """A node of the graph.

    Attributes:
        name: As ``Add`` for ``AddBackward0``. ``Leaf`` is a tensor that collects a gradient, ``Parameter`` such a one
            of that class, and ``Unread`` stands for what lies beyond the limit of the walk.
        shape: That of its first result.
        inputs: One for each tensor that it took; None for one without a gradient.
        parameter: The name of a leaf that the model is known to have.
        dims: The axes along which it works: those that it swaps, their new order, a recurrent layer's time.
        later_results: The shape of each input that is not the first result of its operation, by its position.
    """

    name: str
    shape: tuple[int, ...] = ()
    inputs: list[Operation | None] = field(default_factory=list)
    parameter: str = ""
    dims: tuple[int, ...] = ()
    later_results: dict[int, tuple[int, ...]] = field(default_factory=dict)

    @property
    def graded(self) -> list[Operation]:
        """The inputs that have a gradient."""
        return [source for source in self.inputs if source is not None]

    @property
    def is_layer(self) -> bool:
        """Whether it is of a kind that applies weights."""
        return _LAYER.fullmatch(self.name) is not None

    def before(self, passing: Set[str]) -> Operation:
        """Itself, or what lies behind a chain of operations with these names and one graded input each."""
        operation = self
        while operation.name in passing and len(graded := operation.graded) == 1:
            operation = graded[0]
        return operation


@record
class Terms:
    """The addends of a loss, through sums, means and constant factors.

    Attributes:
        graded: Those that have a gradient.
        sums: The additions.
    """

    graded: Sequence[Operation]
    sums: Sequence[Operation]


@record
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

    @cached_property
    def form(self) -> tuple[object, ...]:
        """Equal for graphs of the same operations, shapes and edges, as those of most batches are."""
        place: dict[Operation | None, int] = {operation: at for at, operation in enumerate(self.operations)}
        forms = (
            (each.name, each.shape, each.dims, *map(place.get, each.inputs), *each.later_results.items())
            for each in self.operations
        )
        return tuple(self.samples), *forms

    @cached_property
    def terms(self) -> Terms:
        return self._terms(frozenset())

    @cached_property
    def terms_under_roots(self) -> Terms:
        """Also of a single number of which a root or a logarithm is taken."""
        return self._terms(_ROOTS)

    @cached_property
    def tail(self) -> dict[Operation, list[Operation]]:
        """The operations from the model's last layers to the loss, each with those that take its result."""
        tail: dict[Operation, list[Operation]] = {self.loss: []}
        pending = [self.loss]
        for operation in pending:
            ends = operation.is_layer or operation.name == COMPILED or len(tail) > _MAX_TAIL
            for source in () if ends else dict.fromkeys(operation.graded):
                pending += [source] * (source not in tail)
                tail.setdefault(source, []).append(operation)
        return tail

    def takers(self, operation: Operation, passing: Set[str] = RESHAPES) -> list[Operation]:
        """The operations of the tail that take its result, directly or through some with these names."""
        pending = list(self.tail.get(operation, ()))
        for taker in pending:
            pending += [each for each in self.tail[taker] if each not in pending] if taker.name in passing else []
        return [taker for taker in pending if taker.name not in passing]

    @cached_property
    def without_slope(self) -> set[Operation]:
        """The operations from which every way to a leaf leads through one that passes on only zeros."""
        flat = {operation for operation in self.operations if operation.name in _FLAT}
        consumers: dict[Operation, list[Operation]] = {}
        for operation in self.operations if flat else ():
            for source in filter(None, operation.inputs):
                consumers.setdefault(source, []).append(operation)
        pending = list(flat)
        for operation in pending:
            for consumer in consumers.get(operation, ()):
                if consumer not in flat and flat.issuperset(filter(None, consumer.inputs)):
                    flat.add(consumer)
                    pending.append(consumer)
        return flat

    def _terms(self, roots: frozenset[str]) -> Terms:
        members = {self.loss: _parts(self.loss, roots)}
        pending = [self.loss]
        for operation in pending:
            fresh = [part for part in dict.fromkeys(members[operation]) if part not in members]
            members.update((part, _parts(part, roots)) for part in fresh)
            pending += fresh
        graded = [operation for operation, parts in members.items() if not parts]
        return Terms(graded, [operation for operation in members if operation.name in _ADDING])


@record
class Graphs:
    """The graphs that were read in a window. Most windows have none."""

    fresh: Sequence[LossGraph] = ()


def behind(starts: Sequence[Operation]) -> set[Operation]:
    """The operations and all that they were computed from."""
    found, pending = set(starts), list(starts)
    for operation in pending:
        fresh = {source for source in operation.inputs if source is not None} - found
        found |= fresh
        pending += fresh
    return found


def operations_of(walked: Walk, names: Mapping[int, str], gathered: Gathered = _UNSHARDED) -> dict[Any, Operation]:
    """That of each node, as it would be without DDP and FSDP."""
    read, nodes = set(walked.nodes), walked.nodes[:1]
    operations = {node: _operation(node, names, gathered) for node in nodes}
    unread = Operation("Unread")
    for node in nodes:
        operation = operations[node]
        for at, (source, result) in enumerate(node.next_functions if gathered.leaf_at(node) is None else ()):
            source, result = _past_strategy(source, result, gathered)
            if source in read and source not in operations:
                operations[source] = _operation(source, names, gathered)
                nodes.append(source)
            operation.inputs.append(None if source is None else operations.get(source, unread))
            if result:
                operation.later_results[at] = _shape(source, result)
        if len(operation.inputs) == 1 and operation.name in ("Add", "Sub", "Mul", "Div"):
            operation.inputs.append(None)  # the form that takes a number has no edge for it
    return operations


def signed(number: int) -> int:
    """A node reports a negative integer as an unsigned one."""
    return number - _UNSIGNED * (number >= _UNSIGNED // 2)


def _parts(operation: Operation, roots: frozenset[str]) -> list[Operation]:
    graded = operation.graded
    scales = (operation.name in _SCALING and len(graded) == 1) or (operation.name in roots and not operation.shape)
    return graded if scales or operation.name in _ADDING or operation.name in _LINEAR else []


def _past_strategy(node: Any, result: int, gathered: Gathered) -> tuple[Any, int]:
    while type(node).__name__ == DDP_SINK or (gathered.exists and type(node).__name__.startswith(PASSING)):
        node, result = node.next_functions[result]
    if not gathered.exists:
        return node, result
    # A frozen parameter is in the graph if it shares a flat one with others.
    leaf = None if node is None else gathered.leaf_at(node)
    return (None, 0) if leaf is not None and not leaf.requires_grad else (node, result)


def _operation(node: Any, names: Mapping[int, str], gathered: Gathered) -> Operation:
    shape = _shape(node, 0)
    if (leaf := gathered.leaf_at(node)) is not None:
        return Operation("Parameter" if isinstance(leaf, nn.Parameter) else "Leaf", shape, [], names.get(id(leaf), ""))
    name, has_dims = _kind_of(node.__class__)
    return Operation(name, shape, dims=_dims(node, name) if has_dims else ())


@lru_cache(maxsize=1024)
def _kind_of(kind: Any) -> tuple[str, bool]:
    name = "RoundedDiv" if kind.__name__ in _ROUNDED_DIVISIONS else _SUFFIX.sub("", kind.__name__)
    return name, any(hasattr(kind, f"_saved_{key}") for key in ("batch_first", "normalized_shape", *_DIMS))


def _shape(node: Any, result: int) -> tuple[int, ...]:
    results = node._input_metadata
    return () if not results or results[result].is_nested_tensor else tuple(results[result].shape)


def _dims(node: Any, name: str) -> tuple[int, ...]:
    if hasattr(node, "_saved_batch_first"):
        # oneDNN's layer is given an input that is already transposed.
        return (int(node._saved_batch_first and name != "MkldnnRnnLayer"),)
    if hasattr(node, "_saved_normalized_shape"):
        return tuple(range(-len(node._saved_normalized_shape), 0))
    saved = [getattr(node, f"_saved_{key}", None) for key in _DIMS]
    dims = (dim for each in saved for dim in (each if isinstance(each, tuple) else [each]))
    return tuple(signed(dim) for dim in dims if isinstance(dim, int))
