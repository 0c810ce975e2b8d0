"""The course that a scheduler is set to take, from its settings. The scheduler itself is never stepped."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim import lr_scheduler

from lightning_gradguard.common.failures import OWN_ERRORS
from lightning_gradguard.probing.confinement import copier_for
from lightning_gradguard.probing.limits import Budget
from lightning_gradguard.probing.sandbox import plain_autograd, sandbox

_SPENT = 0.01
_LONGEST = 10**8
_SECONDS = 1.0


@dataclass(frozen=True)
class Schedule:
    """Counted in advances of the scheduler.

    Attributes:
        warm_up: Until the rate is at its highest.
        length: Until it has run its course, if it has an end.
        spent: Until the rate is down to a hundredth for good, if ever.
        repeats: Whether the rate climbs again after its ``length``, though it is not meant to.
    """

    warm_up: int = 0
    length: int | None = None
    spent: int | None = None
    repeats: bool = False


def schedule_of(scheduler: Any) -> Schedule | None:
    """None for a class that is not torch's own."""
    kind = type(scheduler)
    if kind is lr_scheduler.LambdaLR:
        return _of_function(scheduler.lr_lambdas[0])
    if kind is lr_scheduler.SequentialLR:
        return _of_sequence(scheduler)
    if kind is lr_scheduler.OneCycleLR:
        return Schedule(round(scheduler._schedule_phases[0]["end_step"]) + 1, scheduler.total_steps)
    if kind is lr_scheduler.CosineAnnealingLR:
        return Schedule(length=scheduler.T_max, repeats=True)
    if kind is lr_scheduler.PolynomialLR:
        return Schedule(length=scheduler.total_iters, spent=scheduler.total_iters)
    if kind is lr_scheduler.LinearLR and scheduler.end_factor < scheduler.start_factor:
        ends = scheduler.end_factor <= _SPENT * scheduler.start_factor
        return Schedule(length=scheduler.total_iters, spent=scheduler.total_iters if ends else None)
    if kind in (lr_scheduler.LinearLR, lr_scheduler.ConstantLR):
        return Schedule(warm_up=scheduler.total_iters)
    if kind in (lr_scheduler.StepLR, lr_scheduler.ExponentialLR, lr_scheduler.MultiStepLR) and 0 < scheduler.gamma < 1:
        drops = math.ceil(math.log(_SPENT) / math.log(scheduler.gamma) - 1e-9)
        if kind is lr_scheduler.MultiStepLR:
            return Schedule(spent=next(iter(sorted(scheduler.milestones.elements())[drops - 1 :]), None))
        return Schedule(spent=drops * getattr(scheduler, "step_size", 1))
    return None


def _of_sequence(scheduler: Any) -> Schedule | None:
    first, last = (schedule_of(scheduler._schedulers[index]) for index in (0, -1))
    if first is None or not scheduler._milestones:
        return None
    start, last = scheduler._milestones[-1], last or Schedule()
    length, spent = (count and start + count for count in (last.length, last.spent))
    return Schedule(min(first.warm_up, scheduler._milestones[0]), length, spent, last.repeats)


def _of_function(function: Callable[[int], float]) -> Schedule | None:
    """A copy is called, and only as far as it is plainly pure."""
    given = function.keywords if isinstance(function, partial) else {}
    # transformers binds the length by this name. Its cosine goes on after that, and would seem to have no end.
    length = given.get("num_training_steps")
    budget = Budget(max_seconds=_SECONDS, max_elements=2**16)
    with plain_autograd():
        copier = copier_for(lambda tensor, path: torch.empty(0, device="meta"), budget)
        try:
            copy = copier.copy(function)
            with sandbox(budget):
                return _of_curve(
                    lambda count: float(copy(count)), length if isinstance(length, int) and length > 0 else None
                )
        except OWN_ERRORS:
            return None
        finally:
            copier.close()


def _of_curve(factor: Callable[[int], float], length: int | None) -> Schedule | None:
    counts = [0, *np.unique(np.geomspace(1, length or _LONGEST, 200).round().astype(int)).tolist()]
    values = np.array([factor(count) for count in counts])
    falls = np.flatnonzero(np.diff(values) < 0)
    top = int(values[: falls[0] + 1].argmax() if len(falls) else values.argmax())
    if not np.isfinite(values).all() or values[top] <= 0 or not values.min() < values[top]:
        return None
    around = counts[max(top - 1, 0)], counts[min(top + 1, len(counts) - 1)]
    warm_up = _first(lambda count: factor(count + 1) <= factor(count) > values[0], *around) if top else 0
    peak = max(values[top], factor(warm_up))
    last = int(np.flatnonzero(values > _SPENT * peak)[-1])
    spent = _first(lambda n: factor(n) <= _SPENT * peak, *counts[last : last + 2]) if last + 1 < len(counts) else None
    if length is None and len(falls):
        # It ends where it first stops falling.
        rests = falls[0] + np.flatnonzero(np.diff(values[falls[0] :]) >= 0)
        bottom = int(rests[0]) if len(rests) and values[rests[0]] < peak / 4 else 0
        if bottom and values[bottom:].max() - values[bottom] <= _SPENT * peak:
            length = _first(lambda count: factor(count) <= values[bottom], *counts[bottom - 1 : bottom + 1])
    return Schedule(warm_up, length, spent)


def _first(holds: Callable[[int], object], low: int, high: int) -> int:
    return low + bisect.bisect_left(range(low, high), True, key=lambda count: bool(holds(count)))
