"""Takes the looks that some rule needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from lightning_gradguard.common.devices import Pending, results
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.ignored import read_ignored
from lightning_gradguard.evidence.looks.labels import read_labels
from lightning_gradguard.evidence.looks.look import Look
from lightning_gradguard.evidence.looks.reach import read_reach
from lightning_gradguard.evidence.looks.scores import read_scores
from lightning_gradguard.evidence.looks.signs import read_signs
from lightning_gradguard.evidence.looks.squashed import read_squashed
from lightning_gradguard.evidence.looks.target_range import read_target_range
from lightning_gradguard.tracing.magnitudes import unobserved

Read = Callable[[LiveGraph], Iterable[Pending[object]] | None]
"""Gives None if it is not the time to look."""


class LookReader:
    """The numbers stay on the device until the window ends."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._taken: list[tuple[Look, list[Pending[object]]]] = []

    def look(self, live: LiveGraph, batch: int) -> None:
        live.unseen = ""
        try:
            with unobserved(), torch.no_grad():
                if (found := self._read(live)) is None:
                    return
                pending = list(found)
        except torch.OutOfMemoryError:
            pending, live.unseen = [], "the device has no memory to spare"
        self._taken.append((Look(batch, live.graph.step, live.traced, (), live.unseen), pending))

    @property
    def pending(self) -> list[Pending[object]]:
        return [each for _, pending in self._taken for each in pending]

    def take(self) -> list[Look]:
        unread, taken, self._taken = self.pending, self._taken, []
        read = iter(results(unread))
        return [replace(look, records=[*filter(None, [next(read) for _ in pending])]) for look, pending in taken]


def read_loss(live: LiveGraph) -> Iterator[Pending[object]]:
    live.note_compiled(list(live.graph.tail))
    for read in (read_squashed, read_scores, read_target_range, read_ignored, read_reach, read_signs, read_labels):
        yield from read(live)
