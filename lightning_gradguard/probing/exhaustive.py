"""Runs ``torch.autograd.gradcheck`` itself on the float64 copy."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.differences import Comparison, unmasked
from lightning_gradguard.probing.experiment import Experiment, Offsets
from lightning_gradguard.probing.limits import Budget, OverBudget
from lightning_gradguard.probing.precision import fits_float32, wide_copy
from lightning_gradguard.probing.randomness import private_generator
from lightning_gradguard.probing.verdicts import Judgement, blame

_NAME = "`torch.autograd.gradcheck`"
_STEP, _NARROW_STEP, _ATOL = 1e-6, 1e-3, 1e-5
_ROUNDING_MARGIN = 8


def jacobians_agree(call: Call, budget: Budget) -> bool:
    """Whether every entry of the Jacobian passes, at the given values or, as on a kink, right next to them.

    Raises:
        OverBudget: If the Jacobian has more than ``max_elements`` entries, or takes too long.
    """
    experiment = Experiment(call, budget)
    entries = experiment.output({}).numel() * sum(variable.original.numel() for variable in experiment.variables)
    if entries > budget.max_elements:
        raise OverBudget(f"its Jacobian is larger than `max_elements={budget.max_elements}`")
    jitter = Comparison(experiment, private_generator()).jitter()
    return _passes(experiment, {}, jitter) or _passes(experiment, jitter, jitter)


def confirmed(judgement: Judgement, call: Call, budget: Budget) -> Judgement:
    """Add the verdict on the whole Jacobian. The directional one stays where it explains or excuses a mismatch."""
    if judgement.verdict == "inconclusive":
        return judgement
    try:
        agrees = jacobians_agree(call, budget)
    except OverBudget as limit:
        return replace(judgement, reason=f"{judgement.reason}; {_NAME} was not run to the end, since {limit}")
    if judgement.verdict == "passed" and not agrees:
        return blame(call, f"{_NAME} finds wrong entries in the Jacobian, which random directions miss", guess=True)
    if agrees and judgement.verdict == "failed":
        return replace(judgement, reason=f"{judgement.reason}; the error is within the tolerance of {_NAME}")
    return replace(judgement, reason=f"{judgement.reason}; {_NAME} {'passes' if agrees else 'fails'} too")


def _passes(experiment: Experiment, origin: Offsets, jitter: Offsets) -> bool:
    variables = experiment.variables
    output = experiment.output(jitter)
    finite = unmasked(output)

    class Copy(torch.autograd.Function):
        """The experiment as a function of its offsets; each evaluation still gets a fresh copy."""

        @staticmethod
        def forward(ctx: Any, *offsets: Tensor) -> Tensor:
            moved = {variable: offset.detach() for variable, offset in zip(variables, offsets, strict=True)}
            with torch.enable_grad():
                return experiment.output(moved).where(finite, 0.0)

        @staticmethod
        def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
            with torch.enable_grad():
                gradients = experiment.derivative(origin, lambda _: cotangent * finite).gradients
            return tuple(gradients.get(variable) for variable in variables)

    narrow = experiment.call.narrow or fits_float32(output[finite])
    step = _NARROW_STEP if narrow else _STEP
    rounding = torch.finfo(torch.float32 if narrow else torch.float64).eps
    noise = _ROUNDING_MARGIN * rounding * float(output[finite].abs().max()) / step
    zeros = {variable: torch.zeros_like(wide_copy(variable.original)) for variable in variables}
    inputs = tuple((zero + origin.get(variable, 0.0)).requires_grad_() for variable, zero in zeros.items())
    return torch.autograd.gradcheck(
        Copy.apply,
        inputs,
        eps=step,
        atol=_ATOL + noise,
        nondet_tol=_ATOL,
        raise_exception=False,
        check_undefined_grad=False,
    )
