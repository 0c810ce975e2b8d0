"""The rule for a cut behind weights that get a gradient in another way."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator

from lightning_gradguard.checks.missing_gradients import wording as say
from lightning_gradguard.checks.missing_gradients.penalties import reached_by
from lightning_gradguard.checks.sign_rule import SignRule
from lightning_gradguard.engine.rule import setting
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import LossGraph
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.signals import Symptom
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.reuse import cut_lookups, cuts_under_penalty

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
        on_data, penalised = reached_by(graph)
        users: dict[str, set[str]] = {
            name: set() for name in gradients.parameters.select(gradients.parameters.embeddings)
        }
        for operation in graph.operations:
            for source in filter(None, operation.inputs):
                users.get(source.parameter, set()).add(operation.name)
        unused = {name for name, by in users.items() if by and not any(map(_READING.fullmatch, by))}
        return frozenset(penalised - on_data) | unused

    def explain(self, trace: Trace, gradients: Gradients) -> Iterator[Symptom]:
        trainable, penalised = trace.mask(gradients.parameters.select(gradients.held)), 0
        for cause in cuts_under_penalty(trace, trainable):
            penalised |= cause.parameters
            yield say.linked(say.only_penalised(cause, trace.names(cause.parameters)), cause, trace)
        for cause, others_alive in cut_lookups(trace, trainable):
            if cause.parameters & ~penalised:
                yield say.linked(say.cut_lookup(cause, trace.names(cause.parameters), others_alive), cause, trace)
