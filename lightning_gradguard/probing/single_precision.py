"""Says why a right backward would fail ``torch.autograd.gradcheck`` on float32 inputs."""

from __future__ import annotations

import torch

from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.experiment import Experiment
from lightning_gradguard.probing.limits import Budget
from lightning_gradguard.probing.precision import wide_copy

# The defaults of `torch.autograd.gradcheck`.
_STEP, _ATOL, _RTOL = 1e-6, 1e-5, 1e-3


def why_float32_fails(call: Call, budget: Budget) -> str:
    """Take one of that check's steps exactly, then with the input and the output rounded. Empty if it passes."""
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
