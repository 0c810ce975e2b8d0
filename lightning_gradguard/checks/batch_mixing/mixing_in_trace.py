"""The rule for samples that meet in the step itself, which needs no copy."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from typing_extensions import override

from lightning_gradguard.checks.batch_mixing.sign import mixing_sign
from lightning_gradguard.checks.batch_mixing.wording import symptom_of
from lightning_gradguard.checks.sign_rule import SignRule
from lightning_gradguard.engine.rule import unsaved
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import LossGraph
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.signals import Symptom
from lightning_gradguard.tracing.mixing import traced_leak
from lightning_gradguard.tracing.record import Trace


class MixingInTrace(SignRule):
    """In `training_step` itself, and in code that may not be copied, the batch axis is followed through one step.

    ```python
    class Broken(Base):
        def training_step(self, batch, index):
            x, y = batch
            return F.nll_loss(self(x).log_softmax(dim=0), y)  # blamed


    class Repaired(Base):
        def training_step(self, batch, index):
            x, y = batch
            return F.nll_loss(self(x).log_softmax(dim=1), y)
    ```
    """

    code = "batch-mixing"
    suspected = "mixing"
    samples: Sequence[int] = unsaved(tuple)
    last_form: tuple[object, ...] = unsaved(tuple)
    last_sign: Hashable = unsaved(frozenset)

    @override
    def sign(self, graph: LossGraph, gradients: Gradients, optimizers: Optimizers) -> Hashable:
        if graph.form != self.last_form:
            self.last_form, self.last_sign = graph.form, mixing_sign(graph)
        if self.last_sign:
            self.samples = graph.samples
        return self.last_sign

    @override
    def explain(self, trace: Trace, gradients: Gradients) -> Iterator[Symptom]:
        if leak := traced_leak(trace, self.samples):
            yield symptom_of(leak, trace.classes, traced=True)
