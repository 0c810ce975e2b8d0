"""Explains parameters of which no value reaches the loss: the result is dropped, or the module is never called."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from torch import nn

from lightning_gradguard.common import names
from lightning_gradguard.source import search
from lightning_gradguard.source.builders import builder_of, library_module
from lightning_gradguard.source.frames import Stack, origin_of
from lightning_gradguard.source.syntax import statement_at
from lightning_gradguard.tracing.cause import Cause, place
from lightning_gradguard.tracing.record import BATCH, Trace, Value, union

_LOGGING = frozenset({"log", "log_dict"})
_CHOOSING = frozenset({"nonzero", "unique", "bincount", "where"})
_LEAVE_OUT = "check {given}, and which outputs you use; if you do not need this part, have it left out, "
_IF_MEANT = "or freeze it with `requires_grad_(False)`"


def dropped_results(trace: Trace, wanted: int) -> Iterator[Cause]:
    """The last operation on each parameter's way, preferring one that nothing reads and that is not made for a log."""
    running = trace.mask(name for name in trace.bits if names.parent(name) in trace.calls)
    ends = [value for value in trace.values if value.real & wanted and value.site.stack and not _is_logging(value)]
    statement = cache(statement_at)
    reporting = {statement(v.site.stack[0]) for v in trace.values if v.site.stack and _reports(v, wanted)} - {None}

    def rank(value: Value) -> tuple[bool, bool, bool, int]:
        reported = bool(reporting) and statement(value.site.stack[0]) in reporting
        return not value.flow & BATCH, reported, value in trace.consumers, -value.index

    for value in sorted(ends, key=rank):
        # Statistics of the weights alone are no use of them.
        bits = value.real & wanted & (-1 if value.flow & BATCH or value not in trace.consumers else running)
        if bits:
            wanted &= ~bits
            in_place = f"`{value.name}` returns a new tensor; " if _has_in_place_twin(value) else ""
            cause = Cause(
                kind="dropped",
                parameters=bits,
                label="this result never reaches the loss",
                hint=f"{in_place}use the result in the loss, or remove the layer, {_IF_MEANT}",
                **place(value.site.stack),
            )
            yield _at_definition(cause, trace)


def unused_parameters(trace: Trace, wanted: int) -> Iterator[Cause]:
    """One cause for each outermost module that never ran, and each parameter that nothing read."""
    entered = _entered_modules(trace)
    groups: dict[str, int] = {}
    for name in trace.names(wanted):
        outermost = next((part for part in names.lineage(name) if part not in entered), name)
        groups[outermost] = groups.get(outermost, 0) | trace.bits[name]
    routes_by_data = cache(partial(_routes_by_data, trace))
    calls_within = cache(partial(_calls_within, trace))
    for name, bits in groups.items():
        container = names.parent(name)
        in_container = issubclass(trace.classes.get(container, object), nn.ModuleList | nn.ModuleDict)
        siblings = calls_within(container) if in_container else []
        loop = search.loop_over(siblings[0], container.rpartition(".")[2]) if siblings else None
        if siblings and routes_by_data(container):
            yield Cause(kind="routed", parameters=bits)
        elif loop is not None:
            label, hint = f"this loop has not reached `{name}`", "check the length of the loop; `zip` stops early"
            cause = Cause(kind="uncalled", parameters=bits, label=label, hint=hint, **place(siblings[0], loop))
            yield _at_builder(cause, name, trace)
        elif again := search.reassignment_of(name, trace.classes):
            label = f"`{name}` is replaced here, and has not been called yet"
            hint = "`__init__` has handed the old one on; replace it there too, or load the new weights into it"
            yield Cause(kind="uncalled", parameters=bits, location=again, label=label, hint=hint)
        else:
            verb = "called" if name in trace.classes else "used"
            cause = Cause(
                kind="uncalled",
                parameters=bits,
                # Layers of one module, or numbered alike, are left out together.
                part=re.sub(r"\d+", "", container or name),
                location=search.definition_of(name, trace.classes),
                label=f"`{name}` is defined here but has not been {verb} yet",
                hint=f"use it in the forward pass, remove it, {_IF_MEANT}",
            )
            yield _at_builder(cause, name, trace)


def _at_definition(cause: Cause, trace: Trace) -> Cause:
    """Inside a library, a line such as ``x = layer(x)`` says less than the one that builds the module."""
    if cause.location is None or origin_of(cause.location.file) != "library":
        return cause
    # Parameters come in the order of their definition, so the last module is the likeliest end of the way.
    name = names.outermost(trace.names(cause.parameters), trace.bits)[-1]
    location = search.definition_of(name, trace.classes)
    if location is None:
        return _at_builder(cause, name, trace)
    cause = replace(
        cause,
        location=location,
        call=cause.call if origin_of(location.file) == "library" else None,
        label=f"`{name}` is defined here; it runs, but its result never reaches the loss",
        notes=[f"the result is last seen at {cause.location}"],
    )
    return _at_builder(cause, name, trace)


def _at_builder(cause: Cause, name: str, trace: Trace) -> Cause:
    """What a library's module leaves unused is one matter, and is settled where the user builds it."""
    if cause.location is None or origin_of(cause.location.file) != "library":
        return cause
    around = names.parent(name)
    module = library_module(around, trace.classes)
    part = cause.part if module is None else f"library {module}"
    return replace(cause, built=builder_of(around, trace.classes), part=part, outside_hint=_LEAVE_OUT + _IF_MEANT)


def _entered_modules(trace: Trace) -> set[str]:
    """Modules that ran, by a call or by another method, and the modules around them."""
    ran = {frame.code for stack in {value.site.stack for value in trace.values} for frame in stack}
    used = union(value.flow for value in trace.values if value.flow & BATCH)
    entered = set(trace.calls)
    for name in {names.parent(parameter) for parameter in trace.names(used)} - entered:
        methods = [code for code in search.methods_of(trace.classes.get(name, object)) if code.co_name != "__init__"]
        # Its weights may have been read from outside, as attention reads those of its output layer.
        if not methods or not ran.isdisjoint(methods):
            entered.add(name)
    return {ancestor for name in entered for ancestor in names.lineage(name)}


def _calls_within(trace: Trace, container: str) -> list[Stack]:
    return [stack for called, stack in trace.calls.items() if names.is_within(called, container)]


def _routes_by_data(trace: Trace, container: str) -> bool:
    """Whether the module around a container makes choices from the batch."""
    owner = names.parent(container)
    methods = {code for name in (owner, container) for code in search.methods_of(trace.classes.get(name, object))}
    calling = {frame.code for stack in _calls_within(trace, container) for frame in stack}
    last_use = max((v.index for v in trace.values if names.is_within(v.site.module or "", container)), default=0)
    return any(
        (value.escaped or (value.name in _CHOOSING and len(value.inputs) == 1))
        and not value.smooth
        and value.flow & BATCH
        and value.index < last_use
        and value.site.stack
        and value.site.stack[0].code in methods & calling
        for value in trace.values
    )


def _is_logging(value: Value) -> bool:
    return value.site.callee in _LOGGING


def _reports(value: Value, wanted: int) -> bool:
    return bool(value.flow & wanted) and (_is_logging(value) or value.escaped)


def _has_in_place_twin(value: Value) -> bool:
    return value.name.startswith(("index_", "scatter", "masked_")) and not value.name.endswith("_")
