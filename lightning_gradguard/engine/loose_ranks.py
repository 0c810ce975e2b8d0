"""Ranks of which nobody promises that all are watched, or run equally many batches."""

from __future__ import annotations

import pickle
import time
from contextlib import suppress

import torch
from torch import distributed

from lightning_gradguard.engine.ranks import Item, Ranks

# Each rank reads every other's message from one server.
_MAX_RANKS = 64
_ARRIVALS = "gradguard/arrivals"
_FIRST_WAIT, _WAIT, _LAST_WAIT = 5.0, 60.0, 5.0


class LooseRanks(Ranks):
    """They meet in the job's key-value store, since a collective that one misses would hang the others.

    When one has left or does not come, each goes on by itself.
    """

    def __init__(self, rank: int, count: int) -> None:
        super().__init__(rank, count)
        self._round, self._gone = 0, False
        self._store = None
        if self.connected and count <= _MAX_RANKS:
            self._job = distributed.distributed_c10d._get_default_store()
            # Those who arrive one after the other belong together.
            self._run, self._place = divmod(self._job.add(_ARRIVALS, 1) - 1, count)
            self._store = torch._C._distributed_c10d.PrefixStore(f"gradguard/run {self._run}", self._job)
        elif self.connected:
            self.strand()

    def gather(self, item: Item) -> list[Item]:
        if self.connected:
            with suppress(RuntimeError):  # the store ends with the rank that hosts it
                if (items := self._exchange(pickle.dumps(item))) is not None:
                    return [pickle.loads(each) for each in items]
            self.strand()
        return [item]

    def part(self) -> None:
        super().part()
        if self._store is not None and not self._gone:
            self._gone = True
            with suppress(RuntimeError):
                self._store.set("parted", "1")
                self._store.add("gone", 1)

    def leave(self) -> None:
        """The first rank hosts the store, and stays until the others have read it."""
        super().leave()
        deadline = time.monotonic() + _LAST_WAIT
        with suppress(RuntimeError):
            while self._store is not None and self.rank == 0 and not self.stranded and time.monotonic() < deadline:
                if self._store.add("gone", 0) >= self.count:
                    break
                time.sleep(0.01)
        self._store = None
        vars(self).pop("_job", None)

    def strand(self) -> None:
        self.part()
        self.stranded = True

    def _exchange(self, message: bytes) -> list[bytes] | None:
        store, self._round = self._store, self._round + 1
        assert store is not None
        keys = [f"{self._round}/{rank}" for rank in range(self.count)]
        store.set(keys[self.rank], message)  # type: ignore[arg-type]
        began, pause = time.monotonic(), 1e-4
        while not store.check(keys):
            overdue = time.monotonic() - began > (_FIRST_WAIT if self._round == 1 else _WAIT)
            # One may have written and left since the last look.
            if (overdue or store.check(["parted"])) and not store.check(keys):
                if self._round == 1 and not self._place:  # the places of the absent must not go to a later run
                    self._job.add(_ARRIVALS, max(0, (self._run + 1) * self.count - self._job.add(_ARRIVALS, 0)))
                return None
            time.sleep(pause := min(2 * pause, 0.005))
        # All have written this round's, and so have read the last.
        store.delete_key(f"{self._round - 1}/{self.rank}")
        return store.multi_get(keys)
