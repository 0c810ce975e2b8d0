"""Which parameters lie on which ways through a step. A fault explains only what it lies in the way of."""

from __future__ import annotations

from lightning_gradguard.tracing.record import BATCH, Trace, Value, ancestors, union
from lightning_gradguard.tracing.terms import Terms


def is_bypassed(trace: Trace, stuck: int) -> bool:
    """Whether the batch reaches a loss through a layer that learns, on a way that meets none of the stuck ones."""
    # The values on such a way, and whether it has passed that layer.
    free: dict[Value, bool] = {}
    for value in trace.values:
        weights = [source for source in value.inputs if not source.flow & BATCH]
        if not value.flow & BATCH or any(source.flow & stuck for source in weights):
            continue
        ways = [free[source] for source in value.inputs if source in free]
        if ways or not value.inputs:
            free[value] = bool(value.real) and (any(ways) or any(source.real for source in weights))
    return any(free.get(term, False) for loss in trace.losses for term in Terms(loss).graded)


def downstream_of(trace: Trace, parameters: int) -> int:
    """The parameters of the operations through which the gradient of these must pass."""
    on_way = (value for value in trace.values if any(s.real & parameters and s.flow & BATCH for s in value.inputs))
    return union(source.real for value in on_way for source in value.inputs if source.state)


def cut_along_with(trace: Trace, parameters: int) -> int:
    """The parameters that are cut off on a way to the loss that carries the values of these but not their gradient."""
    on_way = (value for value in ancestors(trace.losses) if value.smooth and value.flow & parameters & ~value.real)
    return union(source.real & ~value.real for value in on_way for source in value.inputs)
