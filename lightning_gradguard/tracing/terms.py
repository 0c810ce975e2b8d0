"""Takes a loss apart into the terms of its sum, and finds those that carry no gradient."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.tracing.cause import Cause
from lightning_gradguard.tracing.cuts import Cut, blame, cuts_behind, guessed_cuts
from lightning_gradguard.tracing.operations import DETACHES, RESHAPES
from lightning_gradguard.tracing.record import BATCH, Trace, Value, ancestors, few_of_each_line

_ADDING = frozenset({"add", "add_", "sub", "sub_", "rsub", "stack", "cat"})
_LINEAR = RESHAPES | {"sum", "mean", "nansum", "nanmean", "neg"}
_SCALING = frozenset({"mul", "mul_", "div", "div_", "truediv", "truediv_"})
_ROOTS = frozenset({"sqrt", "log", "log1p", "log2", "log10"})
_WEIGHTING = frozenset({"dot", "inner", "matmul"})


class Terms:
    """The addends of a loss, through sums, means and constant factors.

    Args:
        losses: The losses.
        under_roots: Also take apart a single number of which a root or a logarithm is taken.

    Attributes:
        graded: The terms that have a gradient.
        constant: The terms that have none.
        sums: The additions.
    """

    def __init__(self, *losses: Value, under_roots: bool = False) -> None:
        self.graded: list[Value] = []
        self.constant: list[Value] = []
        self.sums: list[Value] = []
        pending, seen = list(dict.fromkeys(losses)), set(losses)
        for value in pending:
            is_root = under_roots and value.name in _ROOTS and value.real and not value.shape
            parts = list(value.inputs) if is_root else parts_of(value)
            if not parts:
                (self.graded if value.real else self.constant).append(value)
            elif value.name in _ADDING:
                self.sums.append(value)
            pending += [part for part in dict.fromkeys(parts) if part not in seen]
            seen.update(parts)
        self.members = seen


def parts_of(value: Value) -> list[Value]:
    """The values of which this one is a sum or a multiple."""
    if not value.real:
        return []
    if value.name in _ADDING or value.name in _LINEAR:
        return list(value.inputs)
    graded = [source for source in value.inputs if source.real]
    if len(graded) != 1:
        return []
    factors = [source for source in value.inputs if not source.real]
    if value.name in _WEIGHTING:
        return graded if not value.shape and all(not factor.flow & BATCH for factor in factors) else []
    if value.name in _SCALING and (value.name.startswith("mul") or graded[0] is value.inputs[0]):
        # A factor that differs by sample, like an advantage, makes another kind of term.
        return graded if all(not f.flow & BATCH or not f.shape or _is_mask(f) for f in factors) else []
    return []


def _is_mask(value: Value) -> bool:
    return value.flow <= BATCH and not _behind(value, RESHAPES).smooth


def _behind(value: Value, operations: frozenset[str]) -> Value:
    while value.name in operations and value.inputs:
        value = value.inputs[0]
    return value


def detached_terms(trace: Trace, trainable: int) -> Iterator[Cause]:
    """A cause for each term that depends on trainable parameters but has no gradient."""
    for loss in trace.losses:
        terms = Terms(loss, under_roots=True)
        if not terms.graded:
            continue
        references = _references(terms)
        suspects = few_of_each_line(t for t in terms.constant if t.flow & trainable and t not in references)
        cuts = [cuts_behind([term], trainable, through_state=False) for term in suspects]
        # Code that was not seen may give a result that does not depend on all that went in.
        cuts = [found for found in cuts if not any(cut.value.unseen for cut in found)]
        cuts.append(_guessed(trace, terms, trainable))
        if not any(cuts):
            continue
        added = _added_as_they_are(terms)
        if _is_straight_through([cut for found in cuts for cut in found if cut.value in added], terms):
            continue
        # A target, a baseline or the maximum in a log-sum-exp also feeds a term that has a gradient.
        feeding = {value for value in ancestors(terms.graded) if not value.real}
        stopped = {source for value in feeding for source in value.inputs if source.real}
        for found in cuts:
            telling = _last([cut for cut in found if cut.smooth] or found, loss.real)
            meant = (cut for cut in telling if cut.value in feeding or (cut.value in added and cut.source in stopped))
            if all(cut.source.state for cut in meant):
                yield from blame(trace, telling, [loss])


def _last(cuts: list[Cut], trained: int) -> list[Cut]:
    """The cuts that leave a term without a gradient. An earlier one, as of a critic's input, would stay after a repair.

    Args:
        cuts: All that lie behind the term.
        trained: The parameters that the rest of its loss reaches.
    """
    earlier = set(ancestors(source for cut in cuts for source in cut.value.inputs))
    blocks = {cut.value.no_grad for cut in cuts if cut.value not in earlier} - {None}
    last = [cut for cut in cuts if cut.value not in earlier or cut.value.no_grad in blocks]
    return [cut for cut in last if cut.parameters & trained] or last


def _guessed(trace: Trace, terms: Terms, trainable: int) -> list[Cut]:
    """A number that went through Python arithmetic is an operand of a sum, or was made a tensor again."""
    entries = [value for value in terms.sums if value.computed_operand]
    entries += [value for value in (*terms.sums, *ancestors(terms.constant)) if _enters_torch(value)]
    if not entries:
        return []
    # A number that scales a value with a gradient is used up there, and is no term.
    spent = (v.site.stack[0] for v in trace.values if v.real and v.site.stack and v.name not in _ADDING)
    return [cut for cut in guessed_cuts(trace, entries, trainable, frozenset(spent)) if not cut.value.unseen]


def _enters_torch(value: Value) -> bool:
    if value.name in ("tensor", "as_tensor"):
        return not value.flow
    # `from_numpy` and `Tensor(...)` are invisible, so their result is first seen where it is read.
    return any(not source.name and not source.state for source in value.inputs)


def _references(terms: Terms) -> set[Value]:
    """As in ``old - new``: the same quantity for each sample, once with a gradient and once without."""
    return {
        term
        for value in terms.sums
        if value.name == "sub"
        for term in value.inputs
        for other in value.inputs
        if term.shape and not term.real and other.real and other.shape == term.shape
        if other.name == _behind(term, DETACHES).name
    }


def _added_as_they_are(terms: Terms) -> set[Value]:
    """The terms without a gradient, and the values of which they are sums and multiples."""

    def parts(value: Value) -> list[Value]:
        linear = value.name in _ADDING | _LINEAR or (value.name in _SCALING and len(value.inputs) == 1)
        return [source for source in value.inputs if linear and not source.real]

    return set(ancestors(terms.constant, parts))


def _is_straight_through(cuts: list[Cut], terms: Terms) -> bool:
    """``x - x.detach()`` and ``x + (y - x).detach()`` hold one value both with and without its gradient."""
    stopped = Terms(*(cut.source for cut in cuts if cut.smooth))
    return any(value.real for value in stopped.members & terms.members)
