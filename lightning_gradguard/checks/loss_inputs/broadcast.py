"""The rule for a loss in which each sample meets every other."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from typing_extensions import override

from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.sign_rule import SignRule
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import LossGraph
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.signals import Symptom
from lightning_gradguard.tracing.broadcasts import accidental_table, doubled_axis
from lightning_gradguard.tracing.record import Trace

_BROADCASTING = frozenset({"Add", "Sub", "Mul", "Div", "Expand", "Minimum", "Maximum", "Where"})


class Broadcast(SignRule):
    """Two tensors with an entry for each sample broadcast to a table of all pairs, which is then only averaged.

    A table that is built from one tensor, masked, or reduced by a softmax or a minimum is taken as meant.

    - **Usual causes:** predictions of shape `[n, 1]` with targets or weights of shape `[n]`; masks
      without a channel axis.
    - **Fix:** give both the same shape.
    - **Ignore it** if the loss is a mean over all pairs of two different sets.

    ```python
    class Broken(Base):
        def loss(self, x, y):
            return (self(x)[:, :1] - x[:, 0]).square().mean()  # blamed


    class Repaired(Base):
        def loss(self, x, y):
            return (self(x)[:, 0] - x[:, 0]).square().mean()
    ```
    """

    code = "loss-broadcast"
    suspected = "a broadcast over the samples"

    @override
    def sign(self, graph: LossGraph, gradients: Gradients, optimizers: Optimizers) -> Hashable:
        return any(
            doubled_axis(operation.later_results.get(at, source.shape), operation.shape)
            for operation in graph.tail
            if operation.name in _BROADCASTING and len(operation.shape) > 1
            for at, source in enumerate(operation.inputs)
            if source is not None and not source.parameter
        )

    @override
    def explain(self, trace: Trace, gradients: Gradients) -> Iterator[Symptom]:
        if (table := accidental_table(trace)) is not None:
            one, other = (list(shape) for shape in table.shapes)
            longer = one if len(one) > len(other) else other
            axis = next(index for index, size in enumerate(longer) if index and size == 1)
            yield self.warning(
                f"shapes {one} and {other} broadcast to {list(table.shape)}, so each sample meets every other",
                notes=["the table is only averaged, so what belongs to one sample is paired with all the others"],
                hint=f"give both the same shape: `squeeze({axis})` the longer one, or `unsqueeze({axis})` the shorter",
                **at(table.stack, "this broadcasts"),
            )
