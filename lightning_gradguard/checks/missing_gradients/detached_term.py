"""The rule for a term of the loss that carries no gradient."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from lightning_gradguard.checks.missing_gradients import wording as say
from lightning_gradguard.checks.sign_rule import SignRule
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import LossGraph, Operation
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.search import starts_a_sum
from lightning_gradguard.tracing.flat_terms import flat_terms
from lightning_gradguard.tracing.record import Trace, Value, ancestors
from lightning_gradguard.tracing.terms import Terms, detached_terms


class DetachedTerm(SignRule):
    """A term that is added to the loss depends on trainable parameters but carries no gradient.

    It changes the logged loss and nothing else.

    - **Usual causes:** `.item()` or `float()` on a penalty; a sum over `p.data`; `round` or `sign`; a metric
      used as a loss.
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
        """Addends without a graph, or without a slope."""
        terms = graph.terms_under_roots
        constant = sum(each.inputs.count(None) for each in terms.sums if not _is_divergence(each))
        constant += sum(term.name == "Leaf" or term in graph.without_slope for term in terms.graded)
        return constant and (constant, len(terms.graded))

    def is_placeholder(self, trace: Trace) -> bool:
        """A zero that is added may stand for a term that begins later, unless a sum starts from it."""
        for terms in map(Terms, trace.losses):
            zeros = {term for term in terms.constant if not term.flow and any(map(_is_zero, ancestors([term])))}
            sums = (each for each in terms.sums if each.numbers == (0,) or not zeros.isdisjoint(each.inputs))
            if any(each.site.stack and not starts_a_sum(each.site.stack[0]) for each in sums):
                return True
        return False

    def explain(self, trace: Trace, gradients: Gradients) -> Iterator[Symptom]:
        connected, trainable = trace.reached, trace.mask(gradients.parameters.select(gradients.held))
        for cause in (*detached_terms(trace, trainable), *flat_terms(trace, trainable)):
            # A parameter that has no other gradient gets a finding of its own for this line.
            if not cause.parameters & ~connected:
                yield say.detached_term(cause, trace.names(cause.parameters))


def _is_zero(value: Value) -> bool:
    return "zeros" in value.name or (value.name.endswith("tensor") and value.numbers == (0,))


def _is_divergence(operation: Operation) -> bool:
    """As in `kl_div`, which subtracts the weighted log-probabilities from the entropy of the targets."""
    if operation.name != "Sub" or operation.inputs[0] is not None or (taken := operation.inputs[1]) is None:
        return False
    return any(each and each.name.startswith("Log") for each in (taken.inputs if taken.name == "Mul" else [taken]))
