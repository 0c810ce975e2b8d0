"""The course that a scheduler is set to take, from its settings. The scheduler itself is never stepped."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim import lr_scheduler

from lightning_gradguard.common.failures import OWN_ERRORS
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.probing.confinement import copier_for
from lightning_gradguard.probing.limits import Budget, Inconclusive
from lightning_gradguard.probing.sandbox import plain_autograd, sandbox

_SPENT = 0.01
_WARMS_UP = 0.9
_NEGLIGIBLE = 1e-6
_LONGEST = 10**7
_POINTS, _AFTER_THE_END = 200, 3
_SECONDS = 1.0


@record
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
    """None if it cannot be read: its class is not torch's own, or its function is not plainly pure."""
    kind = type(scheduler)
    if kind is lr_scheduler.LambdaLR:
        each = set(map(_of_function, dict.fromkeys(scheduler.lr_lambdas)))
        return None if None in each else each.pop() if len(each) == 1 else Schedule()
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
        share = scheduler.factor if kind is lr_scheduler.ConstantLR else scheduler.start_factor / scheduler.end_factor
        return Schedule(warm_up=scheduler.total_iters * (share < _WARMS_UP))
    if kind in (lr_scheduler.StepLR, lr_scheduler.ExponentialLR, lr_scheduler.MultiStepLR) and 0 < scheduler.gamma < 1:
        drops = math.ceil(math.log(_SPENT) / math.log(scheduler.gamma) - 1e-9)
        if kind is lr_scheduler.MultiStepLR:
            return Schedule(spent=next(iter(sorted(scheduler.milestones.elements())[drops - 1 :]), None))
        return Schedule(spent=drops * getattr(scheduler, "step_size", 1))
    return Schedule() if kind.__module__.startswith("torch.") else None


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

            def factor(count: int) -> float:
                budget.check_time()
                return float(copy(count))

            with sandbox(budget):
                return _of_curve(factor, length if isinstance(length, int) and length > 0 else None)
        except (Inconclusive, *OWN_ERRORS):
            return None
        finally:
            copier.close()


def _sampled(factor: Callable[[int], float], last: int) -> tuple[list[int], Floats]:
    """Counts grow slowly, and end with the rate: no clock can interrupt a power of integers once it has begun."""
    counts, values = [0], [factor(0)]
    for count in np.unique(np.geomspace(1, last, _POINTS).round().astype(int)).tolist():
        counts.append(count)
        values.append(factor(count))
        if len(values) > _AFTER_THE_END and 0 < max(values[-_AFTER_THE_END:]) < _NEGLIGIBLE * max(values):
            break
    return counts, np.array(values)


def _of_curve(factor: Callable[[int], float], length: int | None) -> Schedule | None:
    counts, values = _sampled(factor, length or _LONGEST)
    if not np.isfinite(values).all():
        return None
    falls = np.flatnonzero(np.diff(values) < 0)
    top = int(values[: falls[0] + 1].argmax() if len(falls) else values.argmax())
    if values[top] <= 0 or not values.min() < values[top]:
        return Schedule()

    def between(first: int, last: int) -> tuple[int, int]:
        return counts[max(first, 0)], counts[min(last, len(counts) - 1)]

    warms_up = top and values[0] < _WARMS_UP * values[top]
    warm_up = _first(lambda n: factor(n + 1) <= factor(n) > values[0], *between(top - 1, top + 1)) if warms_up else 0
    peak = max(values[top], factor(warm_up))
    last = int(np.flatnonzero(values > _SPENT * peak)[-1])
    spent = _first(lambda n: factor(n) <= _SPENT * peak, *between(last, last + 1)) if last + 1 < len(counts) else None
    # It ends where it first stops falling, unless that is only one stair of several.
    rests = falls[0] + np.flatnonzero(np.diff(values[falls[0] :]) >= 0) if len(falls) and length is None else []
    bottom = next(iter(rests), 0)
    if not bottom or values[bottom] > peak / 4 or values[bottom:].min() < values[bottom] - 5 * _SPENT * peak:
        return Schedule(warm_up, length, spent)
    length = _first(lambda n: factor(n + 1) >= factor(n), *between(bottom - 1, bottom + 1))
    # A leap back to the top is a restart, which is meant.
    swings = values[bottom:].max() > peak / 2 > factor(length + 1)
    return Schedule(warm_up, length, spent, repeats=bool(swings))


def _first(holds: Callable[[int], object], low: int, high: int) -> int:
    return low + bisect.bisect_left(range(low, high), True, key=lambda count: bool(holds(count)))
