"""Whether a lower loss means better predictions or worse ones."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import RESHAPES, LossGraph, Operation
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.look import KEEPING
from lightning_gradguard.evidence.looks.reach import DISTANCE_LOSSES, compared_in
from lightning_gradguard.evidence.looks.target_range import overlaps, products_of
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.source.frames import Stack

_ERRORS = {
    "NllLoss": "cross-entropy",
    "NllLoss2D": "cross-entropy",
    "BinaryCrossEntropy": "cross-entropy",
    "BinaryCrossEntropyWithLogits": "cross-entropy",
    "CtcLoss": "CTC loss",
    **dict.fromkeys(DISTANCE_LOSSES, "error"),
}
_LIKELIHOOD, _OVERLAP, _COSINE = "log-likelihood", "overlap with the targets", "cosine similarity"
_LOGARITHMS = ("LogSoftmax", "LogSigmoid", "Log")
_NORMS = RESHAPES | {"Expand", "ClampMin"}
_MAX_MEASURES = 6


@record
class Signs:
    """A loss that is made of measures of fit, all with one sign, and of nothing else that depends on the data.

    Attributes:
        measure: The name of the first.
        is_error: Whether that is better when lower.
        lower_is_better: Whether the loss is.
        stack: The line of a minus sign, if one turns an error round; or else that of the measure.
    """

    measure: str
    is_error: bool
    lower_is_better: bool
    stack: Stack


def read_signs(live: LiveGraph) -> Iterator[Pending[Signs | None]]:
    graph, measures = live.graph, _measures(live)
    if not 0 < len(measures) <= _MAX_MEASURES or not _are_all(graph, measures):
        return
    summaries = [_summary(live, operation, name) for operation, name in measures.items()]
    products = [each for each in graph.tail if each.name in ("Mul", "Div") and len(each.graded) == 1]
    products = [each for each in products if each not in measures]
    if all(summary is not None for summary in summaries) and (rewarded := _has_rewards(live, products)) is not None:
        first, name = next(iter(measures.items()))
        minus = [each for each in graph.tail if each.name == "Neg" and name in _ERRORS.values() and live.stack(each)]
        finish = partial(_signs, list(measures.values()), live.stack([*minus, first][0]))
        yield Pending(finish, rewarded, *(summary for summary in summaries if summary is not None))


def _measures(live: LiveGraph) -> dict[Operation, str]:
    graph, measures = live.graph, {}
    for each in graph.tail:
        source = each.graded[0].before(KEEPING | {"Mul", "Div"}) if each.graded else each
        if each.name in _ERRORS and len(each.graded) == 1:
            measures[each] = _ERRORS[each.name]
        elif source.name in ("Sub", "Rsub") and len(source.graded) == 1 and compared_in(live, each):
            measures[each] = "error"
        elif each.name in ("Gather", "Index") and each.graded[0].before(RESHAPES).name == "LogSoftmax":
            measures[each] = _LIKELIHOOD
        elif each.name == "Mul" and each.shape and all(map(_is_unit_vector, each.graded)):
            measures[each] = _COSINE
    products = (each for each in products_of(graph, _LOGARITHMS) if _is_log_probability(each.graded[0].before(KEEPING)))
    measures |= dict.fromkeys(products, _LIKELIHOOD)
    return measures | dict.fromkeys(overlaps(graph), _OVERLAP)


def _is_log_probability(logarithm: Operation) -> bool:
    """A density also holds the logarithms of its scales."""
    source = logarithm.graded[0].before(KEEPING | {"Add", "Rsub", "Clamp", "ClampMin"})
    return logarithm.name != "Log" or source.name in ("Sigmoid", "Softmax")


def _is_unit_vector(operation: Operation) -> bool:
    operation = operation.before(RESHAPES)
    divisor = operation.inputs[1] if operation.name == "Div" and len(operation.graded) == 2 else None
    return divisor is not None and divisor.before(_NORMS).name == "LinalgVectorNorm"


def _are_all(graph: LossGraph, measures: dict[Operation, str]) -> bool:
    """Each term holds a measure, is the logarithm of a scale, or reaches no layer. The last layers learn, too.

    Behind frozen ones, the error may be raised on purpose, as in an attack.
    """
    layers = [each for each in graph.tail if each.is_layer]
    if not all(any(source.before(RESHAPES).parameter for source in layer.graded) for layer in layers):
        return False
    measured = {each for measure in measures for each in _within(graph, measure)}
    for term in (term for term in graph.terms_under_roots.graded if term not in measured and term.name != "Log"):
        within = _within(graph, term)
        if measures.keys().isdisjoint(within) and any(each.is_layer for each in within):
            return False
    return True


def _within(graph: LossGraph, start: Operation) -> list[Operation]:
    """The part of the tail that leads to an operation."""
    within = [start]
    for each in within:
        if not each.is_layer:
            within += [source for source in each.graded if source in graph.tail and source not in within]
    return within


def _has_rewards(live: LiveGraph, products: list[Operation]) -> Tensor | None:
    """Whether any factor without a gradient is negative, other than a plain minus one."""
    factors = [live.constant_of(each) for each in products if 0 not in each.shape]
    flags = [(each.min() < 0) & ((each.min() != -1) | bool(each.ndim)) for each in factors if each is not None]
    if len(flags) < len(factors):
        return None
    on_device = [flag for flag in flags if not flag.is_cpu]
    on_cpu = any(bool(flag) for flag in flags if flag.is_cpu)
    return torch.stack(on_device).any() | on_cpu if on_device else torch.tensor(on_cpu, device="cpu")


def _summary(live: LiveGraph, operation: Operation, name: str) -> Tensor | None:
    """The lowest and highest weight in the loss; the lowest that is not zero; the ends of the targets."""
    weight = live.weight_of(operation)
    has_targets = operation.name == "Mul" and name in (_LIKELIHOOD, _OVERLAP)
    if weight is None or (targets := live.constant_of(operation) if has_targets else weight.new_zeros(())) is None:
        return None
    least = weight.abs().where(weight != 0, torch.inf).min()
    return torch.stack(
        [each.float().to(weight.device) for each in (weight.min(), weight.max(), least, targets.min(), targets.max())]
    )


def _signs(names: list[str], stack: Stack, rewarded: Floats, *summaries: Floats) -> Signs | None:
    if rewarded:
        return None
    signs = set()
    for name, (lowest, highest, least, *targets) in zip(names, summaries, strict=True):
        # Weights that differ from sample to sample are rewards, which may have any sign.
        uneven = name not in (_OVERLAP, "error") and max(-lowest, highest) > 1.01 * least
        has_one_sign = np.isfinite([lowest, highest, least]).all() and lowest * highest >= 0
        if uneven or not has_one_sign or targets[0] < 0 or targets[1] > 1:
            return None
        signs.add((highest > 0) == (name in _ERRORS.values()))
    return Signs(names[0], names[0] in _ERRORS.values(), bool(signs.pop()), stack) if len(signs) == 1 else None
