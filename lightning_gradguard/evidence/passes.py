"""Follows the backward passes and optimizer steps of a few batches one by one, under manual optimization."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import field
from functools import partial

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_gradguard.common.devices import Pending, is_capturing, results
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.numerics import spread_samples
from lightning_gradguard.evidence.optimizers import tensors_of
from lightning_gradguard.evidence.parameters import Floats, ParameterTable
from lightning_gradguard.source.frames import Stack, current_stack, stack_from
from lightning_gradguard.tracing.magnitudes import unobserved

_MAX_PARAMETERS = 48
_ELEMENTS = 16
_MAX_PASSES = 200
_OPTIMIZER_STEP = Optimizer.profile_hook_step(lambda: None).__code__


@record
class Addition:
    """What one backward pass did to one parameter, in a few of its elements.

    Attributes:
        before: The gradient that was there; zeros if there was none.
        after: The sum.
    """

    weights: Floats
    before: Floats
    after: Floats


@record
class Backward:
    """One backward pass.

    Attributes:
        in_closure: An optimizer's step had called it.
        additions: By the name of the parameter, in the order in which it reached them.
    """

    stack: Stack
    in_closure: bool
    additions: dict[str, Addition] = field(default_factory=dict)


@record
class Step:
    """An optimizer's step, with the names of its parameters."""

    stack: Stack
    members: frozenset[str]


@record
class Passes:
    """The events of a window, in order. None marks a gap before the next. A large model is sampled."""

    events: Sequence[Backward | Step | None] = ()


class PassReader:
    """Hooks on the parameters also see a direct ``loss.backward()``. The numbers are read when the window ends."""

    def __init__(self) -> None:
        self._events: list[Backward | Step | None] = []
        self._unread: list[tuple[Backward, str, Pending[Addition]]] = []
        self._before: dict[str, Tensor | None] = {}
        self._pass: tuple[int, Backward] | None = None
        self._batch = self._thread = 0

    def begin_batch(self, table: ParameterTable, batch: int, cleanup: ExitStack) -> None:
        if batch != self._batch + 1:
            self._events.append(None)
        self._batch, self._thread = batch, threading.get_ident()
        named = [(name, each) for name, each in table.named().items() if each.requires_grad and not is_lazy(each)]
        for name, parameter in named[:: math.ceil(len(named) / _MAX_PARAMETERS) or 1]:
            cleanup.callback(parameter.register_hook(partial(self._before_adding, name, parameter)).remove)
            cleanup.callback(parameter.register_post_accumulate_grad_hook(partial(self._after_adding, name)).remove)

    def stepped(self, optimizer: Optimizer, table: ParameterTable) -> None:
        members = frozenset(table.names[index] for index in table.indices(tensors_of(optimizer)))
        if len(self._events) < _MAX_PASSES:
            self._events.append(Step(current_stack(), members))

    def take(self) -> Passes:
        events, unread, self._events, self._unread, self._pass = self._events, self._unread, [], [], None
        for (backward, name, _), addition in zip(unread, results([each for _, _, each in unread]), strict=True):
            backward.additions[name] = addition
        return Passes([*events, None] if len(events) >= _MAX_PASSES else events)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_adding(self, name: str, parameter: Tensor, incoming: Tensor) -> None:
        self._before[name] = _sample(parameter.grad)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_adding(self, name: str, parameter: Tensor) -> None:
        before, after, weights = self._before.pop(name, None), _sample(parameter.grad), _sample(parameter)
        if after is None or weights is None or len(after) != len(weights) or len(self._events) >= _MAX_PASSES:
            return
        task = torch._C._current_graph_task_id()
        if self._pass is None or self._pass[0] != task:
            # On an accelerator this runs on a thread of autograd's.
            frame = top = sys._current_frames().get(self._thread)
            while frame is not None and frame.f_code is not _OPTIMIZER_STEP:
                frame = frame.f_back
            self._pass = task, Backward(stack_from(top), in_closure=frame is not None)
            self._events.append(self._pass[1])
        before = torch.zeros_like(after) if before is None else before
        self._unread.append((self._pass[1], name, Pending(Addition, weights, before, after)))


def _sample(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.layout != torch.strided or tensor.is_complex() or is_capturing():
        return None
    with unobserved():
        return spread_samples([tensor], _ELEMENTS)[1].clone()
