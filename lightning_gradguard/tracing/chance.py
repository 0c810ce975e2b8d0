"""What deep traces say about a flat loss: is it at chance, and do the outputs follow the inputs?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, median

from lightning_gradguard.common.records import record
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.operations import RESHAPES
from lightning_gradguard.tracing.record import Fit, Trace, Value, ancestors, few_of_each_line
from lightning_gradguard.tracing.terms import Terms

_DISTANCES = frozenset({"square", "pow", "abs", "mul"})
_HINGES = frozenset({"relu", "clamp", "clamp_min", "clip"})
_AT_CHANCE = 0.97
_WORSE = 1.15
# Far above it, the batch is likelier to be sorted, so that its targets say little about chance.
_UNRELATED = 1.5
_BETTER = 0.85
_CONSTANT_PREDICTION = 0.05
_CONSTANT_OUTPUT = 0.01
_STANDARD_ERRORS = 3
_LINEAR_LAYERS = frozenset({"linear", "conv1d", "conv2d", "conv3d"})
_TO_PROBABILITIES = frozenset({"softmax", "log_softmax", "sigmoid"})


@record
class Standing:
    """How a model compares with one that ignores its input.

    Attributes:
        chance: Says that the loss is no better than chance, if so.
        close: It is at chance in every traced batch, rather than worse.
        at_margin: Chance is a margin.
        better: It is clearly better than chance.
        ignores_input: The outputs are nearly the same for all samples.
        follows_targets: What differences there are between the outputs go with the targets.
        broadcast: The shapes, if every prediction is compared with every target.
        only_class: The class that is predicted for every sample of every traced batch, if there is one.
        linear: If several layers follow each other with no activation anywhere between them, the name of the last.
        stack: Where the loss is computed.
    """

    chance: str = ""
    close: bool = False
    at_margin: bool = False
    better: bool = False
    ignores_input: bool = False
    follows_targets: bool = False
    broadcast: str = ""
    only_class: int | None = None
    linear: str = ""
    stack: Stack = ()


def standing(traces: Sequence[Trace], level: float) -> Standing:
    """Judge a loss that rests at ``level`` by the traces of a few batches."""
    losses = [backward.loss for trace in traces for backward in trace.passes[:1]]
    terms = [term for loss in losses for term in few_of_each_line(Terms(loss).graded)]
    fits = [(value, value.fit) for value in map(_compared, terms) if value.fit and _is_usable(value.fit)]
    if fits:
        return _by_fits(fits, level)
    ignores_input = bool(losses) and all(map(_has_constant_output, losses))
    hinge = next((term for term in terms if _margin(term) > 0), None)
    if hinge is None:
        return Standing(ignores_input=ignores_input, stack=terms[0].site.stack if terms else ())
    margin = _margin(hinge)
    at_margin = _AT_CHANCE * margin <= level <= _WORSE * margin
    return Standing(
        chance=f"it sits at the margin ({margin:.4g})" if at_margin else "",
        close=at_margin,
        at_margin=at_margin,
        better=level < _BETTER * margin,
        ignores_input=ignores_input,
        stack=hinge.site.stack,
    )


def _by_fits(fits: Sequence[tuple[Value, Fit]], level: float) -> Standing:
    chances = [fit.chance for _, fit in fits]
    ratio = fmean(fit.error for _, fit in fits) / fmean(chances)
    value, fit = max(fits, key=lambda pair: bool(pair[1].broadcast))
    is_whole_loss = abs(level - fit.error) < level / 3
    if is_whole_loss and 0.9 < ratio < _WORSE and len(set(chances)) == 1:
        # A few batches are noisy, and the level over many can tip the balance.
        ratio = (ratio + 2 * level / chances[0]) / 3
    subject, verb = "it" if is_whole_loss else "its main term", "sits at" if ratio < _WORSE else "is worse than"
    # The labels of a single batch may be untypical.
    typical = min((fit for _, fit in fits), key=lambda fit: abs(fit.chance - median(chances)))
    return Standing(
        chance=f"{subject} {verb} {typical.description}" if _AT_CHANCE <= ratio < _UNRELATED else "",
        close=all(_BETTER < fit.error / fit.chance < 1 / _BETTER for _, fit in fits) and ratio < _WORSE,
        better=ratio < _BETTER,
        ignores_input=max(fit.spread for _, fit in fits) < _CONSTANT_PREDICTION and ratio >= _BETTER,
        follows_targets=sum(fit.agreement for _, fit in fits) > _STANDARD_ERRORS * math.sqrt(len(fits)),
        broadcast=fit.broadcast,
        only_class=fit.only_class if len({fit.only_class for _, fit in fits}) == 1 else None,
        linear=_last_of_linear_layers(value),
        stack=value.site.stack,
    )


def _last_of_linear_layers(compared: Value) -> str:
    values = {value for value in ancestors(compared.inputs) if value.real and not value.state}
    layers = {value for value in values if value.name in _LINEAR_LAYERS}
    last = max(layers, key=lambda value: value.index, default=None)
    before = [value for value in ancestors([last]) if value in values] if last is not None else []
    stacked = sum(value in layers for value in before) > 1
    linear = all(value.name in _LINEAR_LAYERS | RESHAPES | {"dropout"} for value in before)
    return last.site.module or "" if last is not None and stacked and linear else ""


def _is_usable(fit: Fit) -> bool:
    return math.isfinite(fit.error) and fit.chance > 0


def _compared(term: Value) -> Value:
    """The value that holds a term's fit: itself, or the difference that it squares."""
    while term.name == "sqrt" and len(inner := Terms(term.inputs[0]).graded) == 1:
        term = inner[0]
    return term.inputs[0] if term.name in _DISTANCES and len(set(term.inputs)) == 1 else term


def _margin(term: Value) -> float:
    if "margin" in term.name or "triplet" in term.name:
        # torch passes a margin on by keyword or as the first number.
        return term.numbers[0] if term.numbers else 1.0
    if term.name in _HINGES and term.inputs:
        return max((abs(number) for value in Terms(term.inputs[0]).sums for number in value.numbers), default=0.0)
    return 0.0


def _has_constant_output(loss: Value) -> bool:
    values = list(ancestors([loss]))
    last = max((value for value in values if value.spread is not None), key=lambda value: value.index, default=None)
    if last is None or last.spread is None:
        return False
    # Other outputs may have a large offset, as temperatures in kelvin do.
    are_scores = any(value.name in _TO_PROBABILITIES and value.index > last.index for value in values)
    return last.spread < (_CONSTANT_PREDICTION if are_scores else _CONSTANT_OUTPUT)
