"""Layers that are built anew on every step, and so forget their update."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.stale_reasons import CODE
from lightning_gradguard.observe.observations import Window
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.record import BATCH


class RebuiltLayers:
    """Reports parameters that two traces in a row see made on the same line."""

    def __init__(self) -> None:
        self._seen: set[Stack] = set()

    def examine(self, window: Window) -> Iterator[Symptom]:
        # An inner loop with its own optimizer makes parameters that are meant to last for one batch.
        if not all(optimizer.managed for optimizer in window.optimizers):
            return
        for trace in (trace for trace in window.traces if trace.passes):
            made: dict[Stack, list[str]] = {}
            # A copy of the model's own values is a cut, and reported as one.
            for name, value in trace.created:
                if value.flow <= BATCH and value.site.stack:
                    made.setdefault(value.site.stack, []).append(name or value.site.module or "")
            for stack in made.keys() & self._seen:
                yield Symptom(
                    code=CODE,
                    severity="error",
                    message="a layer gets a gradient but no update: it is built anew on every step",
                    subjects=[name for name in dict.fromkeys(made[stack]) if name],
                    hint="build it once, in `__init__` or `setup`",
                    **at(stack, "this makes new random weights each time"),
                )
            if made.keys() - self._seen:
                window.run.request_trace()
            self._seen = set(made)
