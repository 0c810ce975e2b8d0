"""The private names of Lightning and torchmetrics that the observer needs, each with a fallback."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torchmetrics import Metric


def logging_step(trainer: Trainer) -> int:
    """The x-axis of Lightning's scalars, which unlike ``global_step`` does not count each optimizer."""
    step: int | None = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", None)
    return trainer.global_step if step is None else step


def accumulates(trainer: Trainer) -> bool:
    """Whether the present batch only adds to the gradients, with no optimizer step."""
    if trainer.accumulate_grad_batches == 1:
        return False
    should_accumulate = getattr(trainer.fit_loop, "_should_accumulate", None)
    return bool(should_accumulate and should_accumulate())


def loss_scale(trainer: Trainer) -> Tensor | None:
    """The scaler's factor, left on the device."""
    scaler: Any = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return None
    scale = getattr(scaler, "_scale", None)
    return scale.reshape(()) if isinstance(scale, Tensor) else torch.tensor(scaler.get_scale())


def last_batch_value(metric: Metric) -> object:
    """What the metric returned when it was last called."""
    return getattr(metric, "_forward_cache", None)


def compute_locally(metric: Metric) -> object:
    """The metric's value on this rank, leaving the metric as it is."""
    copy = metric.clone()
    copy.sync_on_compute = copy._to_sync = False
    return copy.compute()


def call_training_step(module: Any, data: Any, index: int) -> Any:
    """Call ``training_step`` as Lightning does, which passes the index only if it is taken."""
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    return module.training_step(data, index) if takes_index else module.training_step(data)


def rejects_unused_parameters(trainer: Trainer) -> list[str] | None:
    """If DDP raises after a backward pass that misses a parameter: the names that it overlooks."""
    wrapper = trainer.strategy.model
    if not isinstance(wrapper, DistributedDataParallel) or wrapper.find_unused_parameters or wrapper.static_graph:
        return None
    return list(wrapper.parameters_to_ignore)


def pending_scale(optimizer: Optimizer) -> Tensor | None:
    """The loss scale that a fused optimizer is about to divide its gradients by."""
    scale = getattr(optimizer, "grad_scale", None)
    return scale.reshape(()) if isinstance(scale, Tensor) else None


def skips_overflows(optimizer: Optimizer) -> bool:
    """Whether a scaler has told a fused optimizer to skip this step if a gradient is not finite."""
    return getattr(optimizer, "found_inf", None) is not None


def after_each_backward(parameters: Sequence[Tensor], callback: Callable[[], None], cleanup: ExitStack) -> None:
    """Be told when a backward pass that reaches any of the parameters has ended."""
    queued = False

    def finish() -> None:
        nonlocal queued
        queued = False
        callback()

    def queue(_: Tensor) -> None:
        nonlocal queued
        if not queued:
            queued = True
            torch.autograd.Variable._execution_engine.queue_callback(finish)

    for parameter in parameters:
        if parameter.requires_grad and not is_lazy(parameter):
            cleanup.callback(parameter.register_post_accumulate_grad_hook(queue).remove)


def planned_steps(trainer: Trainer) -> int | None:
    """None if training is open-ended, or if the limit is only a bound that something else is to cut short."""
    if trainer.early_stopping_callback is not None or (
        trainer.max_steps < 0 and trainer.max_epochs in (None, -1, 1000)
    ):
        return None
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < float("inf") else None


def job_store() -> Any:
    """The key-value store through which the ranks found each other, or None."""
    getter = getattr(torch.distributed.distributed_c10d, "_get_default_store", None)
    return getter() if getter is not None else None


class StepHooks:
    """A pair of hooks for all optimizers, installed for one batch at a time.

    Registering them anew through torch's handles would cost more than everything else that they do.
    """

    def __init__(self, before: Callable[..., Any], after: Callable[..., Any]) -> None:
        self._entries: list[tuple[Any, int, Callable[..., Any]]] = []
        for register, hook in ((register_optimizer_step_pre_hook, before), (register_optimizer_step_post_hook, after)):
            handle = register(hook)
            self._entries.append((handle.hooks_dict_ref(), handle.id, hook))
            handle.remove()

    def install(self) -> None:
        for hooks, key, hook in self._entries:
            hooks[key] = hook

    def remove(self) -> None:
        for hooks, key, _ in self._entries:
            hooks.pop(key, None)
