"""Tells whether a gradient that an optimizer has used is still there when the next one is added to it."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.common.devices import is_capturing
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.numerics import fetch, if_readable, stored_values
from lightning_gradguard.evidence.optimizers import tensors_of
from lightning_gradguard.evidence.parameters import Floats, ParameterTable
from lightning_gradguard.source.frames import Stack, current_stack

_REST = 100
_CLEARS_TO_REST = 3
# A prime falls on every phase of a loop that clears only now and then.
_FIRST_STEPS, _INTERVAL = 150, 11


@record
class Leftovers:
    """Gradients that outlive their optimizer's step.

    Attributes:
        survivals: How many optimizer steps each parameter's has survived since it was last cleared regularly.
        used_at: Where the latest of those steps was made.
    """

    survivals: Floats
    used_at: Stack = ()


@dataclass
class _Watched:
    parameter: Tensor
    gradient: weakref.ref[Tensor]
    persists: bool = False
    rest: int = 0
    survivals: int = 0
    clears: int = 0
    before_adding: Tensor | None = None
    was_nonzero: list[Tensor] = field(default_factory=list)

    def look(self, incoming: Tensor) -> None:
        gradient = self.parameter.grad
        if is_capturing():
            self.before_adding = None
        elif gradient is None:
            self.before_adding = torch.zeros((), dtype=torch.bool, device=incoming.device)
        else:
            self.before_adding = if_readable(lambda tensor: stored_values(tensor).any(), gradient)

    def confirm(self, parameter: Tensor) -> None:
        """``autograd.grad`` calls the first hook too, but adds nothing."""
        if self.before_adding is not None:
            self.was_nonzero = [*self.was_nonzero[-63:], self.before_adding]

    def count(self, survived: bool) -> None:
        """A gradient that is cleared only on some steps is at fault too."""
        self.survivals, self.clears = self.survivals + survived, 0 if survived else self.clears + 1
        if self.clears >= _CLEARS_TO_REST:
            self.survivals, self.clears, self.rest, self.persists = 0, 0, _REST, False


class LeftoverReader:
    """Most loops set gradients to None, which costs nothing to see. Only a tensor that persists is looked into.

    Attributes:
        persisting: Some tensor does, so it is to be told when a batch begins.
    """

    def __init__(self) -> None:
        self._used_at: Stack = ()
        self._watched: dict[int, _Watched] = {}
        self._unread: list[tuple[_Watched, list[Tensor], Stack]] = []
        self.persisting = False
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def begin_batch(self, cleanup: ExitStack) -> None:
        self._count()
        for watched in self._watched.values():
            if watched.persists and not watched.rest and watched.parameter.requires_grad:
                # A hook on the tensor also sees a direct `loss.backward()`, and runs before the gradient is added.
                cleanup.callback(watched.parameter.register_hook(watched.look).remove)
                cleanup.callback(watched.parameter.register_post_accumulate_grad_hook(watched.confirm).remove)

    def stepped(self, optimizer: Optimizer) -> None:
        steps = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        # Two steps in a row show a tensor that persists.
        if not self.persisting and steps > _FIRST_STEPS and steps % _INTERVAL > 1:
            return
        looked_at = []
        for parameter in tensors_of(optimizer):
            gradient, watched = parameter.grad, self._watched.get(id(parameter))
            if gradient is None:
                self._watched.pop(id(parameter), None)
            elif watched is None:
                self._watched[id(parameter)] = _Watched(parameter, weakref.ref(gradient))
            else:
                watched.persists |= watched.gradient() is gradient
                watched.gradient, watched.rest = weakref.ref(gradient), max(0, watched.rest - 1)
                looked_at += [watched] if watched.was_nonzero else []
                self.persisting |= watched.persists
        stack = current_stack() if looked_at else ()
        for watched in looked_at:
            self._unread.append((watched, watched.was_nonzero, stack))
            watched.was_nonzero = []

    def take(self, table: ParameterTable) -> Leftovers:
        self._count()
        self._watched = {key: watched for key, watched in self._watched.items() if key in table.index}
        self.persisting = any(watched.persists or watched.survivals for watched in self._watched.values())
        counts = np.zeros(len(table.names))
        for key, watched in self._watched.items():
            counts[table.index[key]] = watched.survivals
        return Leftovers(counts, self._used_at)

    def _count(self) -> None:
        """One wait for all the optimizers of a batch."""
        unread, self._unread = self._unread, []
        answers = iter(fetch([flag for _, flags, _ in unread for flag in flags]).tolist() if unread else ())
        for watched, flags, stack in unread:
            # With two optimizers, another's backward pass may come before this one's `zero_grad`.
            watched.count(bool(min(next(answers) for _ in flags)))
            self._used_at = stack if watched.survivals else self._used_at
