"""The loss of each batch, and a monitored value beside it. They stay on the device until the window ends."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.baseline import OverChance
from lightning_gradguard.evidence.model import modules_of
from lightning_gradguard.evidence.numerics import fetch, if_readable, local
from lightning_gradguard.evidence.parameters import Floats

_VALIDATION = re.compile(r"(?<![a-z])e?val(?!ue)")
_UNKNOWN = OverChance()


@record
class Losses:
    """The losses of a window, averaged over the ranks.

    Attributes:
        values: That of each batch that had one.
        steps: The step of each.
        name: The logged name that they come from, if they were not returned.
        monitor: In ``monitored``, whether the values are those of a logged ``"name"`` or of a ``"metric"``.
        over_chance: How the last batch compares with a constant prediction. None if the loss has no term for which
            that means anything.
        monitored: The values that ``ConstantLoss`` is to judge instead, if the user has named any.
    """

    values: Floats
    steps: NDArray[np.int64]
    name: str = ""
    monitor: str = ""
    over_chance: OverChance | None = _UNKNOWN
    monitored: Losses | None = None

    @property
    def beats_chance(self) -> bool | None:
        return None if self.over_chance is None else self.over_chance.beats_it


class LossReader:
    """Prefers the returned loss, then the one of the backward pass, then a logged one.

    Args:
        module: The model, which may hold the monitored metric.
        logged: Gives the latest logged values by name.
        monitor: The logged name or metric to read beside the loss.
        manual: Whether the user's step calls backward itself.

    Attributes:
        over_chance: As in ``Losses``, when it was last read.
    """

    def __init__(
        self, module: nn.Module, logged: Callable[[], Mapping[str, Any]], monitor: str | Metric | None, manual: bool
    ) -> None:
        self.over_chance: OverChance | None = _UNKNOWN
        self._module, self._logged, self._monitor, self._manual = module, logged, monitor, manual
        self._name = ""
        self._values: list[tuple[int, Tensor, int]] = []
        self._monitored_values: list[tuple[int, Tensor, int]] = []
        self._backward_loss: Tensor | None = None
        self._backwards = 0
        self._ever_direct = False
        self._last_seen: dict[str, Tensor] = {}
        self._metric = monitor if isinstance(monitor, Metric) else None
        self._metric_updates = 0

    def note_backward(self, loss: Tensor, loss_scale: Tensor | None) -> None:
        self._backwards += 1
        if self._backward_loss is None:
            # A returned loss takes its place, so it is copied only if it is needed.
            value = scalar(loss) if self._manual else loss
            self._backward_loss = value if value is None or loss_scale is None else value / loss_scale

    def note_batch(self, step: int, outputs: Any, divisor: int, closing: bool) -> None:
        """``divisor`` is what the host has divided a returned loss by."""
        backward_loss, self._backward_loss = self._backward_loss, None
        backwards, self._backwards = self._backwards, 0
        if backwards > 1 and not self._manual:
            outputs = backward_loss  # LBFGS returns the loss after its step, which hides the progress of the first
        value = None if outputs is None else loss_in(outputs)
        value, factor = (
            (backward_loss if self._manual else scalar(backward_loss), 1) if value is None else (value, divisor)
        )
        self._ever_direct |= value is not None
        if not self._ever_direct:
            value = self._logged_loss()
        if value is not None:
            self._values.append((step, value, factor))
        if self._monitor is not None and (value := self._monitored(closing)) is not None:
            self._monitored_values.append((step, value, 1))

    def take(self) -> Losses:
        count, taken = len(self._values), self._values + self._monitored_values
        self._values, self._monitored_values = [], []
        values = fetch([value for _, value, _ in taken]) * np.array([factor for _, _, factor in taken])
        steps = np.array([step for step, _, _ in taken], dtype=np.int64)
        monitored = None
        if isinstance(self._monitor, str):
            monitored = Losses(values[count:], steps[count:], self._monitor, "name")
        elif self._monitor is not None:
            monitored = Losses(values[count:], steps[count:], type(self._monitor).__name__, "metric")
        return Losses(values[:count], steps[:count], self._name, "", self.over_chance, monitored)

    def _logged_loss(self) -> Tensor | None:
        logged = self._logged()
        if not self._name:
            names = [name for name in logged if "loss" in name.lower() and not _VALIDATION.search(name.lower())]
            self._name = min(names, key=len, default="")
        return self._if_new("loss", logged.get(self._name))

    def _monitored(self, closing: bool) -> Tensor | None:
        if isinstance(self._monitor, str):
            if self._monitor in (logged := self._logged()):
                return self._if_new("monitor", logged[self._monitor])
            if self._metric is None and closing:
                named = modules_of(self._module).get(self._monitor)
                self._metric = named if isinstance(named, Metric) else None
        metric = self._metric
        if metric is None:
            return None
        if metric._forward_cache is not None:
            return self._if_new("monitor", metric._forward_cache)
        if not closing or metric.update_count in (0, self._metric_updates):
            return None
        self._metric_updates = metric.update_count
        # A copy computes on this rank alone, and leaves the metric's cache as it is.
        copy = metric.clone()
        copy.sync_on_compute = copy._to_sync = False
        return scalar(copy.compute())

    def _if_new(self, series: str, value: object) -> Tensor | None:
        """A logged value stays in place until the next one, which has other memory while this one is held."""
        if not isinstance(value, Tensor):
            return None
        if series in self._last_seen and value.data_ptr() == self._last_seen[series].data_ptr():
            return None
        self._last_seen[series] = value.detach()
        return scalar(value)


def loss_in(outputs: object) -> Tensor | None:
    """A copy of the loss in what a step has returned."""
    return scalar(as_returned(outputs))


def as_returned(outputs: object) -> object:
    """The loss itself, be it a tensor or a plain number."""
    return outputs.get("loss") if isinstance(outputs, (dict, Mapping)) else outputs


def scalar(value: object) -> Tensor | None:
    """A copy, since a CUDA graph writes its next loss to the same memory, or frees it."""
    if not isinstance(value, Tensor):
        return torch.tensor(float(value), device="cpu") if isinstance(value, Real) else None
    if value.numel() != 1 or value.is_complex():
        return None
    value = value.detach() if value.requires_grad else value
    try:
        copy = value.clone() if type(value) is Tensor else if_readable(_own_share, value)
    except RuntimeError:  # it has been freed already
        return None
    return copy.reshape(()) if copy is not None and copy.ndim else copy


def _own_share(value: Any) -> Tensor:
    """A plain tensor whose mean over the ranks is the value."""
    axes = enumerate(getattr(value, "placements", ()))
    addends = math.prod(value.device_mesh.size(axis) for axis, kind in axes if getattr(kind, "reduce_op", "") == "sum")
    return (local(value).reshape(()) * addends).as_subclass(Tensor)
