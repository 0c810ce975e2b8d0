"""The lines to blame outside the forward pass: where optimizers are built, layers assigned and gradients erased."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_gradguard.common import names
from lightning_gradguard.findings import Location
from lightning_gradguard.observe.observations import Mask, OptimizerState, Window
from lightning_gradguard.source import search
from lightning_gradguard.source.frames import Stack, origin_of
from lightning_gradguard.source.locate import locate_function
from lightning_gradguard.tracing.cause import place
from lightning_gradguard.tracing.record import Trace

Place = dict[str, Any]
"""The ``location``, ``call`` and ``label`` of a symptom; empty if no line is known."""

_BEFORE_OPTIMIZERS = ("__init__", "setup", "configure_model")


def at(stack: Stack, label: str) -> Place:
    return {**place(stack), "label": label} if stack else {}


class Lines:
    def __init__(self, window: Window, trace: Trace | None = None) -> None:
        self._window, self._trace = window, trace

    def optimizer(self, optimizer: OptimizerState | None, label: str) -> Place:
        return at(optimizer.built_at if optimizer else (), label) or self._method("configure_optimizers", label)

    def rate(self, optimizer: OptimizerState | None) -> Place:
        scheduler = at(optimizer.scheduler_built_at if optimizer else (), "this schedule sets the rate")
        return scheduler or self.optimizer(optimizer, "the rate is set here")

    def missing_step(self, optimizer: OptimizerState) -> Place:
        method = "training_step" if self._window.run.manual else "optimizer_step"
        return self._method(method, "this does not step the optimizer") or self.optimizer(optimizer, "it is built here")

    def nearest_optimizer(self, chosen: Mask) -> OptimizerState | None:
        """The optimizer that holds the chosen parameters, or their closest neighbours by name."""
        parameters = self._window.parameters
        around = {module for name in parameters.select(chosen)[:1] for module in names.lineage(name)}

        def closeness(optimizer: OptimizerState) -> int:
            held = parameters.select(optimizer.members)
            return max((len(around.intersection(names.lineage(name))) for name in held), default=0)

        return max(self._window.optimizers, key=closeness, default=None)

    def assignments(self, unregistered: Mask) -> Iterator[tuple[Place, Mask]]:
        """Unregistered tensors, grouped by the statement that assigned them."""
        modules = self._window.run.modules() if unregistered.any() else {}
        groups: dict[Location | None, Mask] = {}
        for index in np.flatnonzero(unregistered):
            location = search.definition_of(
                self._window.parameters.names[index], {k: type(v) for k, v in modules.items()}, unregistered=True
            )
            groups.setdefault(location, np.zeros_like(unregistered))[index] = True
        for location, mask in groups.items():
            yield {"location": location, "label": "this does not register what it assigns"}, mask

    def replacements(self, chosen: Mask) -> list[str]:
        """A note on a layer that is assigned in a method which may run after the optimizer is built."""
        modules = self._window.run.modules() if chosen.any() else {}
        for name in self._window.parameters.select(chosen)[:1]:
            for part in names.lineage(name):
                for owner, attribute in names.owners(part):
                    for location in search.assignments(type(modules.get(owner)), attribute):
                        # A library has many methods that could assign a layer, and most never run.
                        if origin_of(location.file) == "user" and not location.function.endswith(_BEFORE_OPTIMIZERS):
                            return [f"`{part}` is assigned at {location} in {location.function}"]
        return []

    def erasure(self, chosen: Mask, label: str) -> Place:
        bits = self._bits(chosen)
        stacks = [stack for erased, stack in (self._trace.erasures if self._trace else ()) if erased & bits]
        return at(stacks[0], label) if stacks else {}

    def overwrite(self, chosen: Mask) -> Place:
        bits = self._bits(chosen)
        writes = [stack for written, stack in (self._trace.overwrites if self._trace else ()) if written & bits]
        return at(writes[0], "this writes to the weights") if writes else {}

    def differentiated(self) -> Mask:
        """Tensors that are inputs to ``autograd.grad``, like the coordinates of a physics-informed network."""
        trace = self._trace
        return np.isin(self._window.parameters.names, trace.names(trace.differentiated) if trace else [])

    def _bits(self, chosen: Mask) -> int:
        return self._trace.mask(self._window.parameters.select(chosen)) if self._trace else 0

    def _method(self, name: str, label: str) -> Place:
        location = locate_function(getattr(type(self._window.run.module), name, None))
        return {"location": location, "label": label} if location and origin_of(location.file) != "framework" else {}
