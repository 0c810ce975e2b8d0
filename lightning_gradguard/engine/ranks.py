"""All communication between ranks. Every rank must call the same methods here, on the same batches."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TypeVar

from torch import distributed

Item = TypeVar("Item")
_WAIT_FOR_OTHERS = 5.0
_WAIT_FOR_REPORTS = 20.0


class Ranks:
    """The processes of one job, or the only one.

    Attributes:
        connected: There are several, and they can exchange objects.
        parted: The others may be gone, or stuck in a collective of their own, so none of ours may begin.
        stranded: This rank is about to crash, and some other is not.
    """

    def __init__(self, rank: int, count: int) -> None:
        self.rank, self.count = rank, count
        self.connected = self.count > 1 and distributed.is_available() and distributed.is_initialized()
        self.parted = self.stranded = False
        self._ending: tuple[str, list[int]] | None = None
        self._joined = self.connected

    def part(self) -> None:
        self.connected, self.parted = False, True

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, on every rank."""
        if not self.connected:
            return [item]
        items: list[Item] = [item] * self.count
        distributed.all_gather_object(items, item)
        return items

    def those_who_meet(self, event: str) -> tuple[list[int], bool]:
        """Which ranks reach an event that ends them, and whether this is the first of them.

        No collective can tell, since the others may be stuck in one of their own; the job's key-value store can.
        """
        keys = [f"gradguard/{event}/{rank}" for rank in range(self.count)]
        met = self._await(keys, own=keys[self.rank]) or [self.rank]
        self.stranded, self._ending = len(met) < self.count, (event, met) if 0 in met else None
        return met, met[0] == self.rank

    def wait_until_told(self, event: str, teller: bool) -> None:
        """Hold back the crash of the other ranks, which would end the job, until one has said what it found."""
        key = f"gradguard/{event}/told"
        self._await([key], own=key if teller else None)

    def leave(self) -> None:
        """The launcher stops all ranks when one exits, so the others wait for the first to finish its reports."""
        if self._ending is None:
            return
        event, ranks = self._ending
        reported, gone = f"gradguard/{event}/reported", {rank: f"gradguard/{event}/gone/{rank}" for rank in ranks[1:]}
        if self.rank == 0:
            # The store ends with this rank, and torch prints a stack trace on any other that is still asking it.
            self._await(list(gone.values()), own=reported)
        else:
            self._await([reported], own=None, seconds=_WAIT_FOR_REPORTS)
            self._await([], own=gone[self.rank])

    def end_together(self, event: str) -> None:
        """Note that all ranks are about to raise."""
        self._ending = event, list(range(self.count))

    def _await(self, keys: list[str], own: str | None, seconds: float = _WAIT_FOR_OTHERS) -> list[int]:
        """Set one key, wait a little for all, and say which are there."""
        with suppress(RuntimeError, ValueError):  # the store ends with the rank that hosts it
            store = distributed.distributed_c10d._get_default_store() if self._joined else None
            if store is not None:
                if own is not None:
                    store.set(own, "1")
                deadline = time.monotonic() + seconds
                while keys and not store.check(keys) and time.monotonic() < deadline:
                    time.sleep(0.01)
                return [index for index, key in enumerate(keys) if store.check([key])]
        return []
