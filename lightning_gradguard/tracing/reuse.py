"""Finds a cut behind weights that still get a gradient, from a penalty or from a layer that is tied to them.

Many correct recipes stop the gradient in one use of a weight, so only these two narrow kinds are looked for.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lightning_gradguard.tracing.cause import Cause
from lightning_gradguard.tracing.cuts import blame, find_cuts
from lightning_gradguard.tracing.record import BATCH, Trace, Value, ancestors, union
from lightning_gradguard.tracing.terms import Terms, parts_of


def cuts_under_penalty(trace: Trace, trainable: int) -> Iterator[Cause]:
    """Cuts of parameters whose whole gradient comes from terms of the loss that do not depend on the batch."""
    terms = [term for loss in trace.losses for term in Terms(loss).graded if term.flow & BATCH]
    wanted = trainable & trace.reached & ~union(term.real for term in terms)
    return _causes(trace, terms, wanted, trainable, _live(trace), decisions=True) if wanted else iter(())


def cut_lookups(trace: Trace, trainable: int) -> Iterator[tuple[Cause, bool]]:
    """Cuts between a tied embedding of the batch and the layers that learn; and whether other lookups have a gradient.

    A lookup that goes straight to the loss is a target, and one at indices that the model chose is a codebook's.
    """
    lookups = [value for value in trace.values if value.name == "embedding" and len(value.inputs) == 2]
    live = _live(trace) if lookups else set()
    wanted = alive = 0
    for lookup in lookups:
        indices, table = sorted(lookup.inputs, key=lambda value: value.smooth)
        if lookup in live:
            alive |= lookup.real
        elif table.state and indices.flow == BATCH:
            wanted |= table.real & trainable & trace.reached
    if wanted and (wanted := wanted & ~_passing_frozen_layers(trace, live)):
        layers = [value for value in trace.values if value in live and value.applies_weights]
        fed = [source for layer in layers for source in layer.inputs if not source.state]
        for cause in _causes(trace, fed, wanted, trainable, live):
            yield cause, bool(cause.parameters & alive)


def _causes(
    trace: Trace, starts: Sequence[Value], wanted: int, trainable: int, live: set[Value], decisions: bool = False
) -> Iterator[Cause]:
    """With ``decisions``, an ``argmax`` or a comparison counts for parameters that have no other way to the loss."""
    connected = trace.reached
    cuts = [] if trace.opaque else find_cuts(trace, starts, wanted | (trainable & ~connected))
    copies = _copies(trace, live) if cuts else set()
    deciding = ~union(cut.parameters for cut in cuts if cut.smooth) if decisions else 0
    cuts = [cut if cut.smooth else replace(cut, parameters=cut.parameters & deciding) for cut in cuts]
    cuts = [
        cut for cut in cuts if cut.parameters and not cut.value.unseen and not (cut.smooth and cut.source in copies)
    ]
    # A parameter that has no other gradient gets a finding of its own for this line.
    causes = blame(trace, cuts, trace.losses)
    return (cause for cause in causes if not cause.parameters & ~connected)


def _copies(trace: Trace, live: set[Value]) -> set[Value]:
    """The values that have a gradient another way, or of which an addend has, as in a straight-through estimator."""
    copies = {value for value in live if not value.state}
    for value in trace.values:
        if not copies.isdisjoint(parts_of(value)):
            copies.add(value)
    return copies


def _live(trace: Trace) -> set[Value]:
    """The values that a backward pass goes through."""
    losses = (loss for loss in trace.losses if loss.real)
    return set(ancestors(losses, lambda value: [source for source in value.inputs if source.real & value.real]))


def _passing_frozen_layers(trace: Trace, live: set[Value]) -> int:
    """The parameters whose results go through a frozen layer without a gradient, as is meant for a frozen encoder.

    A frozen table of positions is only added, and is no layer.
    """
    stopped = (value for value in trace.values if value not in live and value.name.rstrip("_") != "add")
    return union(value.flow for value in stopped if any(source.frozen for source in value.inputs))
