"""Finds where the NaN or Inf that reached a loss or a gradient was born."""

from __future__ import annotations

import math
from typing import Literal

from lightning_gradguard.common.records import record
from lightning_gradguard.tracing.record import BATCH, Node, Pass, Trace, Value, ancestors

_FILLING = ("masked_fill", "full", "new_full", "where", "fill", "setitem", "tensor", "pad", "index_put", "scatter")
_LOOK_BACK = 4
_NEARLY_OVERFLOWED = 1e30


@record
class Birth:
    """The origin of a non-finite value.

    Attributes:
        value: The first bad value; in the backward pass, the one whose operation has the bad derivative.
        backward: The ``backward`` function, if that operation is a custom ``autograd.Function``.
        masked: The infinity was put there on purpose, and this operation could not digest it.
    """

    place: Literal["batch", "weights", "forward", "backward"]
    value: Value
    is_nan: bool
    backward: object = None
    masked: bool = False


def find_birth(trace: Trace) -> Birth | None:
    """Search a deep trace. Only values on the way to a bad result are met, so a healthy ``-inf`` mask never is."""
    for backward in trace.passes:
        birth = _in_forward(backward.loss) if _is_bad(backward.loss.largest) else _in_backward(backward)
        if birth is not None:
            return None if _may_be_received(birth, trace, backward) else birth
    # A replay ends early where the step would communicate with other ranks.
    return None if trace.passes else find_birth_before_exception(trace)


def find_birth_before_exception(trace: Trace) -> Birth | None:
    """For a step that raised on meeting a NaN, and so has no loss."""
    bad = [value for value in trace.values if _is_nan(value.largest)]
    bad = bad or [value for value in trace.values if _is_bad(value.largest) and not _is_mask(value)]
    return _in_forward(bad[-1]) if bad else None


def is_independent(birth: Birth) -> bool:
    """Whether it arose in the forward pass, with no NaN or Inf anywhere behind it."""
    behind = (value for value in ancestors(birth.value.inputs) if not _is_mask(value))
    return birth.place == "forward" and not any(_is_bad(value.largest) for value in behind)


def _may_be_received(birth: Birth, trace: Trace, backward: Pass) -> bool:
    """A NaN that comes from another rank seems to be born in the first operation that meets it."""
    value = birth.value
    if birth.place not in ("forward", "backward"):
        return False
    # A collective writes to its tensors unseen, and may have a counterpart in the backward pass.
    latest = value if birth.place == "forward" else backward.loss
    if value.name == "redistribute" or (trace.communicated is not None and trace.communicated <= latest.index):
        return True
    placements = {each.placements for each in (value, *value.inputs)} - {""}
    return bool(placements) and (birth.place == "backward" or len(placements) > 1 or "Partial" in str(placements))


def _in_forward(value: Value) -> Birth:
    while nans := [source for source in value.inputs if _is_nan(source.largest)]:
        value = min(nans, key=_index)
    overflow = _overflow_behind(value)
    if overflow is None and not _is_nan(value.largest):
        return _born(_first_infinity(value, {}))
    if overflow is None:
        return _born(value, masked=any(_is_bad(source.largest) for source in value.inputs))
    return _born(overflow)


def _born(value: Value, masked: bool = False) -> Birth:
    is_nan = _is_nan(value.largest)
    if value.name:
        return Birth("forward", value, is_nan, masked=masked)
    return Birth("batch" if value.flow & BATCH and not value.state else "weights", value, is_nan)


def _overflow_behind(value: Value) -> Value | None:
    """The first computed infinity near a value. A division can hide one as a zero, which then meets a logarithm."""
    origins: dict[Value, Value] = {}
    found = _overflow_near(value, origins)
    while found is not None and found is not value:
        value, found = found, _overflow_near(found, origins) or found
    if found is None:
        return None
    # A sum can overflow on exponentials that just fit.
    huge = [s for s in found.inputs if s.name.startswith("exp") and (s.largest or 0) > _NEARLY_OVERFLOWED]
    return huge[0] if huge else found


def _overflow_near(value: Value, origins: dict[Value, Value]) -> Value | None:
    nearby, found = {value}, []
    for _ in range(_LOOK_BACK + 1):
        found += [_first_infinity(near, origins) for near in nearby if near.largest == math.inf]
        nearby = {source for near in nearby if not near.state for source in near.inputs}
    return min((origin for origin in set(found) if not _is_mask(origin)), key=_index, default=None)


def _first_infinity(value: Value, origins: dict[Value, Value]) -> Value:
    """``origins`` holds the answers so far, so that no way is walked twice."""
    way = []
    while value not in origins and (infinite := [source for source in value.inputs if _is_bad(source.largest)]):
        way.append(value)
        computed = [source for source in infinite if not _is_mask(source)]
        value = min(computed or infinite, key=_index)
    origin = origins.get(value, value)
    origins.update(dict.fromkeys(way, origin))
    return origin


def _is_mask(value: Value) -> bool:
    """An infinity that was written, not computed."""
    if value.largest != math.inf:
        return False
    written = any(map(math.isinf, value.numbers)) or value.name.startswith(_FILLING)
    return not value.flow or (written and not any(_is_bad(s.largest) and s.flow for s in value.inputs))


def _in_backward(backward: Pass) -> Birth | None:
    born = [node for node in backward.nodes if node.value is not None and _gives_birth(node)]
    if not born:
        return None
    node = max(born, key=lambda node: node.value.index if node.value else 0)
    assert node.value is not None
    overflow = _overflow_behind(node.value)
    if overflow is not None and overflow is not node.value:
        return _born(overflow)
    # A NaN in a branch that `where` or a mask leaves out of the loss still enters the gradient of a product.
    if nans := [source for source in node.value.inputs if _is_nan(source.largest)]:
        return _in_forward(nans[0])
    return Birth("backward", node.value, any(map(_is_nan, node.outgoing)), node.backward)


def _gives_birth(node: Node) -> bool:
    sent = [size for size, edge in zip(node.outgoing, node.edges, strict=False) if edge is not None]
    return any(map(_is_bad, sent)) and not any(map(_is_bad, node.incoming))


def _index(value: Value) -> int:
    return value.index


def _is_bad(size: float | None) -> bool:
    return size is not None and not math.isfinite(size)


def _is_nan(size: float | None) -> bool:
    return size is not None and math.isnan(size)
