"""Recognises the shape of a mismatch: the surrogates that people mean, and the slips that they make."""

from __future__ import annotations

import math

import torch

from lightning_gradguard.probing.differences import STEPS, Agreement, Comparison
from lightning_gradguard.probing.experiment import Variable
from lightning_gradguard.probing.limits import OverBudget
from lightning_gradguard.probing.precision import wide_copy

_DIRECTIONS = 3
_SAME_RATIO = 1e-3
_NO_PATTERN = "disagrees with finite differences"


def surrogate(comparison: Comparison, variable: Variable) -> str:
    """Why the backward is probably meant to differ from the forward's derivative; empty if nothing suggests so."""
    if comparison.experiment.call.second_order:  # its first derivative has passed
        return ""
    if comparison.is_flat_in(variable):
        return f"its forward is flat in {variable.description}, as in a straight-through estimator"
    direction, step = comparison.direction(variable), max(STEPS)
    output = comparison.output_at({variable: direction}, step)
    moved = (wide_copy(variable.original) + (step * direction + comparison.origin.get(variable, 0.0))).reshape(-1)
    if output.shape == moved.shape and not moved.is_complex() and torch.allclose(output, moved, rtol=1e-12, atol=0.0):
        return f"its forward returns {variable.description} unchanged, as in gradient reversal"
    return ""


def may_be_meant(comparison: Comparison, variable: Variable) -> bool:
    """Whether the backward withholds the gradient or passes it on as it is, as a pass-through clamp does."""
    gradient, cotangent = comparison.derivative.gradients.get(variable), comparison.derivative.cotangent
    if gradient is None or not gradient.any():
        return True
    gradient = gradient.reshape(-1)
    return gradient.shape == cotangent.shape and bool(((gradient == cotangent) | (gradient == 0)).all())


def describe(comparison: Comparison, variable: Variable) -> str:
    """Say how one gradient is wrong."""
    try:
        pattern = _pattern(comparison, variable)
    except OverBudget:  # the failure is already proven
        pattern = _NO_PATTERN
    kind = "second derivative by" if comparison.experiment.call.second_order else "gradient of"
    return f"the {kind} {variable.description} {pattern}"


def _pattern(comparison: Comparison, variable: Variable) -> str:
    derivative = comparison.derivative
    gradient = derivative.gradients.get(variable)
    if gradient is None or not gradient.any():
        return f"is {'missing' if gradient is None else 'zero'}, although the output depends on it"
    doubled = comparison.experiment.derivative(comparison.origin, lambda _: 2 * derivative.cotangent)
    if torch.equal(doubled.gradients.get(variable, 2 * gradient), gradient):
        return "ignores the incoming gradient"
    measured = [comparison.measure(variable) for _ in range(_DIRECTIONS)]
    slopes = [slope for agreement, slope in measured if agreement is not Agreement.UNSTABLE and slope.scale]
    ratios = [slope.analytic / slope.numeric for slope in slopes if slope.numeric]
    if len(ratios) > 1 and all(math.isclose(ratio, ratios[0], rel_tol=_SAME_RATIO) for ratio in ratios):
        if math.isclose(ratios[0], -1.0, rel_tol=_SAME_RATIO):
            return "has its sign flipped"
        return f"is {ratios[0]:.4g} times what it should be"
    if not slopes:
        return _NO_PATTERN
    percent = 100 * math.hypot(*(slope.error for slope in slopes)) / math.sqrt(len(slopes))
    return f"is off by about {float(f'{percent:.1g}'):g}%"
