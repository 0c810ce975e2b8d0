"""The private names of Lightning and torchmetrics that the observer needs, each with a fallback."""

from __future__ import annotations

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric


def logging_step(trainer: Trainer) -> int:
    """The x-axis of Lightning's scalars, which unlike ``global_step`` does not count each optimizer."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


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
