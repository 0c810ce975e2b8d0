"""Which batch a plain loop trains on, as far as its ``DataLoader`` shows."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, IterableDataset


class Batch(NamedTuple):
    """``whole`` says whether the data is likely to hold the targets too."""

    data: Any
    index: int  # type: ignore[assignment]
    last: bool
    whole: bool


@dataclass
class _Epoch:
    loader: DataLoader[Any]
    length: int | None
    used: int = 0
    fetched: int = 0
    latest: list[Any] = field(default_factory=list)
    prefetches: bool = False


class Feed:
    """Holds no batch but the latest of each loader.

    Attributes:
        loader: The one that training takes its batches from, if there is just one.
        length: How many batches that has.
    """

    def __init__(self) -> None:
        self.loader: DataLoader[Any] | None = None
        self.length: int | None = None
        self._epochs: WeakKeyDictionary[Any, _Epoch] = WeakKeyDictionary()
        self._fresh: list[_Epoch] = []
        self._current: _Epoch | None = None
        self._count = 0

    def note_epoch(self, loader: DataLoader[Any], iterator: object) -> None:
        # Asking a stream for its length changes what the loader warns of.
        sampler = None if isinstance(loader.dataset, IterableDataset) else loader._index_sampler
        try:
            length = len(sampler) if isinstance(sampler, Sized) else None
        except (TypeError, NotImplementedError):
            length = None
        self._epochs[iterator] = _Epoch(loader, length)

    def note_batch(self, iterator: object, batch: object) -> bool:
        """Says whether it comes from the loader of the last training batch."""
        if (epoch := self._epochs.get(iterator)) is None:
            return False
        # A loop of evaluation may call no module, and so never take its batches.
        self._fresh = [each for each in self._fresh if each.fetched < 2 or each is epoch]
        if not epoch.latest or all(each is not epoch for each in self._fresh):
            self._fresh.append(epoch)
        epoch.fetched, epoch.latest = epoch.fetched + 1, [batch]
        return epoch.loader is self.loader

    @property
    def has_fresh(self) -> bool:
        return bool(self._fresh)

    def forget(self) -> None:
        """What was fetched was not for training."""
        for epoch in self._fresh:
            epoch.fetched, epoch.latest = 0, []
        self._fresh = []

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """For a batch that begins with a call that has these arguments."""
        fresh, data = self._fresh, [epoch.latest[0] for epoch in self._fresh]
        for epoch in fresh:
            # With several fetched at once, as by Accelerate, the latest is not the one in use.
            epoch.prefetches |= epoch.fetched > 1
        self.forget()
        if fresh:
            self._current = fresh[-1]
            self.loader, self.length = (fresh[0].loader, fresh[0].length) if len(fresh) == 1 else (None, None)
        index, last, self._count = self._count, False, self._count + 1
        if (current := self._current) is not None and (fresh or current.prefetches):
            index, current.used = current.used, current.used + 1
            last = current.used == current.length
        if fresh and not any(epoch.prefetches for epoch in fresh):
            return Batch(data[0] if len(data) == 1 else data, index, last, True)
        return Batch([*args, *kwargs.values()], index, last, "labels" in kwargs)
