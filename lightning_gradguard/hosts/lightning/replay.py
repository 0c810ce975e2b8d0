"""Runs a batch's ``training_step`` once more under the tracer, and undoes what can be undone."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradguard.evidence.traces import Beginning
from lightning_gradguard.evidence.unregistered import MODULE_INTERNALS
from lightning_gradguard.hosts.snapshot import (
    contents_of,
    preserve_buffers,
    refill,
    restore_values,
    set_gradients_aside,
)
from lightning_gradguard.probing.randomness import preserved_randomness, set_device_state
from lightning_gradguard.probing.sandbox import NoCommunication
from lightning_gradguard.source.arguments import parameters_of
from lightning_gradguard.tracing.eager import eager
from lightning_gradguard.tracing.mode import Enough, recording
from lightning_gradguard.tracing.recorder import Recorder

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_MAX_ATTRIBUTE = 1_000_000


def replay(trainer: Trainer, beginning: Beginning, recorder: Recorder, passes: int) -> None:
    """Trace the step up to the end of its ``passes``-th backward pass, which leaves every ``.grad`` alone.

    An exception in the step only ends the trace: it may be the very one that is being explained.
    """
    module = trainer.lightning_module
    with ExitStack() as undo:
        _preserve_tensors(module, undo)
        _mute_side_effects(trainer, undo)
        undo.enter_context(preserved_randomness())
        if beginning.cpu_generator is not None:
            torch.set_rng_state(beginning.cpu_generator)
        if beginning.device_generator is not None:
            set_device_state(trainer.strategy.root_device, beginning.device_generator)
        undo.enter_context(eager())
        undo.enter_context(torch.enable_grad())
        if trainer.world_size > 1:
            undo.enter_context(NoCommunication())  # type: ignore[no-untyped-call]
        with suppress(Enough, Exception), recording(recorder, rehearsed_passes=passes):
            with trainer.precision_plugin.train_step_context():
                output = _call_training_step(module, copy.copy(beginning.data), beginning.index)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if isinstance(loss, Tensor) and module.automatic_optimization:
                recorder.rehearse_backward(loss)


def _call_training_step(module: Any, data: Any, index: int) -> Any:
    """Call ``training_step`` as Lightning does, which passes the index only if it is taken."""
    takes_index = len(parameters_of(module.training_step)) > 1
    return module.training_step(data, index) if takes_index else module.training_step(data)


def _preserve_tensors(module: nn.Module, undo: ExitStack) -> None:
    for part in module.modules():
        undo.callback(_restore_attributes, part, dict(vars(part)))
        for name, value in vars(part).items():
            if isinstance(value, Tensor) and not value.requires_grad and value.numel() <= _MAX_ATTRIBUTE:
                undo.callback(restore_values, value.data, value.detach().clone())
            elif isinstance(value, list | dict | deque) and name not in MODULE_INTERNALS:
                undo.callback(refill, value, contents_of(value))
        if isinstance(part, Metric):
            for name, value in part.metric_state.items():
                setattr(part, name, value.clone() if isinstance(value, Tensor) else list(value))
    preserve_buffers(module, undo)
    set_gradients_aside(module.parameters(), undo)
    for parameter in module.parameters():
        undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)


def _restore_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


def _mute_side_effects(trainer: Trainer, undo: ExitStack) -> None:
    module = trainer.lightning_module
    # `_restore_attributes` removes these again.
    vars(module).update(log=_nothing, log_dict=_nothing, print=_nothing, manual_backward=Tensor.backward)
    vars(module).update(clip_gradients=_nothing, optimizers=_stepless(module.optimizers))
    for stepper in (*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)):
        undo.callback(_restore_step, stepper, vars(stepper).get("step"))
        vars(stepper)["step"] = _only_closure


def _stepless(optimizers: Any) -> Any:
    """Lightning's wrappers count steps, so the replay gets the optimizers themselves."""
    return lambda use_pl_optimizer=True: optimizers(use_pl_optimizer=False)


def _restore_step(stepper: object, own: object) -> None:
    vars(stepper).pop("step")
    if own is not None:
        vars(stepper)["step"] = own


def _only_closure(closure: Any = None, *args: Any, **kwargs: Any) -> Any:
    return closure() if callable(closure) else None


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
