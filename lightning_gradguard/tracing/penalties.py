"""A step as it would be without the penalties on weights, which give a gradient whatever the data does."""

from __future__ import annotations

import re
from dataclasses import replace

from lightning_gradguard.tracing.record import BATCH, MAX_OPERATIONS, Pass, Site, Trace, Value, ancestors, union
from lightning_gradguard.tracing.terms import Terms

_RANDOM = re.compile("rand.*|normal_?|uniform_?|bernoulli_?|multinomial")


def without_penalties(trace: Trace) -> Trace:
    """Noise counts as data, since it is all that a generator gets."""
    data: set[Value] = set()
    for value in trace.values:
        if value.flow & BATCH or _RANDOM.fullmatch(value.name) or not data.isdisjoint(value.inputs):
            data.add(value)
    terms = [Terms(loss) for loss in trace.losses]
    losses = [_sum_of([term for term in (*each.graded, *each.constant) if term in data]) for each in terms]
    kept = data | set(ancestors(losses))
    # The gradient still passes through the sums that hold a penalty, but they are no use of the weights.
    totals = {total for each in terms for total in each.sums}
    for value in trace.values:
        if not totals.isdisjoint(value.inputs):
            totals.add(value)
    totals.difference_update(ancestors(losses))
    passes = [
        Pass(loss, [node for node in backward.nodes if node.value is None or node.value in kept])
        for loss, backward in zip(losses, trace.passes, strict=True)
    ]
    return replace(
        trace, values=[value for value in trace.values if value in kept and value not in totals], passes=passes
    )


def with_gradient(trace: Trace) -> int:
    """The parameters to which some operation of a deep trace gave more than zeros."""
    nodes = (node for backward in trace.passes for node in backward.nodes)
    sent = (pair for node in nodes for pair in zip(node.edges, node.outgoing, strict=False))
    return union(edge[0].parameter for edge, size in sent if edge is not None and size)


def _sum_of(terms: list[Value]) -> Value:
    flow, real = union(term.flow for term in terms), union(term.real for term in terms)
    return Value(MAX_OPERATIONS + 1, "add", Site(), tuple(terms), flow, real)
