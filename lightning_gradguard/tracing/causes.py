"""Asks each analysis in turn why parameters lack a gradient."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from lightning_gradguard.tracing.cause import Cause
from lightning_gradguard.tracing.cuts import causes_of_cuts
from lightning_gradguard.tracing.operations import COMPILED
from lightning_gradguard.tracing.penalties import without_penalties
from lightning_gradguard.tracing.record import BATCH, Trace, union
from lightning_gradguard.tracing.unused import dropped_results, unused_parameters
from lightning_gradguard.tracing.zeros import causes_of_zeros


def cut_off(trace: Trace) -> int:
    """The parameters that influence a loss, or whose results leave torch, although autograd does not reach them."""
    escaped = (value for value in trace.values if value.escaped and value.smooth and value.flow & BATCH)
    return union(value.flow for value in (*escaped, *trace.losses)) & ~trace.reached


def find_causes(trace: Trace, missing: int, tiny: int = 0) -> list[Cause]:
    """One cause for each line. Parameters that the trace cannot explain are in none.

    Args:
        trace: The trace; only a deep one explains zeros.
        missing: The parameters whose gradient is None or exactly zero.
        tiny: Those whose gradient may be rounding noise.
    """
    merged: dict[object, Cause] = {}
    for cause in _causes(trace, missing, tiny):
        kind = "zero" if cause.kind == "noise" else cause.kind
        key = kind, cause.line or cause.label
        known = merged.get(key, cause)
        merged[key] = replace(known, parameters=known.parameters | cause.parameters)
    return list(merged.values())


def _causes(trace: Trace, missing: int, tiny: int) -> Iterator[Cause]:
    connected = trace.reached
    if missing & connected:
        # The gradient of a penalty is zero where the weights are, which is not why they stay there.
        data = without_penalties(trace)
        if hidden := missing & connected & ~data.reached:
            for cause in causes_of_cuts(data, hidden):
                missing &= ~cause.parameters
                yield cause
    if trace.deep and (missing | tiny) & connected:
        yield from causes_of_zeros(trace, (missing | tiny) & connected, missing)
    remaining = missing & ~connected
    # Compiled code may have read any value and called any module.
    compiled = any(value.name == COMPILED for value in trace.values)
    for analysis in (causes_of_cuts,) if compiled else (causes_of_cuts, dropped_results, unused_parameters):
        for cause in list(analysis(trace, remaining)) if remaining else ():
            remaining &= ~cause.parameters
            yield cause
