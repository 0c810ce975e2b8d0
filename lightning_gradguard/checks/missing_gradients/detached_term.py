"""The rule for a term of the loss that carries no gradient."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator

from lightning_gradguard.checks.missing_gradients import wording as say
from lightning_gradguard.checks.sign_rule import SignRule
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import LossGraph
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.search import expression_at
from lightning_gradguard.tracing.causes import reached
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.terms import Terms, detached_terms


class DetachedTerm(SignRule):
    """A term that is added to the loss depends on trainable parameters but carries no gradient.

    It changes the logged loss and nothing else.

    - **Usual causes:** `.item()` or `float()` on a penalty; a sum over `p.data`; a metric used as a loss.
    - **Fix:** keep the term a tensor with its graph.
    - **Ignore it** if the term is there only to make the logged number comparable.

    ```python
    class Broken(Base):
        def loss(self, x, y):
            penalty = self.encoder(x).square().mean().item()  # blamed
            return super().loss(x, y) + 0.1 * penalty


    class Repaired(Base):
        def loss(self, x, y):
            penalty = self.encoder(x).square().mean()
            return super().loss(x, y) + 0.1 * penalty
    ```
    """

    code = "detached-loss-term"
    suspected = "a loss term without a gradient"

    def sign(self, graph: LossGraph, gradients: Gradients, optimizers: Optimizers) -> Hashable:
        """Addends without a graph. A difference of tables is a divergence from a target."""
        sums = [each for each in graph.terms.sums if each.name != "Sub" or len(each.shape) < 2]
        constant = sum(each.inputs.count(None) for each in sums) + sum(t.name == "Leaf" for t in graph.terms.graded)
        return constant and (constant, len(graph.terms.graded))

    def is_placeholder(self, trace: Trace) -> bool:
        """A zero that is added, other than by `sum()`, may stand for a term that begins later."""
        sums = (value for backward in trace.passes for value in Terms(backward.loss).sums)
        zeros = (value.site.stack[0] for value in sums if value.numbers == (0,) and value.site.stack)
        return any(not _is_call_of_sum(expression_at(frame)) for frame in zeros)

    def explain(self, trace: Trace, gradients: Gradients) -> Iterator[Symptom]:
        connected = reached(trace)
        for cause in detached_terms(trace, trace.mask(gradients.parameters.select(gradients.held))):
            # A parameter that has no other gradient gets a finding of its own for this line.
            if not cause.parameters & ~connected:
                yield say.detached_term(cause, trace.names(cause.parameters))


def _is_call_of_sum(expression: ast.AST | None) -> bool:
    return expression is None or "sum(" in ast.unparse(expression).replace(".sum(", "")
