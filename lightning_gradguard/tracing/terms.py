"""Takes a loss apart into the terms of its sum, and finds those that carry no gradient."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.tracing.cause import Cause
from lightning_gradguard.tracing.cuts import Cut, blame, cuts_behind, guessed_cuts
from lightning_gradguard.tracing.operations import RESHAPES
from lightning_gradguard.tracing.record import BATCH, Trace, Value, ancestors

_ADDING = frozenset({"add", "add_", "sub", "sub_", "rsub", "stack", "cat"})
_LINEAR = RESHAPES | {"sum", "mean", "nansum", "nanmean", "neg"}
_SCALING = frozenset({"mul", "mul_", "div", "div_", "truediv", "truediv_"})


class Terms:
    """The addends of a loss, through sums, means and constant factors.

    Attributes:
        graded: The terms that have a gradient.
        constant: The terms that have none.
        sums: The additions.
    """

    def __init__(self, loss: Value) -> None:
        self.graded: list[Value] = []
        self.constant: list[Value] = []
        self.sums: list[Value] = []
        pending, seen = [loss], {loss}
        for value in pending:
            parts = _parts(value)
            if not parts:
                (self.graded if value.real else self.constant).append(value)
            elif value.name in _ADDING:
                self.sums.append(value)
            pending += [part for part in dict.fromkeys(parts) if part not in seen]
            seen.update(parts)
        self.members = seen


def _parts(value: Value) -> list[Value]:
    if not value.real:
        return []
    if value.name in _ADDING or value.name in _LINEAR:
        return list(value.inputs)
    graded = [source for source in value.inputs if source.real]
    if value.name in _SCALING and len(graded) == 1 and (value.name.startswith("mul") or graded[0] is value.inputs[0]):
        # A factor that differs by sample, like an advantage, makes another kind of term.
        return (
            graded if all(source.real or not source.flow & BATCH or not source.shape for source in value.inputs) else []
        )
    return []


def detached_terms(trace: Trace, trainable: int) -> Iterator[Cause]:
    """A cause for each term that depends on trainable parameters but has no gradient."""
    for backward in trace.passes:
        terms = Terms(backward.loss)
        if not terms.graded:
            continue
        cuts = [cuts_behind([term], trainable, through_state=False) for term in terms.constant]
        # A number that went through Python arithmetic is an operand of a sum, or was made a tensor again.
        entries = [value for value in terms.sums if value.computed_operand]
        entries += [
            value for value in ancestors(terms.constant) if value.name in ("tensor", "as_tensor") and not value.flow
        ]
        cuts.append(guessed_cuts(trace, entries, trainable) if entries else [])
        if any(cuts) and not _is_straight_through(cuts, terms):
            deliberate = _stopped_on_purpose(terms)
            for found in cuts:
                if not any(cut.source in deliberate and not cut.source.state for cut in found):
                    yield from blame(found, [backward.loss])


def _is_straight_through(cuts: list[list[Cut]], terms: Terms) -> bool:
    """``x - x.detach()`` and ``x + (y - x).detach()`` take away what they add."""
    subtracts = any(value.name.startswith(("sub", "rsub")) for value in terms.sums)
    for cut in (cut for found in cuts for cut in found if cut.value in terms.members):
        inner = Terms(cut.source)
        if inner.members & terms.members and (subtracts or any(value.name == "sub" for value in inner.sums)):
            return True
    return False


def _stopped_on_purpose(terms: Terms) -> set[Value]:
    """Values whose detached form also feeds a graded term: a target, a baseline, the maximum in a log-sum-exp."""
    behind = ancestors(terms.graded)
    return {source for value in behind if not value.real for source in value.inputs if source.real}
