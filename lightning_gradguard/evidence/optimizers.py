"""The optimizers, their rates and their schedules, whether the host knows of them or not."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.common.devices import to_cpu
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.parameters import Mask, Parameters, ParameterTable
from lightning_gradguard.evidence.schedules import Schedule, schedule_of
from lightning_gradguard.evidence.step_hooks import inside_backward
from lightning_gradguard.findings import Location
from lightning_gradguard.source.calls import last_use_of_rate
from lightning_gradguard.source.frames import Stack, current_stack, origin_of
from lightning_gradguard.source.locate import code_of, locate_function
from lightning_gradguard.tracing.origins import Origin, Origins

Schedulers = Sequence[tuple[Any, bool, int]]
"""Each scheduler, whether the host advances it by the epoch, and after how many epochs or steps."""


@record
class Rate:
    """The learning rate of one parameter group.

    Attributes:
        configured: The rate that the optimizer was built with.
        recent: The last three distinct values, the present one last.
        peak: The highest value so far.
        since: The step at which it took the present value.
        negligible_since: The step since which it has been below a ten-thousandth of its peak, if it is.
    """

    configured: float
    recent: Sequence[float]
    peak: float
    since: int
    negligible_since: int | None = None

    def changed(self, value: float, step: int) -> Rate:
        peak = max(self.peak, value)
        negligible_since = step if self.negligible_since is None else self.negligible_since
        return Rate(
            self.configured, (*self.recent[-2:], value), peak, step, None if value > peak * 1e-4 else negligible_since
        )

    @property
    def value(self) -> float:
        return self.recent[-1]

    @property
    def rising(self) -> bool:
        """Whether the last change was up to a new peak, as in a warm-up."""
        return len(self.recent) > 1 and self.value >= self.peak


@record
class OptimizerState:
    """An optimizer at the end of a window.

    Attributes:
        name: The name of its class.
        managed: Whether the host knows of it, as when ``configure_optimizers`` returned it.
        members: Which of the window's parameters it holds.
        groups: The indices of each group's parameters, and the group's rate.
        strangers: How many tensors it holds that are not in the model.
        last_step: When it last stepped, if ever.
        step_before: When it had stepped before that batch, if ever.
        origin: Where it was built, if that was seen.
        scheduler_origin: Where its scheduler was.
        stepped_at: Where it was stepped, if the user's code does that.
        after_pass: How many backward passes the batch had had by then.
        step_defined_at: Where its ``step`` updates a weight, or else begins, if the user wrote it.
        scheduler: The name of its scheduler's class, if it has one.
        scheduler_steps: How often the scheduler has advanced.
        scheduler_per_epoch: Whether the host advances the scheduler only once an epoch.
        scheduler_frequency: After how many epochs or steps it does.
        schedule: The course that the scheduler is set to take, if that is known.
        before_pass: Its last step came before any backward pass of that batch.
        maximizes: It is told to climb the gradient.
        used_rates: By step of the window, the rate of each group; NaN for a tensor that was not read.
    """

    name: str
    managed: bool
    members: Mask
    groups: Sequence[tuple[Sequence[int], Rate]]
    strangers: int
    last_step: int | None
    step_before: int | None = None
    origin: Origin = field(default_factory=Origin)
    scheduler_origin: Origin = field(default_factory=Origin)
    stepped_at: Stack = ()
    after_pass: int = 0
    step_defined_at: Location | None = None
    scheduler: str = ""
    scheduler_steps: int = 0
    scheduler_per_epoch: bool = False
    scheduler_frequency: int = 1
    schedule: Schedule | None = None
    maximizes: bool = False
    before_pass: bool = False
    used_rates: Mapping[int, Sequence[float]] = field(default_factory=dict)

    @property
    def gap(self) -> int:
        """How far apart its last two steps were, or 0."""
        return 0 if self.last_step is None or self.step_before is None else self.last_step - self.step_before


@record
class Optimizers:
    """All optimizers at the end of a window.

    Attributes:
        step: The last step of the window.
        passes: The most backward passes that one of its batches had.
        batches: How many there have been since this fit began.
        updates: In how many of those any optimizer has been seen to step.
    """

    step: int
    parameters: Parameters
    states: Sequence[OptimizerState]
    passes: int = 1
    batches: int = 0
    updates: int = 0

    def __iter__(self) -> Iterator[OptimizerState]:
        return iter(self.states)

    def __len__(self) -> int:
        return len(self.states)

    @property
    def rates(self) -> list[tuple[OptimizerState, Rate]]:
        return [(optimizer, rate) for optimizer in self for _, rate in optimizer.groups]

    @cached_property
    def held(self) -> Mask:
        """The parameters that some optimizer holds."""
        return np.asarray(np.any([np.zeros(len(self.parameters)), *(state.members for state in self)], axis=0))


@dataclass
class _History:
    stepped_at: Stack
    step_defined_at: Location | None
    after_pass: int = 0
    before_pass: bool = False
    last_step: int | None = None
    step_before: int | None = None
    rates: list[Rate] = field(default_factory=list)
    used: list[float] = field(default_factory=list)
    used_rates: dict[int, list[float]] = field(default_factory=dict)
    # By the `id` of the scheduler.
    schedules: dict[int, Schedule | None] = field(default_factory=dict)


class OptimizerReader:
    """Notes each step and its rates.

    Attributes:
        managed: The optimizers that the host knows of.
        passes: As in ``Optimizers``, so far.
        lasting: Those that were there when the last window ended. An inner loop may build one for every batch.
    """

    def __init__(self, origins: Origins) -> None:
        self.managed: Sequence[Optimizer] = ()
        self.passes = self._updates = 0
        self._last_step = -1
        self._steps_in_hooks = False
        self.lasting: WeakKeyDictionary[Optimizer, _History] = WeakKeyDictionary()
        self._origins = origins
        self._histories: WeakKeyDictionary[Optimizer, _History] = WeakKeyDictionary()

    def stepped(self, optimizer: Optimizer, step: int, passes: int, inspected: bool) -> None:
        """The stack, and a rate that is a tensor, cost too much to read unless the step is ``inspected``."""
        history = self._history(optimizer, stepping=True)
        self._updates, self._last_step = self._updates + (step != self._last_step), step
        if step != history.last_step:
            history.step_before, history.last_step = history.last_step, step
        history.before_pass = not passes
        if inspected:
            history.stepped_at, history.after_pass = current_stack(), passes
        given = [group.get("lr") for group in optimizer.param_groups]
        # Most steps keep the very numbers of the step before.
        if inspected or len(given) != len(history.used) or not all(map(operator.is_, given, history.used)):
            _note_rates(optimizer, history.rates, step, inspected)
            history.used = [
                rate.value if inspected or not isinstance(value, Tensor) else math.nan
                for rate, value in zip(history.rates, given, strict=False)
            ]
        history.used_rates[step] = history.used

    def take(self, step: int, batches: int, table: ParameterTable, schedulers: Schedulers) -> Optimizers:
        optimizers = dict.fromkeys([*self.managed, *self._histories])
        states = [self._state(optimizer, step, table, schedulers) for optimizer in optimizers]
        passes, self.passes, self.lasting = self.passes, 0, self._histories.copy()
        return Optimizers(step, table.parameters, states, passes, batches, self._updates)

    def awaiting_hooks(self, table: ParameterTable) -> Mask:
        """The parameters whose optimizer steps in a gradient hook. Until that has run, the optimizer is unknown."""
        hooked = (self._steps_in_hooks and bool(tensor._post_accumulate_grad_hooks) for tensor in table.tensors)
        return np.fromiter(hooked, dtype=bool)

    def _history(self, optimizer: Optimizer, stepping: bool = False) -> _History:
        history = self._histories.get(optimizer)
        if history is None:
            self._steps_in_hooks |= inside_backward()
            history = self._histories[optimizer] = _History(
                current_stack() if stepping else (), _own_step(type(optimizer).step)
            )
        return history

    def _state(self, optimizer: Optimizer, step: int, table: ParameterTable, schedulers: Schedulers) -> OptimizerState:
        history = self._history(optimizer)
        if len(history.rates) < len(optimizer.param_groups):
            _note_rates(optimizer, history.rates, step, read_tensors=True)
        groups = [table.indices(group["params"]) for group in optimizer.param_groups]
        members = np.zeros(len(table.names), dtype=bool)
        members[[index for group in groups for index in group]] = True
        own = [pair for pair in schedulers if getattr(pair[0], "optimizer", None) is optimizer]
        scheduler, per_epoch, frequency = (
            max(reversed(own), key=lambda each: _advances(each[0])) if own else (None, False, 1)
        )
        if id(scheduler) not in history.schedules:
            history.schedules = {id(scheduler): schedule_of(scheduler) if len(own) == 1 else Schedule()}
        used_rates, history.used_rates = history.used_rates, {}
        return OptimizerState(
            name=type(optimizer).__name__,
            managed=optimizer in self.managed,
            members=members,
            groups=list(zip(groups, history.rates, strict=False)),
            strangers=len(tensors_of(optimizer)) - sum(map(len, groups)),
            last_step=history.last_step,
            step_before=history.step_before,
            origin=self._origins.of(optimizer),
            scheduler_origin=self._origins.of(scheduler) if own else Origin(),
            stepped_at=history.stepped_at,
            after_pass=history.after_pass,
            step_defined_at=history.step_defined_at,
            scheduler=type(scheduler).__name__ if own else "",
            scheduler_steps=_advances(scheduler),
            scheduler_per_epoch=per_epoch,
            scheduler_frequency=frequency,
            schedule=history.schedules[id(scheduler)],
            before_pass=history.before_pass,
            maximizes=any(group.get("maximize") for group in optimizer.param_groups),
            used_rates=used_rates,
        )


def tensors_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _advances(scheduler: object) -> int:
    return int(getattr(scheduler, "last_epoch", 0))


@lru_cache(maxsize=32)
def _own_step(step: object) -> Location | None:
    code = code_of(step)
    if code is None or origin_of(code.co_filename) != "user":
        return None
    return last_use_of_rate(code) or locate_function(step)


def _note_rates(optimizer: Optimizer, rates: list[Rate], step: int, read_tensors: bool) -> None:
    groups: Sequence[Any] = optimizer.param_groups
    if read_tensors or len(rates) < len(groups):
        values = [group.get(key) for group in groups for key in ("lr", "initial_lr")]
        read = iter(to_cpu([value for value in values if isinstance(value, Tensor)]))
        values = [float(next(read)) if isinstance(value, Tensor) else value for value in values]
        groups = [{"lr": now, "initial_lr": first} for now, first in zip(values[::2], values[1::2], strict=True)]
    for index, group in enumerate(groups):
        value = group.get("lr")
        if index == len(rates):
            first = math.nan if value is None else float(value)
            rates.append(Rate(float(group.get("initial_lr") or first), (first,), first, step))
        elif value is not None and not isinstance(value, Tensor) and value != rates[index].value:
            rates[index] = rates[index].changed(float(value), step)
