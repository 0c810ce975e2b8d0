"""Whether a loss beats a constant prediction, from the tensors that its graph has saved for the backward pass."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from lightning_gradguard.common.devices import Pending, known, results
from lightning_gradguard.common.nodes import walk
from lightning_gradguard.evidence.graph import Operation, graph_of, signed
from lightning_gradguard.tracing.fits import fit_of, is_plain
from lightning_gradguard.tracing.operations import tensors_of_batch

_NEAR_THE_LOSS = 64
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


def beats_chance(loss: Tensor, data: Any) -> bool | None:
    """None if no term of the loss has a level that stands for chance."""
    nodes = walk([loss.grad_fn], _NEAR_THE_LOSS)
    if not nodes.nodes:
        return None
    graph = graph_of(nodes, {}, step=0)
    node_of = dict(zip(graph.operations, nodes.nodes, strict=True))
    ratios = results([_error_over_chance(term, node_of.get(term), data) for term in graph.terms.graded])
    measured = [ratio for ratio in ratios if ratio is not None]
    return max(measured) < _CLEARLY if measured else None


def _error_over_chance(term: Operation, node: Any, data: Any) -> Pending[float | None]:
    if term.name in _LOSSES:
        prediction, target = _saved(node, "self"), _saved(node, "target")
        if prediction is None or target is None:
            return known(math.inf)
        ignored = getattr(node, "_saved_ignore_index", -100)
        fit = fit_of(_LOSSES[term.name], prediction, target, {"ignore_index": signed(ignored)})
        return fit.then(lambda fit: fit.error / fit.chance if fit is not None and fit.chance > 0 else None)
    if term.name in _DISTANCES and term.inputs[0] and term.inputs[0].name == "Sub" and None in term.inputs[0].inputs:
        # The targets are not saved, but are likely to be among the batch's tensors.
        difference, floats = _saved(node, "self"), [t for t in tensors_of_batch(data) if t.is_floating_point()]
        variances = [t[:_ROWS].float().var(dim=0).mean() for t in floats if is_plain(t) and t.ndim and len(t) > 1]
        if difference is None or not variances:
            return known(math.inf)
        error = difference.flatten()[: _ROWS**2].float().square().mean()
        return Pending(lambda error, *each: float(error / min(each)) if min(each) > 0 else math.inf, error, *variances)
    return known(math.inf if term.name in _UNREADABLE else None)


def _saved(node: Any, name: str) -> Tensor | None:
    """Unpacking through a hook would run the user's code, and under a checkpoint the forward pass."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", True) is not None:
        return None
    try:
        tensor = getattr(node, f"_saved_{name}")
    except RuntimeError:  # it was changed in place or freed, which the backward pass is about to say
        return None
    return tensor.detach() if type(tensor) is Tensor and is_plain(tensor) else None
