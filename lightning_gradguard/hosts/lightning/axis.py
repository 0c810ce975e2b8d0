"""Where a step lies on the x-axis of the user's curves."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_gradguard.common.devices import Pending, results

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# A point can be written as much as a window late.
_KEPT_BATCHES = 128


def logging_step(trainer: Trainer) -> int:
    """Lightning's own axis, which unlike ``global_step`` does not count each optimizer."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class Axis:
    """A value that training batches log under the name "step" replaces Lightning's axis."""

    def __init__(self) -> None:
        self._logged: deque[tuple[int, Pending[float]]] = deque(maxlen=_KEPT_BATCHES)

    def note_batch(self, trainer: Trainer) -> None:
        # `trainer.callback_metrics` would compute every metric, and wait for the device.
        for result in trainer.fit_loop.epoch_loop._results.values():
            meta, value = result.meta, result._forward_cache
            if meta.name == "step" and meta.logger and not meta.on_epoch and isinstance(value, Tensor):
                self._logged.append((logging_step(trainer), Pending(float, value)))

    def position(self, step: int) -> int:
        if not self._logged:
            return step
        # All at once, so that the writers of a step share one wait for the device.
        values = results([value for _, value in self._logged])
        earlier = [value for (at, _), value in zip(self._logged, values, strict=True) if at <= step]
        return int(earlier[-1] if earlier else values[0])
