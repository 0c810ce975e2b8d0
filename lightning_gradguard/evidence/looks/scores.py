"""What a loss that expects log-probabilities is given."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import RESHAPES, Operation
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.look import KEEPING, rows_of
from lightning_gradguard.source.frames import Stack

# The function, the name of its input, and the axis of the classes.
_LOSSES = {
    "NllLoss": ("nll_loss", "self", 1),
    "NllLoss2D": ("nll_loss", "self", 1),
    "CtcLoss": ("ctc_loss", "log_probs", 2),
}
_NORMALISING = ("Logsumexp", "Exp")
_ROWS = 16


@record
class Scores:
    """Some rows of the input of ``nll_loss`` or ``ctc_loss``, which no ``log_softmax`` has made.

    Attributes:
        off_one: How far the sum of a row is from 1, at most.
    """

    function: str
    lowest: float
    highest: float
    off_one: float
    stack: Stack


@record
class Picked:
    """The whole loss is one entry of each row of a trainable layer's output, so that it has no floor."""

    stack: Stack


def read_scores(live: LiveGraph) -> Iterator[Pending[object]]:
    term, *others = live.graph.terms.graded
    if not others and term.name in ("Gather", "Index") and _picks_raw_scores(term):
        weight = live.weight_of(term)
        if weight is not None:
            picked = Picked(live.stack(term))
            yield Pending(lambda ends: picked if ends[0] == ends[1] < 0 else None, torch.stack(weight.aminmax()))
    for loss in live.graph.tail:
        if loss.name not in _LOSSES or loss.inputs[0] is None or not _is_whole_loss(live, loss):
            continue
        function, name, axis = _LOSSES[loss.name]
        if loss.inputs[0].before(KEEPING).name != "LogSoftmax" and (scores := live.saved(loss, name)) is not None:
            rows = rows_of(torch.atleast_2d(scores).movedim(axis, -1), _ROWS).float()
            numbers = torch.stack([rows.min(), rows.max(), (rows.sum(1) - 1).abs().max()])
            yield Pending(partial(_scores, function, live.stack(loss)), numbers)


def _picks_raw_scores(picking: Operation) -> bool:
    source = picking.graded[0]
    layer = source.before(RESHAPES)
    one_per_row = any(math.prod(picking.shape) * size == math.prod(source.shape) for size in source.shape if size > 1)
    return one_per_row and layer.is_layer and any(each.before(RESHAPES).parameter for each in layer.graded)


def _is_whole_loss(live: LiveGraph, loss: Operation) -> bool:
    """``nll_loss`` also serves to pick the target's entry, for a formula that goes on from there."""
    graph = live.graph
    if loss.name == "CtcLoss":
        return True
    others = graph.takers(loss.graded[0].before(KEEPING), KEEPING | {"Sub"})
    return loss in graph.terms.graded and not any(other.name in _NORMALISING for other in others)


def _scores(function: str, stack: Stack, numbers: Any) -> Scores:
    lowest, highest, off_one = numbers.tolist()
    return Scores(function, lowest, highest, off_one, stack)
