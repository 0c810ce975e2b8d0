"""How a loss compares with that of a constant prediction, from the tensors that its graph has saved."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from lightning_gradguard.common.devices import Pending, known, results
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import Operation, signed
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.tracing.fits import error_and_chance, is_plain
from lightning_gradguard.tracing.operations import tensors_of_batch

_NEXT_TO_THE_LOSS, _NEAR_THE_LOSS = 4, 64
_CLEARLY = 0.8
_ROWS = 256
_LOSSES = {
    "NllLoss": "nll_loss",
    "NllLoss2D": "nll_loss",
    "BinaryCrossEntropy": "binary_cross_entropy",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
    "MseLoss": "mse_loss",
    "SmoothL1Loss": "mse_loss",
    "HuberLoss": "mse_loss",
}
_DISTANCES = ("Pow", "Abs", "Mul")
# Only a trace can tell the margin of a hinge, or the targets of a cross-entropy over probabilities.
_UNREADABLE = ("Relu", "Clamp", "ClampMin", "MultiMarginLoss", "Sqrt", "LogSoftmax")


@record
class OverChance:
    """Bounds on the error of one batch, as a multiple of the best constant prediction's. They hold for every term.

    Attributes:
        squared: The error is a squared distance.
    """

    lowest: float = 0.0
    highest: float = math.inf
    squared: bool = False

    @property
    def beats_it(self) -> bool:
        return self.highest < _CLEARLY


def over_chance(loss: Tensor, data: Any) -> OverChance | None:
    """None if no term of the loss has a level that stands for chance."""
    if loss.grad_fn is None:
        return None
    live = LiveGraph(loss, limit=_NEXT_TO_THE_LOSS, data=data)
    if not all(term.name in _LOSSES for term in live.graph.terms.graded):
        live = LiveGraph(loss, limit=_NEAR_THE_LOSS, data=data)
    return compare_with_chance(live)


def compare_with_chance(live: LiveGraph) -> OverChance | None:
    terms = [each for each in results([_of_term(live, term) for term in live.graph.terms.graded]) if each]
    if not terms:
        return None
    lowest = min(terms, key=lambda term: term.lowest)
    return OverChance(lowest.lowest, max(term.highest for term in terms), lowest.squared)


def _of_term(live: LiveGraph, term: Operation) -> Pending[OverChance | None]:
    if term.name in _LOSSES:
        name, prediction, target = _LOSSES[term.name], live.saved(term, "self"), live.saved(term, "target")
        if prediction is None or target is None:
            return known(OverChance())
        pair = error_and_chance(name, prediction, target, signed(live.option(term, "ignore_index", -100)))
        return pair.then(lambda pair: None if pair is None else _bounds(pair[0], [pair[1]], squared=name == "mse_loss"))
    if term.name in _DISTANCES and term.inputs[0] and term.inputs[0].name == "Sub" and None in term.inputs[0].inputs:
        # The targets are not saved, but are likely to be among the batch's tensors.
        difference, floats = live.saved(term, "self"), filter(Tensor.is_floating_point, tensors_of_batch(live.data))
        variances = [t[:_ROWS].float().var(dim=0).mean() for t in floats if is_plain(t) and t.ndim and len(t) > 1]
        if difference is None or not variances:
            return known(OverChance())
        error = difference.flatten()[: _ROWS**2].float().square().mean()
        return Pending(lambda error, *each: _bounds(error, each, squared=True) or OverChance(), error, *variances)
    return known(OverChance() if term.name in _UNREADABLE else None)


def _bounds(error: float, chances: Any, squared: bool) -> OverChance | None:
    return OverChance(float(error / max(chances)), float(error / min(chances)), squared) if min(chances) > 0 else None
