"""Finds where a value goes on to the loss but its gradient does not."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lightning_gradguard.common.records import record
from lightning_gradguard.findings import Location
from lightning_gradguard.source.builders import arguments_given, builder_of
from lightning_gradguard.source.calls import calls_in
from lightning_gradguard.source.frames import Frame, origin_of
from lightning_gradguard.source.locate import locate_stack
from lightning_gradguard.source.search import grad_mode_switch
from lightning_gradguard.source.taint import may_flow
from lightning_gradguard.tracing.cause import Cause, Kind, place
from lightning_gradguard.tracing.operations import GRAPHLESS_GRAD, is_flat
from lightning_gradguard.tracing.record import Trace, Value, ancestors, union

_MAX_GUESSES = 200
_MAX_OTHERS = 3
_BROADCASTING = frozenset({"add", "sub", "rsub", "mul", "div", "truediv"})
_KEEP_ATTACHED = "keep the value attached, and detach only the copy that you log"
_WRAPPING = "use the tensor as it is; to join tensors, use `torch.stack` or `torch.cat`"
_LEAVING = "do this computation with torch operations, or write an `autograd.Function` for it"
_INSIDE = "the gradient stops inside this call"
_CHECKPOINTING = r"\w*(enable\w*checkpoint|checkpoint\w*enable|set_grad\w*checkpoint)\w*"
_NOT_REENTRANT = (
    "have the library checkpoint with `use_reentrant=False`, as in "
    '`gradient_checkpointing_enable({"use_reentrant": False})`, or make its input require a gradient'
)
_BY_CALLEE = {
    "sample": ("`sample()` passes no gradient", "use `rsample()`, a Gumbel-softmax, or a `log_prob` term in the loss"),
    "deepcopy": ("the copy has parameters of its own", "call the original with `torch.func.functional_call`"),
    "state_dict": ("`state_dict()` gives detached tensors", "use `named_parameters()`"),
    "load_state_dict": ("loading copies the values only", "call the module with `torch.func.functional_call`"),
}
_BY_NAME = {
    "detach": ("the gradient stops here", _KEEP_ATTACHED),
    "detach_": ("the gradient stops here", _KEEP_ATTACHED),
    "data": ("`.data` bypasses autograd", "use the tensor itself"),
    "data=": ("assigning to `.data` bypasses autograd", "pass the weights to `torch.func.functional_call` instead"),
    "Parameter": ("a new `Parameter` has no history", "use the tensor as it is; a computed value is no `Parameter`"),
    "Variable": ("a new `Variable` has no history", _WRAPPING),
    "tensor": ("a new tensor has no history", _WRAPPING),
    "as_tensor": ("a new tensor has no history", _WRAPPING),
    "new_tensor": ("a new tensor has no history", _WRAPPING),
    GRAPHLESS_GRAD: ("the result of `autograd.grad` has no graph of its own", "pass `create_graph=True`"),
}


@record
class Cut:
    """An operation whose input reaches some parameters through autograd while its output does not.

    Attributes:
        smooth: The value goes on to the loss in floating point, not as indices or decisions.
        whole: On some such way it is more than a statistic that scales or shifts another tensor.
        guessed: Part of its way is known only from the source, or lies in code that was not seen.
    """

    value: Value
    source: Value
    parameters: int
    smooth: bool
    whole: bool
    guessed: bool = False


def cuts_behind(starts: Sequence[Value], wanted: int, through_state: bool = True) -> list[Cut]:
    """Walk back from values through those that lack some parameters' gradient, until an input has it.

    A detach that is made for logging is on no such way, so it is never met.
    """
    # For each value: the parameters sought through it on any way, on a floating-point way, and on a whole one.
    sought: dict[Value, tuple[int, ...]] = {start: (wanted & start.flow & ~start.real,) * 3 for start in starts}
    queue = [(-start.index, start) for start in sought]
    heapq.heapify(queue)
    cuts = []
    while queue:
        value = heapq.heappop(queue)[1]
        any_way, smooth_way, whole_way = sought[value]
        smooth_way *= value.smooth
        if value.state and not through_state:
            continue
        for source in dict.fromkeys(value.inputs):
            whole = 0 if _is_statistic(source, value) else whole_way & smooth_way
            ways = (whole, True, True), (smooth_way & ~whole, True, False), (any_way & ~smooth_way, False, False)
            cuts += [
                Cut(value, source, bits & source.real, is_smooth, is_whole, guessed=value.unseen)
                for bits, is_smooth, is_whole in ways
                if bits & source.real
            ]
            further = source.flow & ~source.real
            if any_way & further:
                if source not in sought:
                    heapq.heappush(queue, (-source.index, source))
                known = sought.get(source, (0, 0, 0))
                sought[source] = tuple(
                    old | way & further for old, way in zip(known, (any_way, smooth_way, whole), strict=True)
                )
    return cuts


def _is_statistic(source: Value, result: Value) -> bool:
    return result.name.rstrip("_") in _BROADCASTING and math.prod(source.shape) < math.prod(result.shape)


def guessed_cuts(trace: Trace, entries: Sequence[Value], wanted: int, spent: frozenset[Frame]) -> list[Cut]:
    """Cuts behind numbers and arrays that, by the source, went into one of the entries after some arithmetic.

    A number is not followed through the ``spent`` expressions.
    """
    escapes = [value for value in trace.values if value.escaped and value.flow & wanted and value.name != "bool()"]
    last_entry = {entry.site.stack: entry.index for entry in sorted(entries, key=lambda entry: entry.index)}
    verdicts: dict[object, bool] = {}
    for escape in escapes:
        stack = escape.site.stack
        if stack not in verdicts and len(verdicts) < _MAX_GUESSES:
            verdicts[stack] = any(
                index > escape.index and may_flow(stack, entry, spent) for entry, index in last_entry.items()
            )
    cuts = cuts_behind([escape for escape in escapes if verdicts.get(escape.site.stack)], wanted)
    return [replace(cut, guessed=True) for cut in cuts]


def find_cuts(trace: Trace, starts: Sequence[Value], wanted: int) -> list[Cut]:
    """The traced cuts behind some values and, for parameters that those leave unexplained, the guessed ones."""
    cuts = cuts_behind(starts, wanted)
    unexplained = wanted & ~union(cut.parameters for cut in cuts if cut.smooth and not cut.guessed)
    if unexplained:
        # A number that goes into a value which still has the gradient has cut nothing.
        spent = frozenset(v.site.stack[0] for v in trace.values if v.real & unexplained and v.site.stack)
        entries = [value for value in ancestors(starts) if value.site.stack and not value.real & unexplained]
        cuts += guessed_cuts(trace, entries, unexplained, spent)
    return cuts


def causes_of_cuts(trace: Trace, wanted: int) -> Iterator[Cause]:
    """One cause for each line that cuts some of the wanted parameters off the loss."""
    return blame(trace, find_cuts(trace, trace.losses, wanted), trace.losses)


def blame(trace: Trace, cuts: Sequence[Cut], losses: Sequence[Value]) -> Iterator[Cause]:
    """Give each parameter to its likeliest cut, and mention the others."""
    # A value that is copied into weights, as for a teacher, is seldom the one that was meant to carry the gradient.
    ranked = sorted(
        cuts, key=lambda cut: (not cut.smooth, cut.guessed, cut.source.state, not cut.whole, -cut.value.index)
    )
    described: dict[object, Cause] = {}
    by_line: dict[object, Cause] = {}
    blamed: dict[object, int] = {}
    taken = 0
    for cut in ranked:
        situation = (
            cut.value.site.stack,
            cut.value.site.module,
            cut.value.name,
            cut.guessed,
            cut.source.site.function_call,
        )
        cause = described[situation] = described.get(situation) or _describe(trace, cut)
        line = cause.line
        known = by_line.get(line, replace(cause, parameters=0))
        by_line[line] = replace(known, parameters=known.parameters | cut.parameters)
        blamed[line] = blamed.get(line, 0) | cut.parameters & ~taken
        taken |= cut.parameters
    where = _place_of_loss(losses) if by_line else ""
    for key, cause in by_line.items():
        if blamed[key]:
            others = [
                other.location for other in by_line.values() if other is not cause and other.parameters & blamed[key]
            ]
            notes = [*cause.notes, *([] if cause.label.endswith(_INSIDE) else [_way_to_loss(where, cause.certain)])]
            if any(others):
                notes.append("the gradient also stops at " + ", ".join(map(str, filter(None, others[:_MAX_OTHERS]))))
            yield replace(cause, parameters=blamed[key], notes=notes)


def _place_of_loss(losses: Sequence[Value]) -> str:
    latest = max((value for value in ancestors(losses) if value.site.stack), key=lambda v: v.index, default=None)
    return f" at {locate_stack(latest.site.stack)}" if latest else ""


def _way_to_loss(where: str, certain: bool) -> str:
    if certain:
        return f"this value reaches the loss{where}, but nothing flows back through it"
    return f"this is a guess: the value leaves torch, and by the source it comes back into the loss{where}"


def _describe(trace: Trace, cut: Cut) -> Cause:
    value, site = cut.value, cut.value.site
    stack, location, notes = site.stack, None, []
    kind: Kind = "cut"
    outside_hint, module = "", site.module
    if value.unseen:
        label, hint = _INSIDE, "look for a `detach` or an unused layer in the code that it runs, which is not traced"
    elif site.callee in _BY_CALLEE:
        label, hint = _BY_CALLEE[site.callee]
    elif cut.source.site.function and not site.function:
        stack, module = cut.source.site.function_call, cut.source.site.module
        label, hint, outside_hint = _function_cut(cut.source.site.function)
    elif value.name in _BY_NAME:
        label, hint = _BY_NAME[value.name]
        hint = _LEAVING if cut.guessed and hint == _KEEP_ATTACHED else hint
    elif is_flat(value):
        label = f"`{value.name}` has no slope, so it passes on only zeros"
        hint = "use a smooth stand-in, or a straight-through estimator: `x + (f(x) - x).detach()`"
    elif value.escaped:
        label, hint = "the value leaves autograd here", _LEAVING
    elif not value.smooth:
        label = f"`{value.name}` gives integers or booleans, which have no gradient"
        hint = "use a smooth stand-in, such as a softmax or a sigmoid, or a straight-through estimator"
    elif value.no_grad is not None and value.no_grad != stack:
        kind, label, hint = "no_grad", "gradients are switched off here", "run this part with gradients enabled"
        outside_hint = (
            "check {given}; a method that is made for inference passes no gradient, so call the module itself"
        )
        location = grad_mode_switch(stack) or locate_stack(value.no_grad)
        label = label if location else "gradients are switched off while this runs"
        if location is not None and stack:
            notes.append(f"the parameters are used at {locate_stack(stack)}")
    elif value.name.endswith("_"):
        label, hint = "this copies the values but not their history", "compute with the new tensor itself"
    else:
        label, hint = f"`{site.callee or value.name}` passes no gradient", "use a differentiable operation"
    where, built = place(stack, location), None
    if where["call"] is not None:
        # With one argument, a call leaves little to get wrong.
        built = builder_of(module or "", trace.classes) if arguments_given(stack) == 1 else None
        if outside_hint == _NOT_REENTRANT:
            built = _checkpointing_switch(trace) or built
    return Cause(
        kind=kind,
        parameters=cut.parameters,
        label="probably the cause: " * cut.guessed + label,
        hint=hint,
        notes=notes,
        certain=not cut.guessed,
        outside_hint=outside_hint,
        built=built,
        **where,
    )


def _checkpointing_switch(trace: Trace) -> Location | None:
    calls = (call for kind in dict.fromkeys(trace.classes.values()) for call in calls_in(kind, _CHECKPOINTING))
    return next((call for call in calls if origin_of(call.file) == "user"), None)


def _function_cut(function: str) -> tuple[str, str, str]:
    if "Checkpoint" in function:
        label = "with `use_reentrant=True`, a checkpoint has no backward pass unless an input requires a gradient"
        return label, "pass `use_reentrant=False`", _NOT_REENTRANT
    return (
        f"`{function}` gives no gradient for this",
        "pass each tensor that needs a gradient to `apply` as an argument",
        "",
    )
