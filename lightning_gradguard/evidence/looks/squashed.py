"""Probabilities in a place that is meant for logits."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.common.devices import Pending, known
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import Operation
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.look import KEEPING
from lightning_gradguard.source.frames import Stack

_INNER = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_OUTER = {
    "LogSoftmax": "softmax",
    "Softmax": "softmax",
    "Logsumexp": "softmax",
    "BinaryCrossEntropyWithLogits": "sigmoid",
    "LogSigmoid": "sigmoid",
    "Sigmoid": "sigmoid",
}
_WITHIN_RANGE = KEEPING | {"Mean", "Amax", "Max", "Clamp", "Cat", "Stack", "Gather"}
_RESAMPLING = ("Upsample", "Pool")
_MAX_STEPS = 32


@record
class Squashed:
    """The result of one softmax or sigmoid goes into another, at the loss.

    Attributes:
        width: The length of the axis of the outer one, if that is a softmax.
    """

    inner: str
    outer: str
    width: int
    inner_stack: Stack
    outer_stack: Stack


def read_squashed(live: LiveGraph) -> Iterator[Pending[Squashed]]:
    graph, seen = live.graph, set()
    for outer in graph.tail:
        if outer.name not in _OUTER or not outer.inputs[0] or not _is_prediction(live, outer):
            continue
        inner = probabilities_behind(live, outer.inputs[0])
        if inner is not None and inner not in seen:
            seen.add(inner)
            width = outer.shape[outer.dims[0]] if "Softmax" in outer.name and outer.shape else 0
            yield known(Squashed(_INNER[inner.name], _OUTER[outer.name], width, live.stack(inner), live.stack(outer)))


def probabilities_behind(live: LiveGraph, operation: Operation, steps: int = _MAX_STEPS) -> Operation | None:
    """The softmax or sigmoid whose results an operation gives, rearranged, averaged or made smaller."""
    if operation.name in _INNER:
        return operation
    keeps = operation.name in _WITHIN_RANGE or any(part in operation.name for part in _RESAMPLING)
    # A temperature makes them smaller. A larger factor gives bounded logits, which some recipes mean to have.
    if not steps or not ((keeps and None not in operation.inputs[:1]) or 0 < live.factor_of(operation) <= 1):
        return None
    found = [probabilities_behind(live, source, steps - 1) for source in operation.graded]
    return found[0] if found and all(found) else None


def _is_prediction(live: LiveGraph, operation: Operation) -> bool:
    """Attention weights and gates multiply other results of the model."""
    graph = live.graph
    if operation.name == "Logsumexp":
        return operation in graph.terms.graded
    gates = (taker.name == "Mul" and len(set(taker.graded)) > 1 for taker in graph.takers(operation))
    return operation.name not in _INNER or not any(gates)
