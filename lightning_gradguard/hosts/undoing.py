"""Lets a step run once more, and undoes what can be undone."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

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
from lightning_gradguard.tracing.eager import eager

_MAX_ATTRIBUTE = 1_000_000


@contextmanager
def undone(
    module: nn.Module, steppers: Iterable[object], beginning: Beginning, device: torch.device, ranks: int
) -> Iterator[None]:
    """The block draws the batch's random numbers again. In it, the optimizers and schedulers given do not step."""
    with ExitStack() as undo:
        _preserve_tensors(module, undo)
        for stepper in steppers:
            undo.callback(_restore_step, stepper, vars(stepper).get("step"))
            vars(stepper)["step"] = _only_closure
        undo.enter_context(preserved_randomness())
        if beginning.cpu_generator is not None:
            torch.set_rng_state(beginning.cpu_generator)
        if beginning.device_generator is not None:
            set_device_state(device, beginning.device_generator)
        undo.enter_context(eager())
        undo.enter_context(torch.enable_grad())
        if ranks > 1:
            undo.enter_context(NoCommunication())  # type: ignore[no-untyped-call]
        yield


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


def _restore_step(stepper: object, own: object) -> None:
    vars(stepper).pop("step")
    if own is not None:
        vars(stepper)["step"] = own


def _only_closure(closure: Any = None, *args: Any, **kwargs: Any) -> Any:
    return closure() if callable(closure) else None
