"""The rule for a cut behind weights that get a gradient in another way."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator

from lightning_gradguard.checks.missing_gradients import wording as say
from lightning_gradguard.checks.sign_rule import SignRule
from lightning_gradguard.engine.rule import setting
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import LossGraph, Operation, behind
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.signals import Symptom
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.reuse import cut_lookups, cuts_under_penalty

_ELEMENTWISE = re.compile("Mul|Div|Add|Sub|Pow|Where|Dot|Dist|Maximum|Minimum|.*Loss")
_INDEXING = ("Embedding", "Index", "Gather", "Take")
# A table of positions or queries is read without a lookup, and compiled code hides one.
_READING = re.compile("Embedding.*|Slice|Select|Index.*|Unsqueeze|Expand|Repeat|Add|CompiledFunction")


class HiddenCut(SignRule):
    """A cut that a tied layer or a weight penalty [hides](tracing.md#what-is-blamed) is a warning after about 50."""

    code = "no-gradient"
    suspected = "a hidden cut"
    patience: int = setting(50)

    @property
    def wait(self) -> int:
        return self.patience  # one use of a weight may be frozen at the start

    def sign(self, graph: LossGraph, gradients: Gradients, optimizers: Optimizers) -> Hashable:
        """Parameters that only a penalty reaches, and embeddings that serve only as an output layer."""
        # With several optimizers, a part may be cut off on purpose while it is another's turn.
        if len(optimizers) > 1 or not graph.complete:
            return None
        on_data = behind([term for term in graph.terms.graded if not _is_penalty(term)])
        penalised = {each.parameter for each in graph.operations} - {each.parameter for each in on_data} - {""}
        users: dict[str, set[str]] = {
            name: set() for name in gradients.parameters.select(gradients.parameters.embeddings)
        }
        for operation in graph.operations:
            for source in filter(None, operation.inputs):
                users.get(source.parameter, set()).add(operation.name)
        unused = {name for name, by in users.items() if by and not any(map(_READING.fullmatch, by))}
        return frozenset(penalised if on_data else ()) | unused

    def explain(self, trace: Trace, gradients: Gradients) -> Iterator[Symptom]:
        trainable, penalised = trace.mask(gradients.parameters.select(gradients.held)), 0
        for cause in cuts_under_penalty(trace, trainable):
            penalised |= cause.parameters
            yield say.only_penalised(cause, trace.names(cause.parameters))
        for cause, others_alive in cut_lookups(trace, trainable):
            if cause.parameters & ~penalised:
                yield say.cut_lookup(cause, trace.names(cause.parameters), others_alive)


def _is_penalty(term: Operation) -> bool:
    """Data enters a graph through indices, or as an operand without a gradient that is no mere factor or anchor."""
    pending, seen = [term], {term}
    for operation in pending:
        graded = set(filter(None, operation.inputs))
        if operation.name.startswith(_INDEXING) or operation.name == "Unread":
            return False
        if None in operation.inputs:
            same_shape = operation.shape in {(), *(source.shape for source in graded)}
            if not (same_shape and _ELEMENTWISE.fullmatch(operation.name)):
                return False
        pending += graded - seen
        seen |= graded
    return True
