"""Finds a cut behind a layer whose weights still get a gradient, from a layer tied to it or from a penalty."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lightning_gradguard.tracing.cause import Cause
from lightning_gradguard.tracing.causes import reached
from lightning_gradguard.tracing.cuts import blame, find_cuts
from lightning_gradguard.tracing.record import Trace, Value


@dataclass(frozen=True)
class Use:
    """An operation in which a module applies some of its own parameters to an input."""

    value: Value
    module: str
    parameters: int


def cut_uses(trace: Trace, trainable: int) -> Iterator[tuple[Cause, list[str]]]:
    """Each line that cuts all uses of some modules off the loss, with those modules.

    The value must go on into a layer that learns. One that goes straight to the loss is a target.
    """
    connected, live = reached(trace), _live(trace)
    uses = [] if trace.opaque else _dead_uses(trace, live, trainable & connected)
    wanted = 0
    for use in uses:
        wanted |= use.parameters
    wanted &= ~_behind_frozen_layers(trace, live)
    if not wanted:
        return
    layers = [value for value in trace.values if value in live and any(s.state and s.real for s in value.inputs)]
    fed = [source for layer in layers for source in layer.inputs if not source.state]
    used = {use.value for use in uses}
    cuts = [
        cut
        for cut in find_cuts(trace, fed, wanted | (trainable & ~connected))
        if cut.smooth and (cut.source not in live or cut.value in used)
    ]
    for cause in blame(cuts, [backward.loss for backward in trace.passes]):
        # A parameter that has no other gradient gets a finding of its own for this line.
        if not cause.parameters & ~connected:
            yield cause, list(dict.fromkeys(use.module for use in uses if use.parameters & cause.parameters))


def _live(trace: Trace) -> set[Value]:
    """The values that a backward pass goes through."""
    pending = [backward.loss for backward in trace.passes if backward.loss.real]
    live = set(pending)
    for value in pending:
        fresh = {source for source in value.inputs if source.real & value.real} - live
        live |= fresh
        pending += fresh
    return live


def _dead_uses(trace: Trace, live: set[Value], wanted: int) -> list[Use]:
    """The uses of parameters by modules that never use them with a gradient."""
    uses: list[Use] = []
    alive: dict[str, int] = {}
    for value in trace.values:
        module = value.site.module
        if module is None or not (held := trace.holders.get(module, 0) & wanted):
            continue
        bits = sum({source.real for source in value.inputs if source.state and source.real & held})
        if value in live:
            alive[module] = alive.get(module, 0) | bits & value.real
        if bits and not all(source.state for source in value.inputs):
            uses.append(Use(value, module, bits))
    dead = (Use(use.value, use.module, use.parameters & ~alive.get(use.module, 0)) for use in uses)
    return [use for use in dead if use.parameters]


def _behind_frozen_layers(trace: Trace, live: set[Value]) -> int:
    """A frozen part is meant to run without a gradient. A table of positions, which is only added, is no such part."""
    bits = 0
    for value in trace.values:
        if value not in live and value.name.rstrip("_") != "add" and any(source.frozen for source in value.inputs):
            bits |= value.flow
    return bits
