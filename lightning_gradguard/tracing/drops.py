"""Finds the node of a deep trace at which a real gradient drops to zero, or to mere rounding noise."""

from __future__ import annotations

import heapq
import math
import re
from typing import Literal

from lightning_gradguard.common.records import record
from lightning_gradguard.tracing.record import BATCH, Node, Pass
from lightning_gradguard.tracing.terms import Terms

_NOISE = 1e4
# Queries and keys of healthy models start with gradients this much smaller than those around them.
_ATTENTION_NOISE = 1e6
_MAX_SHIFTS = 64
_MAX_WAYS = 64
_ATTENTION = re.compile("softmax|attention")
_FLATTENING = re.compile("norm|^(sigmoid|tanh)_?$")
_SHIFTS = re.compile("^(Add|Sub|Expand|Repeat)Backward")
_SHIFT_INVARIANT = re.compile("softmax|cross_entropy|_norm$")
JOINS = re.compile("^(Cat|Stack|CopySlices|IndexPut)")
_VIEWS = re.compile("^(View|Reshape|UnsafeView|Clone|ToCopy|Permute|Transpose|Squeeze|Unsqueeze|Cat|Stack|CopySlices)")


@record
class Drop:
    """A place where the gradient shrinks by ``factor``."""

    node: Node
    factor: float
    how: Literal["operation", "cancellation", "hook", "shift"] = "operation"


_State = tuple[Node, bool, bool]
"""A node on the way, whether the way has met the batch, and whether the gradient is exactly zero."""
_Found = tuple[Drop | None, int]
"""The worst drop from some node on, and how far away it is."""


class DropSearch:
    def __init__(self, backward: Pass) -> None:
        self.terms = Terms(backward.loss)
        self._feeds: dict[Node, list[tuple[Node, int, float]]] = {}
        self._worst: dict[_State, _Found | None] = {}
        for node in backward.nodes:
            for edge, size in zip(node.edges, node.outgoing or [None] * len(node.edges), strict=False):
                if edge is not None:
                    self._feeds.setdefault(edge[0], []).append((node, edge[1], size or 0.0))

    def worst_drop(self, parameter: Node, exact: bool) -> Drop | None:
        """Walk from a parameter towards the loss, as far as the gradient stays negligible."""
        # What lies beyond a node is the same for all parameters, so it is worked out once.
        start = parameter, False, exact
        pending, steps = [start], {}
        while pending:
            state = pending[-1]
            if state in self._worst:
                pending.pop()
            elif state not in steps:
                steps[state] = self._step(*state)
                pending += steps[state][1]
            else:
                self._worst[state] = self._best(state, *steps.pop(state))
        found = self._worst[start]
        return found[0] if found else None

    def _best(self, state: _State, drops: list[Drop], onward: list[_State]) -> _Found | None:
        """None if a small gradient came all the way. It is real, though other ways give nothing."""
        node, met_batch, exact = state
        further = [self._worst[each] for each in onward]
        if None in further or (node not in self._feeds and met_batch and not exact):
            return None
        found = [(drop, 0) for drop in drops] + [(drop, far + 1) for drop, far in filter(None, further) if drop]
        # A join only hands on the part of a gradient that is zero already.
        return max(found, key=lambda it: (not JOINS.match(it[0].node.name), it[0].factor, -it[1]), default=(None, 0))

    def _step(self, node: Node, met_batch: bool, exact: bool) -> tuple[list[Drop], list[_State]]:
        """The drops between a node and its consumers, and the consumers whose own gradient is negligible."""
        slots: dict[int, list[tuple[Node, float]]] = {}
        for consumer, slot, size in self._feeds.get(node, []):
            slots.setdefault(slot, []).append((consumer, size))
        drops, onward = [], []
        for slot, parts in sorted(slots.items()):
            largest = max(size for _, size in parts)
            total = node.incoming[slot] if slot < len(node.incoming) else None
            factor = _ratio(largest, total or 0.0)
            if factor >= _NOISE and (total is not None or exact):
                cancelling = [consumer for consumer, size in parts if size > largest / _NOISE]
                meeting = self._meeting_point(cancelling) if len(cancelling) > 1 else None
                drops.append(Drop(meeting or node, factor, "cancellation" if meeting else "hook"))
                continue
            for consumer, size in parts:
                factor = _ratio(max((s or 0.0 for s in consumer.incoming), default=0.0), size)
                if factor >= _NOISE and (remover := self._shift_remover(consumer)) is not None:
                    drops.append(Drop(remover, factor, "shift"))
                elif factor == math.inf or factor >= _noise_threshold(consumer):
                    drops.append(Drop(consumer, factor))
                else:
                    onward.append((consumer, met_batch or _is_activation(consumer), exact))
        return drops, onward

    def after_views(self, node: Node) -> Node:
        while _VIEWS.match(node.name) and len(self._feeds.get(node, [])) == 1:
            node = self._feeds[node][0][0]
        return node

    def _shift_remover(self, node: Node) -> Node | None:
        """The softmax or normalisation after a broadcast, whose gradients sum to nothing."""
        if not _SHIFTS.match(node.name):
            return None
        for _ in range(_MAX_SHIFTS):
            if len(self._feeds.get(node, [])) != 1:
                break
            node = self._feeds[node][0][0]
            if node.value is not None and _SHIFT_INVARIANT.search(node.value.name):
                return node
            if not (_SHIFTS.match(node.name) or _VIEWS.match(node.name)):
                break
        return None

    def _meeting_point(self, nodes: list[Node]) -> Node | None:
        """The first operation that the ways through all these nodes lead to."""
        # Each node carries a bit for each way through it. In the order of the forward pass, the search ends early.
        ways = {node: 1 << index for index, node in enumerate(list(dict.fromkeys(nodes))[:_MAX_WAYS])}
        every = sum(ways.values())
        queue = sorted((_order(node), id(node), node) for node in ways)
        while queue:
            node = heapq.heappop(queue)[2]
            if ways[node] == every and node.value is not None:
                return node
            for consumer, _, _ in self._feeds.get(node, []):
                if ways[node] & ~ways.get(consumer, 0):
                    ways[consumer] = ways.get(consumer, 0) | ways[node]
                    heapq.heappush(queue, (_order(consumer), id(consumer), consumer))
        return None


def _order(node: Node) -> int:
    return node.value.index if node.value else -1


def _is_activation(node: Node) -> bool:
    """A penalty on the weights reaches the loss without passing one."""
    return node.value is not None and bool(node.value.flow & BATCH) and math.prod(node.value.shape) > 1


def _ratio(before: float, after: float) -> float:
    return before / after if after > 0 else math.inf if before > 0 else 0.0


def _noise_threshold(node: Node) -> float:
    """Only some operations leave noise where a gradient should be zero; a small factor elsewhere is just small."""
    name = node.value.name if node.value else ""
    return _ATTENTION_NOISE if _ATTENTION.search(name) else _NOISE if _FLATTENING.search(name) else math.inf
