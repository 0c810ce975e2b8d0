"""Follows the size of a gradient from the loss to a parameter."""

from __future__ import annotations

import math

from lightning_gradguard.common.records import record
from lightning_gradguard.tracing.operations import RESHAPES
from lightning_gradguard.tracing.record import BATCH, Node, Trace, Value, union
from lightning_gradguard.tracing.terms import Terms


@record
class Shrinkage:
    """The kind of operation that costs a gradient most of its size.

    Attributes:
        value: The result of the worst operation of that kind.
        count: How many of them lie on the way.
        digits: The powers of ten that they take together.
        gradual: No single operation takes half of all that is lost.
        scaled_digits: The powers of ten that learned scales take. They count towards nothing else.
    """

    value: Value
    count: int
    digits: float
    gradual: bool
    scaled_digits: float


def shrinkage(trace: Trace, parameter: int, scales: int) -> Shrinkage | None:
    """Walk from a parameter to the loss along the largest gradients. ``scales`` are the bits of learned factors."""
    for backward in trace.passes:
        strongest: dict[Node, tuple[float, Node]] = {}
        for node in backward.nodes:
            for edge, size in zip(node.edges, node.outgoing, strict=False):
                if edge is not None and size and size > strongest.get(edge[0], (0.0, node))[0]:
                    strongest[edge[0]] = size, node
        node_on_way = next((node for node in backward.nodes if node.parameter == parameter), None)
        in_loss = Terms(backward.loss).members
        lost: dict[Value, float] = {}
        while node_on_way in strongest:
            size, node_on_way = strongest[node_on_way]
            incoming, value = max((s or 0.0 for s in node_on_way.incoming), default=0.0), node_on_way.value
            if value is not None and 0 < incoming < math.inf and size < math.inf and value not in in_loss:
                lost[value] = lost.get(value, 0.0) + math.log10(incoming / size)
        scaled = sum(lost.pop(value) for value in list(lost) if _is_scaled(value, scales & ~parameter))
        by_kind: dict[str, float] = {}
        for value, digits in lost.items():
            by_kind[value.name] = by_kind.get(value.name, 0.0) + digits
        if by_kind:
            kind = max(by_kind, key=by_kind.__getitem__)
            worst = max((value for value in lost if value.name == kind), key=lost.__getitem__)
            count = sum(value.name == kind for value in lost)
            return Shrinkage(worst, count, by_kind[kind], 2 * max(lost.values()) < sum(lost.values()), scaled)
    return None


def _is_scaled(value: Value, scales: int) -> bool:
    multiplies = value.name in ("mul", "mul_", "addcmul", "einsum") or value.name.endswith("_norm")
    return multiplies and any(source.real & scales and not source.flow & BATCH for source in value.inputs)


def sees_batch(trace: Trace, parameter: int) -> bool:
    """Whether a parameter's own layer is fed data. One that makes a table of positions is not."""
    return any(value.flow & BATCH or value.name in RESHAPES for value in _uses(trace, parameter))


def upstream_of(trace: Trace, parameter: int) -> int:
    """The other parameters that feed the operations which use a parameter."""
    fed = (source for value in _uses(trace, parameter) for source in value.inputs if not source.state)
    return union(source.real for source in fed) & ~parameter


def _uses(trace: Trace, parameter: int) -> list[Value]:
    return [value for value in trace.values if any(each.state and each.real == parameter for each in value.inputs)]


def first_large_input(trace: Trace, limit: float) -> tuple[Value, Value] | None:
    """The first layer that is fed values above a limit, and those values."""
    for value in trace.values:
        if value.applies_weights:
            for source in value.inputs:
                if source.smooth and source.flow & BATCH and limit < (source.largest or 0) < math.inf:
                    return value, source
    return None
