"""Offers the count of errors to callbacks that monitor it, such as ``EarlyStopping`` and ``ModelCheckpoint``."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override

from lightning_gradguard.hosts.lightning.packages import EitherCallback
from lightning_gradguard.reporting.curves import ERRORS

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class Monitored:
    """Sets the metric on this rank, only when it changes. Unless a callback asks for it, the Trainer is left alone."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)
        others = [callback for callback in trainer.callbacks if not isinstance(callback, _StartAtZero)]
        self._wanted = any(str(getattr(callback, "monitor", "")) == ERRORS for callback in others)
        if self._wanted:
            trainer.callbacks = [_StartAtZero(), *others]

    def update(self, errors: int) -> None:
        trainer = self._trainer()
        if self._wanted and trainer is not None:
            _set(trainer, errors)


class _StartAtZero(EitherCallback):
    """Lightning empties its metrics after ``setup``, and a monitor may look before the first gradient is read."""

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _set(trainer, 0)


def _set(trainer: Trainer, errors: int) -> None:
    trainer.callback_metrics[ERRORS] = torch.tensor(float(errors), device=trainer.strategy.root_device)
