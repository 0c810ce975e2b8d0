"""Follows every optimizer that steps during a batch, whether Lightning knows of it or not."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_gradguard.observe import internals
from lightning_gradguard.observe.leftovers import Leftovers
from lightning_gradguard.observe.numerics import gradient_norms
from lightning_gradguard.observe.observations import Batch, Floats, Mask, OptimizerState, Rate, Run
from lightning_gradguard.observe.parameters import Parameters
from lightning_gradguard.observe.weights import WeightSample
from lightning_gradguard.source.frames import Stack, current_stack
from lightning_gradguard.tracing.origins import Origins

Guarded = Callable[..., None]
"""Calls a function with arguments and keeps its exceptions from the user's code."""


@dataclass
class _Record:
    """What is known of one optimizer."""

    inspect_next: bool = False
    last_step: int | None = None
    stepped_at: Stack = ()
    rates: list[Rate] = field(default_factory=list)
    before: tuple[list[Tensor], Floats, WeightSample] | None = None


class OptimizerWatch:
    """Notes each step and its rates, and inspects one step of each optimizer per window.

    Args:
        run: The run.
        guarded: Runs the work of the hooks.
        before_update: Told of an optimizer that is about to use its gradients; says whether there are any to inspect.
        origins: Knows where optimizers and schedulers were built.

    Attributes:
        alert: Whether the next step may need a look before it uses its gradients.
    """

    def __init__(
        self, run: Run, guarded: Guarded, before_update: Callable[[Optimizer], bool], origins: Origins
    ) -> None:
        self.leftovers = Leftovers()
        self._run, self._guarded, self._before_update, self._origins = run, guarded, before_update, origins
        self._records: WeakKeyDictionary[Optimizer, _Record] = WeakKeyDictionary()
        self._inspected: dict[int, tuple[float, float, float]] = {}
        self._managed: Sequence[Optimizer] = ()
        self._thread = 0
        self._step = 0
        self.alert = True
        # Under manual optimization, optimizers step inside `training_step`, where Dynamo would trace the hooks.
        shield: Callable[..., Any] = torch.compiler.disable if run.manual else lambda hook: hook
        self._hooks = internals.StepHooks(shield(self._pre_hook), shield(self._post_hook))
        self._shielded = shield(guarded)

    def watch(self, batch: Batch, managed: Sequence[Optimizer]) -> None:
        """Watch until ``release``."""
        self._managed, self._step, self._thread = managed, batch.step, threading.get_ident()
        self._hooks.install()
        if self._run.watches_leftovers:
            self.leftovers.begin_batch(batch.cleanup)

    def release(self) -> None:
        self._hooks.remove()

    def states(self, parameters: Parameters, schedulers: Sequence[Any]) -> list[OptimizerState]:
        """Describe the optimizers, given Lightning's scheduler configurations."""
        optimizers = dict.fromkeys([*self._managed, *self._records])
        return [self._state(optimizer, parameters, schedulers) for optimizer in optimizers]

    def take_inspections(self, parameters: Parameters) -> tuple[Floats, Floats, Mask]:
        """The gradient norms that the inspected steps found, their update ratios, and which were mere decay."""
        unknown = (math.nan, math.nan, 0.0)
        table = np.array([self._inspected.get(id(tensor), unknown) for tensor in parameters.tensors]).reshape(-1, 3)
        self._inspected = {}
        for record in self._records.values():
            record.inspect_next = True
        self.alert = True
        return table[:, 0], table[:, 1], table[:, 2] > 0

    def _pre_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._guarded(self._gradients_ready, optimizer)
            return None

        # Lightning computes and clips the gradients inside the closure.
        def observed_closure(*arguments: Any, **keywords: Any) -> Any:
            loss = closure(*arguments, **keywords)
            if self.alert or self._run.inspects_next_update:
                self._shielded(self._gradients_ready, optimizer)
            return loss

        if kwargs.get("closure") is closure:
            return args, {**kwargs, "closure": observed_closure}
        return (args[0], observed_closure, *args[2:]), kwargs

    def _post_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            self._guarded(self._stepped, optimizer)

    def _record(self, optimizer: Optimizer) -> _Record:
        record = self._records.get(optimizer)
        if record is None:
            # An inner loop may build an optimizer for every batch, so only those that last are inspected.
            managed = optimizer in self._managed
            record = _Record(inspect_next=managed, stepped_at=() if managed else current_stack())
            self._records[optimizer] = record
        return record

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        computed = self._before_update(optimizer)
        record = self._record(optimizer)
        if computed and (record.inspect_next or self._run.inspects_next_update):
            record.inspect_next = self._run.inspects_next_update = False
            tensors = [tensor for tensor in tensors_of(optimizer) if tensor.requires_grad and not is_lazy(tensor)]
            record.before = (
                tensors,
                gradient_norms(tensors, internals.pending_scale(optimizer)).each,
                WeightSample(tensors),
            )
            self.alert = self._run.manual or any(other.inspect_next for other in self._records.values())

    def _stepped(self, optimizer: Optimizer) -> None:
        record = self._record(optimizer)
        record.last_step = self._step
        if self._run.watches_leftovers:
            self.leftovers.stepped(tensors_of(optimizer))
        self._note_rates(optimizer, record, read_tensors=record.before is not None)
        if record.before is not None:
            (tensors, norms, sample), record.before = record.before, None
            change = WeightSample(tensors).change_since(sample)
            rows = zip(norms.tolist(), change.ratio.tolist(), change.decayed.tolist(), strict=True)
            for key, row in zip(map(id, tensors), rows, strict=True):
                # Of two optimizers that share a parameter, the one that found a gradient counts.
                self._inspected[key] = max(row, self._inspected.get(key, row))

    def _note_rates(self, optimizer: Optimizer, record: _Record, read_tensors: bool) -> None:
        for index, group in enumerate(optimizer.param_groups):
            value = group.get("lr")
            if index == len(record.rates):
                first = math.nan if value is None else float(value)
                record.rates.append(Rate(float(group.get("initial_lr") or first), [first], first, self._step))
            elif value is not None and (read_tensors or not isinstance(value, Tensor)):
                rate, value = record.rates[index], float(value)
                if value != rate.value:
                    rate.change(value, self._step)

    def _state(self, optimizer: Optimizer, parameters: Parameters, schedulers: Sequence[Any]) -> OptimizerState:
        record = self._record(optimizer)
        if len(record.rates) < len(optimizer.param_groups):
            self._note_rates(optimizer, record, read_tensors=True)
        members = np.zeros(len(parameters), dtype=bool)
        groups, strangers = [], 0
        for group, rate in zip(optimizer.param_groups, record.rates, strict=False):
            indices = parameters.indices(group["params"])
            strangers += len(group["params"]) - len(indices)
            members[indices] = True
            groups.append((indices, replace(rate)))
        state = OptimizerState(
            name=type(optimizer).__name__,
            managed=optimizer in self._managed,
            members=members,
            groups=groups,
            strangers=strangers,
            last_step=record.last_step,
            built_at=self._origins.of(optimizer),
            stepped_at=record.stepped_at,
        )
        for config in schedulers:
            if getattr(config.scheduler, "optimizer", None) is optimizer:
                state.scheduler = type(config.scheduler).__name__
                state.scheduler_built_at = self._origins.of(config.scheduler)
                state.scheduler_steps = getattr(config.scheduler, "last_epoch", 0)
                state.scheduler_per_epoch = config.interval == "epoch" and not self._run.manual
        return state


def tensors_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]
