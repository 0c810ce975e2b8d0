"""Finds where two tensors with an entry for each sample make a table of all pairs by accident."""

from __future__ import annotations

import math
from itertools import combinations

import numpy as np

from lightning_gradguard.common.records import record
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.operations import DETACHES, RESHAPES
from lightning_gradguard.tracing.record import Trace, Value, ancestors

Shape = tuple[int, ...]

_ARITHMETIC = frozenset({
    "add", "sub", "rsub", "mul", "div", "truediv", "min", "max", "minimum", "maximum", "where", "broadcast_tensors",
})  # fmt: skip
_REDUCTIONS = frozenset({"sum", "mean", "nansum", "nanmean", "std", "var"})
_ON_PAIRS = (
    "softmax",
    "logsumexp",
    "cumsum",
    "sort",
    "triu",
    "tril",
    "fill",
    "matmul",
    "mm",
    "cross_entropy",
    "linear",
)
_CONVERTED = ("tensor", "as_tensor")


@record
class Table:
    """The shapes of the two operands, that of the result, and where it is made."""

    shapes: tuple[Shape, Shape]
    shape: Shape
    stack: Stack


def doubled_axis(given: Shape, result: Shape) -> int:
    """The length of an axis that a broadcast gives a second time, or zero."""
    own = (1,) * (len(result) - len(given)) + given
    return next((size for size, had in zip(result, own, strict=False) if had == 1 and size > 1 and size in given), 0)


def accidental_table(trace: Trace) -> Table | None:
    """The first one that reaches a loss."""
    values = sorted(ancestors(trace.losses), key=lambda value: value.index)
    tables = {value: pair for value in values if (pair := _crossed(value))}
    # Whoever compares a tensor with itself is after pairs.
    if any(_origin(one) is _origin(other) for one, other in tables.values()):
        return None
    suspects = {value: pair for value, pair in tables.items() if _is_accident(*pair)}
    for value, (one, other) in suspects.items():
        shape = np.broadcast_shapes(one.shape, other.shape)
        if _is_only_averaged(trace, value, doubled_axis(one.shape, shape), set(values), list(suspects)):
            return Table((one.shape, other.shape), shape, value.site.stack)
    return None


def _crossed(value: Value) -> tuple[Value, Value] | None:
    """Two operands that have one axis in different places."""
    name = value.name.rstrip("_")
    compares = name in ("eq", "ne", "lt", "gt", "le", "ge")
    for one, other in (
        combinations(value.inputs, 2) if name in _ARITHMETIC or name.endswith("_loss") or compares else ()
    ):
        try:
            shape = np.broadcast_shapes(one.shape, other.shape)
        except ValueError:
            continue
        if doubled_axis(one.shape, shape) == doubled_axis(other.shape, shape) > 0:
            return one, other
    return None


def _is_accident(one: Value, other: Value) -> bool:
    """Both begin with the axis of the samples, and one has an axis less."""
    longer, shorter = sorted((one, other), key=lambda value: -len(value.shape))
    if len(longer.shape) == len(shorter.shape) or longer.shape[0] != shorter.shape[0] or longer.shape[0] == 1:
        return False
    # Two sets of predictions, as the positives' and the negatives' scores, are given a new axis in order to be paired.
    paired = one.real and other.real and (longer.name == "unsqueeze" or _adds_axis(longer))
    return _is_data(one) and _is_data(other) and not paired


def _is_data(value: Value) -> bool:
    return not _origin(value).state and (
        bool(value.flow) or any(each.name in _CONVERTED for each in ancestors([value]))
    )


def _origin(value: Value) -> Value:
    while value.inputs and (value.name in RESHAPES | DETACHES or _adds_axis(value)):
        value = value.inputs[0]
    return value


def _adds_axis(value: Value) -> bool:
    return (
        value.name == "getitem"
        and len(value.inputs) == 1
        and math.prod(value.shape) == math.prod(value.inputs[0].shape)
    )


def _is_only_averaged(trace: Trace, table: Value, length: int, used: set[Value], suspects: list[Value]) -> bool:
    def is_table(value: Value) -> bool:
        return value.shape.count(length) > 1

    pending = [table] if is_table(table) else []
    for value in pending:
        for taker in (each for each in trace.consumers.get(value, ()) if each in used and each not in pending):
            others = [each for each in taker.inputs if is_table(each) and each is not value]
            if any(set(suspects).isdisjoint(ancestors([each])) for each in others):
                return False
            if any(part in taker.name for part in _ON_PAIRS):
                return False
            if is_table(taker):
                pending.append(taker)
            elif taker.name in _REDUCTIONS:
                # A sum over one of the two axes under a logarithm is a density, or a set at risk.
                if length in taker.shape and _goes_into_logarithm(trace, taker):
                    return False
            elif taker.name not in RESHAPES and not taker.name.endswith(("_loss", "_logits")):
                return False
    return True


def _goes_into_logarithm(trace: Trace, value: Value, steps: int = 3) -> bool:
    takers = [each for each in trace.consumers.get(value, ()) if each.shape == value.shape] if steps else []
    return any(each.name.startswith("log") or _goes_into_logarithm(trace, each, steps - 1) for each in takers)
