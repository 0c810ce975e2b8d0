"""What is different about a call in float32."""

from __future__ import annotations

from dataclasses import replace

import torch

from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.differences import Comparison
from lightning_gradguard.probing.experiment import Experiment
from lightning_gradguard.probing.limits import Budget
from lightning_gradguard.probing.precision import wide_copy
from lightning_gradguard.probing.randomness import private_generator

# The defaults of `torch.autograd.gradcheck`.
_STEP, _ATOL, _RTOL = 1e-6, 1e-5, 1e-3
_FAR_ABOVE_ROUNDING = 0.01


def differs_in_float32(call: Call, budget: Budget) -> bool:
    """Whether the gradients change with the precision, as they may where code has a branch for each."""
    wide = Comparison(Experiment(call, budget), private_generator()).derivative
    narrow = Experiment(replace(call, narrow=True), budget).derivative({}, lambda _: wide.cotangent)
    others = {variable.description: gradient for variable, gradient in narrow.gradients.items()}
    return any(
        (gradient - others.get(variable.description, 0.0)).norm() > _FAR_ABOVE_ROUNDING * gradient.norm()
        for variable, gradient in wide.gradients.items()
    )


def why_float32_fails(call: Call, budget: Budget) -> str:
    """Why a right backward would fail ``torch.autograd.gradcheck`` on float32 inputs; empty if it would pass.

    Takes one of that check's steps exactly, then with the input and the output rounded.
    """
    experiment = Experiment(call, budget)
    variable = next((each for each in experiment.variables if each.original.dtype is torch.float32), None)
    if variable is None:
        return ""
    values = wide_copy(variable.original)
    step = torch.zeros(values.numel(), dtype=values.dtype, device=values.device)
    step[values.abs().argmax()] = _STEP
    steps = [sign * step.view(values.shape) for sign in (1, -1)]
    ahead, behind = (experiment.output({variable: each}) for each in steps)
    rounded = [experiment.output({variable: (values + each).float().double() - values}).float() for each in steps]
    exact = ((ahead - behind) / (2 * _STEP)).nan_to_num(0.0, 0.0, 0.0)
    measured = ((rounded[0] - rounded[1]) / (2 * _STEP)).nan_to_num(0.0, 0.0, 0.0)
    excess = (measured - exact).abs() - _ATOL - _RTOL * exact.abs()
    worst = int(excess.argmax())
    if excess[worst] <= 0:
        return ""
    size, change = abs(float(ahead[worst])), abs(float(exact[worst])) * _STEP
    precision, largest = torch.finfo(torch.float32).eps, float(values.abs().max())
    if size * _STEP >= largest * change:
        cause = f"an output of {size:.2g} is rounded by about {size * precision:.1g} and moves by {change:.1g}"
    else:
        cause = f"{variable.description} reaches {largest:.2g}, which is rounded by about {largest * precision:.1g}"
    return f"`torch.autograd.gradcheck` would fail in float32 with its step of {_STEP:g}, only because {cause}"
