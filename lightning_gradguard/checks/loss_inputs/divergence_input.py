"""The rule for a KL divergence that is not given log-probabilities."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from typing_extensions import override

from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.sign_rule import SignRule
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import LossGraph, Operation
from lightning_gradguard.evidence.looks.look import KEEPING
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.signals import Symptom
from lightning_gradguard.tracing.operations import RESHAPES
from lightning_gradguard.tracing.record import Trace, Value, ancestors

_PROBABILITIES = ("softmax", "sigmoid")
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "matmul")
_PASSING = RESHAPES | {"getitem", "mul", "div", "truediv"}


class DivergenceInput(SignRule):
    """The first argument of `kl_div` is the result of a softmax or of a layer. It must be log-probabilities."""

    code = "loss-input"
    suspected = "a `kl_div` without log-probabilities"

    @override
    def sign(self, graph: LossGraph, gradients: Gradients, optimizers: Optimizers) -> Hashable:
        """``kl_div`` leaves a difference and a product in the graph, in either order."""
        for outer in graph.tail:
            inner = outer.inputs[1] if outer.name in ("Sub", "Mul") and len(outer.shape) > 1 else None
            if inner is not None and {outer.name, inner.name} == {"Sub", "Mul"} and _is_no_logarithm(inner.inputs[1]):
                return True
        return False

    @override
    def explain(self, trace: Trace, gradients: Gradients) -> Iterator[Symptom]:
        for value in ancestors(trace.losses):
            source = _source(value.inputs[0]) if value.name == "kl_div" and value.inputs[0].real else None
            if source is not None and source.name in (*_PROBABILITIES, *_LAYERS):
                what = "probabilities" if source.name in _PROBABILITIES else "raw scores"
                yield self.warning(
                    f"`kl_div` expects log-probabilities as its first argument, and is given {what}",
                    cause="kl_div",
                    notes=[f"they are the result of `{source.name}`"],
                    hint="pass `log_softmax(logits)` first, and the target's probabilities second",
                    **at(value.site.stack, f"this gets {what}"),
                )


def _is_no_logarithm(operation: Operation | None) -> bool:
    source = operation and operation.before(KEEPING | {"Mul", "Div"})
    return source is not None and (source.is_layer or source.name.lower() in _PROBABILITIES)


def _source(value: Value) -> Value:
    while value.name in _PASSING and len(graded := [each for each in value.inputs if each.real]) == 1:
        value = graded[0]
    return value
