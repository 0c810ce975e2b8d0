"""The targets of losses that are defined only for some values."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import combinations
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import LossGraph, Operation
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.look import ELEMENTS, KEEPING
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.magnitudes import sample

Kind = Literal["binary", "overlap", "signs"]
_LOSSES: dict[str, Kind] = {
    "BinaryCrossEntropyWithLogits": "binary",
    "BinaryCrossEntropy": "binary",
    "SoftMarginLoss": "signs",
}
_MAX_PRODUCTS = 6
_ROUNDING = 0.02


@record
class TargetRange:
    """A sample of the targets that count in a loss.

    Attributes:
        kind: The loss is a binary cross-entropy, a ratio of overlaps as Dice is, or wants the signs -1 and 1.
        outside: The share that is not between 0 and 1.
        at_ends: The share that equals the lowest or the highest.
    """

    kind: Kind
    lowest: float
    highest: float
    outside: float
    at_ends: float
    stack: Stack


def read_target_range(live: LiveGraph) -> Iterator[Pending[TargetRange | None]]:
    graph = live.graph
    for loss in graph.tail:
        if loss.name in _LOSSES and (targets := live.saved(loss, "target")) is not None:
            weights = [live.saved(loss, "weight")] if live.has(loss, "weight") else []
            yield from _read(live, _LOSSES[loss.name], loss, targets, weights)
    for product in overlaps(graph)[:_MAX_PRODUCTS]:
        if (targets := live.constant_of(product)) is not None and targets.numel() > 1:
            yield from _read(live, "overlap", product, targets, [])
    # Written by hand, `y * log(p) + (1 - y) * log(1 - p)` is known by its two factors.
    for pair in combinations(products_of(graph, ("Log", "LogSigmoid", "Log1P"))[:_MAX_PRODUCTS], 2):
        one, other = sorted(pair, key=live.order)
        factors = live.constant_of(one), live.constant_of(other)
        if factors[0] is not None and factors[1] is not None and factors[0].shape == factors[1].shape != ():
            sums = sample(factors[0], ELEMENTS) + sample(factors[1], ELEMENTS)
            yield from _read(live, "binary", one, factors[0], [(sums - 1).abs().max() < _ROUNDING])


def products_of(graph: LossGraph, names: tuple[str, ...]) -> list[Operation]:
    """Where the result of an operation with such a name is multiplied by a tensor without a gradient."""
    products = [each for each in graph.tail if each.name == "Mul" and len(each.graded) == 1 and each.shape]
    return [product for product in products if product.graded[0].before(KEEPING).name in names]


def overlaps(graph: LossGraph) -> list[Operation]:
    """Products of probabilities and targets whose sum is divided by a sum that also depends on the model."""
    passing = KEEPING | {"Mul", "Add", "Sum", "Mean"}
    return [
        product
        for product in products_of(graph, ("Sigmoid", "Softmax"))
        if any(taker.name in ("Sum", "Mean") for taker in graph.takers(product))
        if any(_divides_by_a_union(taker) for taker in graph.takers(product, passing))
    ]


def _divides_by_a_union(operation: Operation) -> bool:
    if operation.name != "Div" or len(operation.graded) != 2:
        return False
    return operation.graded[1].before(KEEPING | {"Sum", "Mean", "Clamp", "ClampMin"}).name in ("Add", "Sub")


def _read(
    live: LiveGraph, kind: Kind, loss: Operation, targets: Tensor, weights: list[Tensor | None]
) -> Iterator[Pending[TargetRange | None]]:
    """A target does not count where any of the weights is zero, or where the loss is masked later on."""
    weights = [*weights, *([live.weight_of(loss)] if loss.shape else [])]
    if all(weight is not None for weight in weights):
        shape = loss.shape or targets.shape
        tensors = [sample(each.expand(shape), ELEMENTS) for each in (targets, *weights) if each is not None]
        yield Pending(
            partial(_range, kind, live.stack(loss)), torch.stack([each.to(targets.device) for each in tensors])
        )


def _range(kind: Kind, stack: Stack, read: Floats) -> TargetRange | None:
    targets = read[0][(read[1:] != 0).all(axis=0) & np.isfinite(read[0])]
    if not targets.size:
        return None
    lowest, highest = float(targets.min()), float(targets.max())
    outside = (targets < -_ROUNDING) | (targets > 1 + _ROUNDING)
    return TargetRange(
        kind, lowest, highest, float(outside.mean()), float(np.isin(targets, (lowest, highest)).mean()), stack
    )
