"""All communication between ranks. Every rank must call the same methods here, on the same batches."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray
from torch import distributed
from torchmetrics import CatMetric

from lightning_gradguard.observe import internals, shards
from lightning_gradguard.observe.observations import Floats, Window

Item = TypeVar("Item")
_WAIT_FOR_OTHERS = 5.0


class Ranks:
    """The processes of one job, or the only one.

    Attributes:
        connected: There are several, and they can exchange objects.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.count = trainer.global_rank, trainer.world_size
        self.connected = self.count > 1 and distributed.is_available() and distributed.is_initialized()
        self._device = trainer.strategy.root_device

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, on every rank."""
        if not self.connected:
            return [item]
        items: list[Item] = [item] * self.count
        distributed.all_gather_object(items, item)
        return items

    def combine(self, window: Window | None, sharded: bool) -> Window | None:
        """Make a window that of the whole job. A rank whose observer has failed takes part with None."""
        if not self.connected:
            return window
        steps, losses = self._gather_losses(window)
        pieces = self.gather(window.shard if window else None) if sharded else []
        if window is None:
            return None
        window = replace(window, loss_steps=steps, losses=losses)
        return shards.whole(window, pieces) if sharded else window

    def those_who_meet(self, event: str) -> tuple[list[int], bool]:
        """Which ranks reach an event, and whether this is the first of them.

        No collective can tell, since the others may be stuck in one of their own; the job's key-value store can.
        """
        store = internals.job_store() if self.connected else None
        if store is None:
            return [self.rank], True
        keys = [f"gradguard/{event}/{rank}" for rank in range(self.count)]
        store.set(keys[self.rank], "1")
        deadline = time.monotonic() + _WAIT_FOR_OTHERS
        while not store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        met = [rank for rank, key in enumerate(keys) if store.check([key])]
        return met, met[0] == self.rank

    def wait_until_told(self, event: str, teller: bool) -> None:
        """Hold back the crash of the other ranks, which would end the job, until one has said what it found."""
        store = internals.job_store() if self.connected else None
        if store is None:
            return
        key, deadline = f"gradguard/{event}/told", time.monotonic() + _WAIT_FOR_OTHERS
        if teller:
            store.set(key, "1")
        while not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _gather_losses(self, window: Window | None) -> tuple[NDArray[np.int64], Floats]:
        """The mean over ranks of each batch's loss."""
        steps, losses = (window.loss_steps, window.losses) if window else (np.zeros(0), np.zeros(0))
        places = np.arange(len(steps)) - np.searchsorted(steps, steps)
        # The first row keeps the state from being empty on a rank without losses.
        rows = np.vstack([[-1, 0, 0], np.column_stack([steps, places, losses])])
        metric = CatMetric(nan_strategy="disable").to(self._device).set_dtype(torch.float64)
        metric.update(torch.tensor(rows, dtype=torch.float64, device=self._device))
        table = metric.compute().cpu().numpy().reshape(-1, 3)
        table = table[table[:, 0] >= 0]
        batches, owner = np.unique(table[:, :2], axis=0, return_inverse=True)
        owner = owner.reshape(-1)
        return batches[:, 0].astype(np.int64), np.bincount(owner, table[:, 2]) / np.maximum(np.bincount(owner), 1)
