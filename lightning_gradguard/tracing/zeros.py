"""Says why a real gradient becomes zero, or mere rounding noise, at the operation that `drops.py` finds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from lightning_gradguard.findings import Location
from lightning_gradguard.source.builders import arguments_given, builder_of
from lightning_gradguard.source.conditions import has_scheduled_factor
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.source.locate import locate_function
from lightning_gradguard.tracing.cause import Cause, Kind, place
from lightning_gradguard.tracing.drops import JOINS, Drop, DropSearch
from lightning_gradguard.tracing.record import BATCH, Node, Trace, Value, ancestors
from lightning_gradguard.tracing.terms import Terms

_MASKING = re.compile("softmax|attention|^where|^masked_fill")
_HINGES = re.compile("relu|clamp|clip|^max|margin|hinge")
_PRODUCTS = re.compile(r"^(mul_?|linear|bilinear|matmul|b?mm|addmm|einsum|conv.*|dropout.*)$")
_DEADENING = re.compile("relu|threshold|clamp|clip|^sub_?$")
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


class _Blame(NamedTuple):
    """The value that is blamed, and the words for it.

    Attributes:
        stack, location: Where to point, if not at the value's own operation.
        zero: The factor that is all zeros, if the operation is a product.
    """

    value: Value
    label: str
    hint: str
    certain: bool = True
    stack: Stack = ()
    location: Location | None = None
    zero: Value | None = None


def causes_of_zeros(trace: Trace, wanted: int, exact: int) -> Iterator[Cause]:
    """One cause for each parameter that the backward pass reached with nothing to give.

    Args:
        trace: A deep trace.
        wanted: The parameters to explain.
        exact: Those among them whose gradient is exactly zero or None, rather than tiny.
    """
    for backward in trace.passes:
        search, described = DropSearch(backward), {}
        for node in backward.nodes:
            if node.parameter & wanted:
                drop = search.worst_drop(node, bool(node.parameter & exact))
                if drop is not None and drop.node.value is not None:
                    wanted &= ~node.parameter
                    key = drop.node, drop.how, bool(node.parameter & exact)
                    if key not in described:
                        described[key] = _describe(trace, search, drop, key[2])
                    yield replace(described[key], parameters=node.parameter)


def _describe(trace: Trace, search: DropSearch, drop: Drop, exact: bool) -> Cause:
    joined = drop.how == "operation" and bool(JOINS.match(drop.node.name))
    node = search.after_views(drop.node) if joined else drop.node
    value = node.value or drop.node.value
    assert value is not None
    met, scheduled = _is_met_margin(value, search.terms), _is_scheduled(value)
    blame = _blame(node, value, "join" if joined else drop.how, met, scheduled)
    blamed, zero, certain = blame.value, blame.zero, blame.certain and not joined
    kind: Kind = "satisfied" if met or value in search.terms.graded else "zero" if exact else "noise"
    notes, factor = [], 0
    if zero is not None and zero.state and zero.real:
        kind, factor = "zero weights", zero.real
        notes.append(f"the other factor is `{trace.names(zero.real)[0]}`, which is all zeros")
    if blamed.site.in_torch_layer:
        notes.append(f"the operation is `{blamed.name}`, in `{blamed.site.module}`")
    stack = blame.stack or blamed.site.stack
    where = place(stack, blame.location)
    by_inputs = drop.how == "cancellation" or _has_empty_input(value) or (zero is not None and zero.flow == BATCH)
    by_settings = where["call"] and not (by_inputs or _MASKING.search(blamed.name)) and arguments_given(stack)
    return Cause(
        kind=kind,
        parameters=0,
        label="probably the cause: " * (not certain) + blame.label,
        hint=blame.hint,
        notes=notes,
        certain=certain,
        factor=factor,
        scheduled=scheduled,
        outside_hint=f"check {{given}}; {blame.hint}" if blame.hint.startswith(("check", "bring")) else "",
        built=builder_of(blamed.site.module or "", trace.classes) if by_settings else None,
        **where,
    )


def _blame(node: Node, value: Value, how: str, met: bool, scheduled: bool) -> _Blame:
    if value.unseen:
        hint = "check the code that it runs, which is not traced"
        return _Blame(value, "the gradient becomes zero inside this call", hint, certain=False)
    if met:
        hint = "check its sign and the order of its operands; if they are right, use a wider margin or harder samples"
        return _Blame(value, "every sample already meets this margin, so the term is zero", hint)
    if scheduled:
        hint = "nothing, if this part is meant to start later"
        return _Blame(value, "this factor is zero for now, by the epoch or step", hint)
    if how == "cancellation":
        label, hint = _reason(value.name) if "norm" in value.name else _CANCELLED
        return _Blame(value, label, hint)
    if how == "shift":
        hint = "put a nonlinearity in between, or add this term afterwards"
        return _Blame(value, f"`{value.name}` removes what is added equally to all its inputs", hint)
    if _has_empty_input(value):
        return _Blame(value, "the input is empty, so the value is not used", "check the mask or slice that selects it")
    if how == "hook":
        label = "this hook zeroes the gradient" if value.hooked_at else "a hook on this tensor zeroes its gradient"
        return _Blame(value, label, "check the hooks on it", certain=bool(value.hooked_at), stack=value.hooked_at)
    if how == "join":
        return _Blame(value, "this part of the joined tensor is not used", "check the slices and masks that follow")
    if node.backward is not None:
        label, hint = "this `backward` returns None or zeros for the input", "return one gradient for each input"
        return _Blame(value, label, hint, location=locate_function(node.backward))
    return _blame_operation(node, value)


def _blame_operation(node: Node, value: Value) -> _Blame:
    """The operation itself, or the earlier one that computed the zeros which it is given."""
    zero = _zero_factor(value)
    if zero is not None and not (zero.state and zero.real) and zero.flow > BATCH and zero.site.stack and zero.smooth:
        value = zero
    value = _dead_origin(value)
    # Only a division that rounds is flat.
    rounds = not value.name.startswith("div") or node.name.endswith(("2", "3"))
    label, hint = _reason(value.name if rounds else "mul")
    return _Blame(value, label, hint, zero=zero)


def _is_scheduled(value: Value) -> bool:
    by_number = value.name.strip("_") in ("mul", "rmul") and len(value.inputs) == 1
    return by_number and bool(value.site.stack) and has_scheduled_factor(value.site.stack[0])


def _has_empty_input(value: Value) -> bool:
    return any(0 in source.shape for source in value.inputs)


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
