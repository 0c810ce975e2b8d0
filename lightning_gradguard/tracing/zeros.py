"""Finds the operation at which a real gradient becomes zero, or mere rounding noise."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lightning_gradguard.source.builders import arguments_given, builder_of
from lightning_gradguard.source.conditions import has_scheduled_factor
from lightning_gradguard.source.locate import locate_function
from lightning_gradguard.tracing.cause import Cause, Kind, place
from lightning_gradguard.tracing.record import BATCH, Node, Pass, Trace, Value, ancestors
from lightning_gradguard.tracing.terms import Terms

_NOISE = 1e4
# Queries and keys of healthy models start with gradients this much smaller than those around them.
_ATTENTION_NOISE = 1e6
_MAX_SHIFTS = 64
_MAX_WAYS = 64
_ATTENTION = re.compile("softmax|attention")
_MASKING = re.compile("softmax|attention|^where|^masked_fill")
_HINGES = re.compile("relu|clamp|clip|^max|margin|hinge")
_FLATTENING = re.compile("norm|^(sigmoid|tanh)_?$")
_PRODUCTS = re.compile(r"^(mul_?|linear|bilinear|matmul|b?mm|addmm|einsum|conv.*|dropout.*)$")
_DEADENING = re.compile("relu|threshold|clamp|clip|^sub_?$")
_SHIFTS = re.compile("^(Add|Sub|Expand|Repeat)Backward")
_SHIFT_INVARIANT = re.compile("softmax|cross_entropy|_norm$")
_JOINS = re.compile("^(Cat|Stack|CopySlices|IndexPut)")
_VIEWS = re.compile("^(View|Reshape|UnsafeView|Clone|ToCopy|Permute|Transpose|Squeeze|Unsqueeze|Cat|Stack|CopySlices)")
_SATURATED = "bring its input back into range: check the initial values, the scale of the data and the learning rate"
_CANCELLED = "the gradients of two ways cancel exactly here", "check that the two operands are not the same value"
_REASONS = (
    (
        r"^(relu6?|threshold)_?$",
        "dead ReLU: none of its inputs is positive",
        "check the biases and the learning rate, or use `LeakyReLU`",
    ),
    (
        r"^(clamp|clip|hardtanh|hardsigmoid|minimum|maximum|min$|max$)",
        "saturated clamp: every input is outside its range",
        _SATURATED,
    ),
    (r"^(sigmoid|tanh|exp|softplus|gelu|silu|elu|mish|hardswish)_?$", "`{name}` is saturated", _SATURATED),
    (
        r"^(round|floor|ceil|trunc|sign|sgn|heaviside|floordiv|div)",
        "`{name}` is flat between its steps",
        "use a smooth stand-in, or a straight-through estimator: `x + (f(x) - x).detach()`",
    ),
    (
        r"^(normal|bernoulli|poisson|uniform)_?$",
        "`{name}` draws a sample, which has no slope",
        "reparameterise: `mean + std * torch.randn_like(std)`, or `rsample()`",
    ),
    (
        "softmax",
        "a softmax over one element is constant, as is a saturated one, or its sum",
        "check its `dim` and the shape and scale of its input",
    ),
    (
        "attention",
        "attention to a single key, or to identical ones, ignores queries and keys",
        "check the shape of the keys, and the mask",
    ),
    (
        "norm",
        "normalising over one or two elements, or removing a constant, leaves next to nothing of the input",
        "check which dimensions are normalised",
    ),
    (r"^(setitem|fill|copy|zero|index_put|index_fill)_$", "this overwrites the value", "write to a copy, or add to it"),
    (
        "^(cross_entropy|nll_loss)",
        "no target counts: each is `ignore_index`, has a weight of zero, or is predicted with certainty",
        "check the labels that reach the loss, and how they are masked and truncated",
    ),
    (
        "^ctc_loss",
        "no sample has an alignment, and `zero_infinity` hides that",
        "check that the inputs have at least as many frames as the targets have labels",
    ),
    (r"^nan_to_num", "every value is NaN or infinite, and is replaced", "find where they stop being finite"),
    (r"^sub_?$", *_CANCELLED),
    (r"^(where|masked_fill)", "the mask never selects this value", "check the mask, and which way round it is meant"),
    (_PRODUCTS.pattern, "multiplied by zero", "check the other factor"),
)


@dataclass(frozen=True)
class _Drop:
    """A place where the gradient shrinks by ``factor``."""

    node: Node
    factor: float
    how: str = "operation"


_State = tuple[Node, bool, bool]
"""A node on the way, whether the way has met the batch, and whether the gradient is exactly zero."""
_Found = tuple[_Drop | None, int]
"""The worst drop from some node on, and how far away it is."""


def causes_of_zeros(trace: Trace, wanted: int, exact: int) -> Iterator[Cause]:
    """One cause for each parameter that the backward pass reached with nothing to give.

    Args:
        trace: A deep trace.
        wanted: The parameters to explain.
        exact: Those among them whose gradient is exactly zero or None, rather than tiny.
    """
    for backward in trace.passes:
        search, described = _Search(backward), {}
        for node in backward.nodes:
            if node.parameter & wanted:
                drop = search.worst_drop(node, bool(node.parameter & exact))
                if drop is not None and drop.node.value is not None:
                    wanted &= ~node.parameter
                    key = drop.node, drop.how, bool(node.parameter & exact)
                    if key not in described:
                        described[key] = _describe(trace, search, drop, key[2])
                    yield replace(described[key], parameters=node.parameter)


class _Search:
    def __init__(self, backward: Pass) -> None:
        self.terms = Terms(backward.loss)
        self._feeds: dict[Node, list[tuple[Node, int, float]]] = {}
        self._worst: dict[_State, _Found | None] = {}
        for node in backward.nodes:
            for edge, size in zip(node.edges, node.outgoing or [None] * len(node.edges), strict=False):
                if edge is not None:
                    self._feeds.setdefault(edge[0], []).append((node, edge[1], size or 0.0))

    def worst_drop(self, parameter: Node, exact: bool) -> _Drop | None:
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

    def _best(self, state: _State, drops: list[_Drop], onward: list[_State]) -> _Found | None:
        """None if a small gradient came all the way. It is real, though other ways give nothing."""
        node, met_batch, exact = state
        further = [self._worst[each] for each in onward]
        if None in further or (node not in self._feeds and met_batch and not exact):
            return None
        found = [(drop, 0) for drop in drops] + [(drop, far + 1) for drop, far in filter(None, further) if drop]
        # A join only hands on the part of a gradient that is zero already.
        return max(found, key=lambda it: (not _JOINS.match(it[0].node.name), it[0].factor, -it[1]), default=(None, 0))

    def _step(self, node: Node, met_batch: bool, exact: bool) -> tuple[list[_Drop], list[_State]]:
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
                drops.append(_Drop(meeting or node, factor, "cancellation" if meeting else "hook"))
                continue
            for consumer, size in parts:
                factor = _ratio(max((s or 0.0 for s in consumer.incoming), default=0.0), size)
                if factor >= _NOISE and (remover := self._shift_remover(consumer)) is not None:
                    drops.append(_Drop(remover, factor, "shift"))
                elif factor == math.inf or factor >= _noise_threshold(consumer):
                    drops.append(_Drop(consumer, factor))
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


def _describe(trace: Trace, search: _Search, drop: _Drop, exact: bool) -> Cause:
    node, certain = drop.node, True
    if drop.how == "operation" and _JOINS.match(node.name):
        node, certain = search.after_views(node), False
    value = node.value or drop.node.value
    assert value is not None
    met = _is_met_margin(value, search.terms)
    kind: Kind = "satisfied" if met or value in search.terms.graded else "zero" if exact else "noise"
    location, notes, factor = None, [], 0
    stack = value.site.stack
    by_number = value.name.strip("_") in ("mul", "rmul") and len(value.inputs) == 1
    scheduled = by_number and bool(stack) and has_scheduled_factor(stack[0])
    by_inputs = drop.how == "cancellation" or any(0 in source.shape for source in value.inputs)
    if value.unseen:
        label, certain = "the gradient becomes zero inside this call", False
        hint = "check the code that it runs, which is not traced"
    elif met:
        label = "every sample already meets this margin, so the term is zero"
        hint = "check its sign and the order of its operands; if they are right, use a wider margin or harder samples"
    elif scheduled:
        label, hint = (
            "this factor is zero for now, by the epoch or step",
            "nothing, if this part is meant to start later",
        )
    elif drop.how == "cancellation" and "norm" in value.name:
        label, hint = _reason(value.name)
    elif drop.how == "cancellation":
        label, hint = _CANCELLED
    elif drop.how == "shift":
        label = f"`{value.name}` removes what is added equally to all its inputs"
        hint = "put a nonlinearity in between, or add this term afterwards"
    elif any(0 in source.shape for source in value.inputs):
        label, hint = "the input is empty, so the value is not used", "check the mask or slice that selects it"
    elif drop.how == "hook":
        label, hint, certain = "a hook on this tensor zeroes its gradient", "check the hooks on it", False
        if value.hooked_at:
            label, stack, certain = "this hook zeroes the gradient", value.hooked_at, True
    elif not certain:
        label, hint = "this part of the joined tensor is not used", "check the slices and masks that follow"
    elif node.backward is not None:
        location = locate_function(node.backward)
        label, hint = "this `backward` returns None or zeros for the input", "return one gradient for each input"
    else:
        zero = _zero_factor(value)
        if zero is not None and zero.state and zero.real:
            kind, factor = "zero weights", zero.real
            notes.append(f"the other factor is `{trace.names(zero.real)[0]}`, which is all zeros")
        elif zero is not None and zero.flow > BATCH and zero.site.stack and zero.smooth:
            value = zero
        by_inputs = zero is not None and zero.flow == BATCH
        value = _dead_origin(value)
        stack = value.site.stack
        # Only a division that rounds is flat.
        rounds = not value.name.startswith("div") or node.name.endswith(("2", "3"))
        label, hint = _reason(value.name if rounds else "mul")
    if value.site.in_torch_layer:
        notes.append(f"the operation is `{value.name}`, in `{value.site.module}`")
    label = "probably the cause: " * (not certain) + label
    where = place(stack, location)
    by_settings = where["call"] and not (by_inputs or _MASKING.search(value.name)) and arguments_given(stack)
    return Cause(
        kind=kind,
        parameters=0,
        label=label,
        hint=hint,
        notes=notes,
        certain=certain,
        factor=factor,
        scheduled=scheduled,
        outside_hint=f"check {{given}}; {hint}" if hint.startswith(("check", "bring")) else "",
        built=builder_of(value.site.module or "", trace.classes) if by_settings else None,
        **where,
    )


def _is_met_margin(value: Value, terms: Terms) -> bool:
    """A hinge that only terms of zero are made from, with no layer in between."""
    if not _HINGES.search(value.name) or not value.flow & BATCH:
        return False
    made = [term for term in terms.graded if term.real & value.real and value in ancestors([term])]
    layers = [each for each in ancestors(made) if each.applies_weights and each.index > value.index]
    return bool(made) and all(term.largest == 0 for term in made) and value not in ancestors(layers)


def _zero_factor(value: Value) -> Value | None:
    """For a product, the value at which its all-zero factor first became zero."""
    origin = None
    while origin is not None or _PRODUCTS.match(value.name):
        # A bias of zeros is no factor.
        zeros = [source for source in value.inputs[:2] if source.largest == 0]
        if not zeros:
            break
        origin = value = max(zeros, key=lambda source: (not source.state, source.flow > BATCH))
    return origin


def _dead_origin(value: Value) -> Value:
    """A square or a second ReLU is flat at zero only because an earlier operation left it nothing else."""
    origin = value
    while zeros := [source for source in value.inputs if source.largest == 0 and source.real and not source.state]:
        value = zeros[0]
        if _DEADENING.match(value.name) and value.site.stack and any(source.largest for source in value.inputs):
            origin = value
    return origin


def _reason(name: str) -> tuple[str, str]:
    for pattern, label, hint in _REASONS:
        if re.search(pattern, name):
            return label.format(name=name), hint
    return f"`{name}` gets a gradient but passes on zero", "check its inputs: it is flat where they lie"
