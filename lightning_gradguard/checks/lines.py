"""The lines to blame outside the forward pass: where optimizers are built, layers assigned and gradients erased."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_gradguard.common import names
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers, OptimizerState
from lightning_gradguard.evidence.parameters import Mask
from lightning_gradguard.findings import Location
from lightning_gradguard.source import search
from lightning_gradguard.source.calls import calls_in
from lightning_gradguard.source.frames import Stack, origin_of, user_frame
from lightning_gradguard.source.locate import locate_frame, locate_function
from lightning_gradguard.source.syntax import call_at, called_name
from lightning_gradguard.tracing.cause import place
from lightning_gradguard.tracing.origins import Origin
from lightning_gradguard.tracing.record import Trace

Place = dict[str, Any]
"""The ``location``, ``call`` and ``label`` of a symptom; empty if no line is known."""

_BEFORE_OPTIMIZERS = ("__init__", "setup", "configure_model")


def at(stack: Stack, label: str) -> Place:
    return {**place(stack), "label": label} if stack else {}


def also_at(stack: Stack, blamed: Stack, opening: str) -> list[str]:
    """A note that gives a second line, if it is another one."""
    where, other = (locate_frame(user_frame(each) or each[0]) if each else None for each in (stack, blamed))
    return [f"{opening} {where}"] if where is not None and str(where) != str(other) else []


def scheduler_name(optimizer: OptimizerState) -> str:
    """The name of what the user called to build its scheduler, or else that of the scheduler's class."""
    stack = optimizer.scheduler_origin.stack
    return called_name(call_at(stack[0]) if stack else None) or optimizer.scheduler


def _with_numbers(origin: Origin, label: str) -> Place:
    """The label also gives the values of the numbers that the line computes or takes from elsewhere."""
    call = call_at(origin.stack[0]) if origin.stack else None
    if call is None:
        return at(origin.stack, label)
    written = dict(zip(origin.parameters, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
    unpacked = None in written
    shown = [
        f"{name}={value:.6g}"
        for name, value in origin.numbers
        if (not isinstance(written[name], ast.Constant) if name in written else unpacked)
    ]
    return at(origin.stack, f"{label}, with {', '.join(shown)}" if shown else label)


def _in_training(location: Location) -> bool:
    return location.function.rpartition(".")[2].startswith(("on_train", "training_step"))


class Lines:
    def __init__(self, model: Model, optimizers: Optimizers, trace: Trace | None = None) -> None:
        self._model, self._optimizers, self._parameters, self._trace = model, optimizers, optimizers.parameters, trace

    def optimizer(self, optimizer: OptimizerState | None, label: str) -> Place:
        return at(optimizer.origin.stack if optimizer else (), label) or self._method("configure_optimizers", label)

    def first_optimizer(self, label: str) -> Place:
        return self.optimizer(next(iter(self._optimizers), None), label)

    def rate(self, optimizer: OptimizerState | None) -> Place:
        seen = optimizer and (
            _with_numbers(optimizer.scheduler_origin, "this schedule sets the rate")
            or _with_numbers(optimizer.origin, "the rate is set here")
        )
        return seen or self.optimizer(None, "the rate is set here")

    def first_rate(self) -> Place:
        return self.rate(next(iter(self._optimizers), None))

    def missing_step(self, optimizer: OptimizerState) -> Place:
        if self._model.loop and len(passes := calls_in(self._model.loop, "backward")) == 1:
            return {"location": passes[0], "label": "no step of the optimizer follows this"}
        method = "training_step" if self._model.manual else "optimizer_step"
        return self._method(method, "this does not step the optimizer") or self.optimizer(optimizer, "it is built here")

    def nearest_optimizer(self, chosen: Mask) -> OptimizerState | None:
        """The optimizer that holds the chosen parameters, or their closest neighbours by name."""
        parameters = self._parameters
        around = {module for name in parameters.select(chosen)[:1] for module in names.lineage(name)}

        def closeness(optimizer: OptimizerState) -> int:
            held = parameters.select(optimizer.members)
            return max((len(around.intersection(names.lineage(name))) for name in held), default=0)

        return max(self._optimizers, key=closeness, default=None)

    def assignments(self, unregistered: Mask) -> Iterator[tuple[Place, Mask]]:
        """Unregistered tensors, grouped by the statement that assigned them."""
        groups: dict[Location | None, Mask] = {}
        for index in np.flatnonzero(unregistered).tolist():
            location = search.definition_of(self._parameters.names[index], self._model.classes, unregistered=True)
            groups.setdefault(location, np.zeros_like(unregistered))[index] = True
        for location, mask in groups.items():
            yield {"location": location, "label": "this does not register what it assigns"}, mask

    def replacement(self, chosen: Mask, optimizer: Place) -> Place:
        """The line of the optimizer, unless training assigns the layer anew. One that may do so is a note."""
        for name in self._parameters.select(chosen)[:1]:
            for part, location in self._late_assignments(name):
                if _in_training(location):
                    return {"location": location, "label": "this runs after the optimizer is built"}
                return {**optimizer, "notes": [f"`{part}` is assigned at {location} in {location.function}"]}
        return optimizer

    def erasure(self, chosen: Mask) -> Stack:
        bits = self._bits(chosen)
        return next((stack for erased, stack in (self._trace.erasures if self._trace else ()) if erased & bits), ())

    def reached_before_step(self, optimizer: OptimizerState) -> Mask:
        """The parameters that the last backward pass before an optimizer's step reaches; none if that is not known."""
        passes = self._trace.passes[: optimizer.after_pass] if self._trace else []
        return self._parameters.mask(self._trace.names(passes[-1].loss.real) if self._trace and passes else [])

    def unpacking(self, optimizer: OptimizerState) -> Place:
        running = {locate_frame(frame).function for frame in optimizer.stepped_at}
        calls = [call for call in calls_in(self._model.training, "optimizers") if call.function in running]
        if len(calls) == 1:
            return {"location": calls[0], "label": "they come in the order of `configure_optimizers`"}
        return at(optimizer.stepped_at, "this steps the other network's optimizer")

    def overwrite(self, chosen: Mask) -> Place:
        bits = self._bits(chosen)
        writes = [stack for written, stack in (self._trace.overwrites if self._trace else ()) if written & bits]
        return at(writes[0], "this writes to the weights") if writes else {}

    def differentiated(self) -> Mask:
        """Tensors that are inputs to ``autograd.grad``, like the coordinates of a physics-informed network."""
        trace = self._trace
        return self._parameters.mask(trace.names(trace.differentiated) if trace else [])

    def _late_assignments(self, name: str) -> Iterator[tuple[str, Location]]:
        """Where the user assigns a parameter, or a module around it, after the set-up."""
        for part in names.lineage(name):
            for owner, attribute in names.owners(part):
                found = search.assignments(self._model.classes.get(owner, object), attribute)
                for location in sorted(found, key=lambda each: not _in_training(each)):
                    # A library has many methods that could assign a layer, and most never run.
                    if origin_of(location.file) == "user" and not location.function.endswith(_BEFORE_OPTIMIZERS):
                        yield part, location

    def _bits(self, chosen: Mask) -> int:
        return self._trace.mask(self._parameters.select(chosen)) if self._trace else 0

    def _method(self, name: str, label: str) -> Place:
        location = locate_function(getattr(self._model.training, name, None))
        return {"location": location, "label": label} if location and origin_of(location.file) != "framework" else {}
