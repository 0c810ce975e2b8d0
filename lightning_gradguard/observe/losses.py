"""Collects the loss, or a monitored value, of each batch without reading it from the device."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from lightning_gradguard.observe import internals
from lightning_gradguard.observe.numerics import fetch
from lightning_gradguard.observe.observations import Floats, Run

_VALIDATION = re.compile(r"(?<![a-z])e?val(?!ue)")


class LossCollector:
    """Prefers the returned loss, then the one passed to ``manual_backward``, then a logged one.

    Attributes:
        name: The logged name that the values come from, if they do.
    """

    def __init__(self, trainer: Trainer, run: Run) -> None:
        self.name = ""
        self._trainer, self._run = trainer, run
        self._values: list[tuple[int, Tensor, int]] = []
        self._backward_loss: Tensor | None = None
        self._backwards = 0
        self._ever_direct = False
        self._last_seen: Tensor | None = None
        self._metric: Metric | None = None
        self._metric_updates = 0

    def note_backward(self, loss: Tensor, loss_scale: Tensor | None) -> None:
        self._backwards += 1
        if self._backward_loss is None:
            self._backward_loss = loss if loss_scale is None else loss.detach() / loss_scale

    def note_batch(self, step: int, outputs: Any, closing: bool) -> None:
        backward_loss, self._backward_loss = self._backward_loss, None
        backwards, self._backwards = self._backwards, 0
        if backwards > 1 and not self._run.manual:
            outputs = backward_loss  # LBFGS returns the loss after its step, which hides the progress of the first
        factor = 1
        if self._run.monitor is not None:
            value = self._monitored(self._run.monitor, closing)
        else:
            value = _scalar(outputs.get("loss") if isinstance(outputs, (dict, Mapping)) else outputs)
            if value is None:
                value = _scalar(backward_loss)
            elif not self._run.manual:
                factor = self._trainer.accumulate_grad_batches  # Lightning has divided by it
            self._ever_direct |= value is not None
            if not self._ever_direct:
                value = self._logged_loss()
        if value is not None:
            self._values.append((step, value, factor))

    def take(self) -> tuple[NDArray[np.int64], Floats]:
        """The steps and values since the last call."""
        taken, self._values = self._values, []
        steps = np.array([step for step, _, _ in taken], dtype=np.int64)
        return steps, fetch([value for _, value, _ in taken]) * np.array([factor for _, _, factor in taken])

    def _logged_loss(self) -> Tensor | None:
        logged = self._trainer.callback_metrics
        if not self.name:
            names = [name for name in logged if "loss" in name.lower() and not _VALIDATION.search(name.lower())]
            self.name = min(names, key=len, default="")
        return self._if_new(logged.get(self.name))

    def _monitored(self, monitor: str | Metric, closing: bool) -> Tensor | None:
        if isinstance(monitor, str):
            self.name = monitor
            logged = self._trainer.callback_metrics
            if monitor in logged:
                return self._if_new(logged[monitor])
            if self._metric is None and closing:
                named = self._run.modules().get(monitor)
                self._metric = named if isinstance(named, Metric) else None
        else:
            self.name, self._metric = type(monitor).__name__, monitor
        if self._metric is None:
            return None
        batch_value = internals.last_batch_value(self._metric)
        if batch_value is not None:
            return self._if_new(batch_value)
        if not closing or self._metric.update_count in (0, self._metric_updates):
            return None
        self._metric_updates = self._metric.update_count
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _scalar(internals.compute_locally(self._metric))

    def _if_new(self, value: object) -> Tensor | None:
        """A logged value stays in place until the next one, which has other memory while this one is held."""
        if not isinstance(value, Tensor):
            return None
        if self._last_seen is not None and value.data_ptr() == self._last_seen.data_ptr():
            return None
        self._last_seen = value.detach()
        return _scalar(value)


def _scalar(value: object) -> Tensor | None:
    if not isinstance(value, Tensor):
        return torch.tensor(float(value)) if isinstance(value, Real) else None
    if value.numel() != 1 or value.is_complex():
        return None
    value = value.detach() if value.requires_grad else value
    return value.reshape(()) if value.ndim else value
