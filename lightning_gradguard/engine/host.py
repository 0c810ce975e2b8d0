"""What the engine needs to know of the loop that it watches."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard.common.records import record
from lightning_gradguard.engine.ranks import Ranks
from lightning_gradguard.evidence.model import Plan
from lightning_gradguard.evidence.optimizers import Schedulers
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.evidence.traces import Beginning
from lightning_gradguard.reporting.report import Writer
from lightning_gradguard.tracing.recorder import Recorder


@record
class Setup:
    """What is known when the first batch begins.

    Attributes:
        planned_steps: How long training is set to last, if that is known.
        sharded: Whether parameters are split between the ranks.
        unreadable: Why gradients cannot be read, if so.
        clears_gradients: Why the user cannot forget ``zero_grad``, if so.
        overlooked: If a parameter without a gradient ends the run, as under DDP: the names for which it does not.
        callbacks: The classes of whatever else the loop calls back.
        plan: The limits that the loop was given.
        validates: Whether it has a validation.
        overfits: Whether it is told to repeat a few batches.
        splits_data: Whether each rank is meant to have batches of its own.
        unreplicated: If the ranks are meant to have equal weights: the names for which they are not.
        wrapped: The ``id`` of each parameter that the model had when DDP wrapped it.
        data_classes: Those that provide the data, besides the model's.
        loop: As in ``Model``. The batch may then be incomplete.
        unseen: Why kinds of evidence cannot be had in this loop.
    """

    planned_steps: int | None = None
    sharded: bool = False
    unreadable: str = ""
    clears_gradients: str = ""
    overlooked: Sequence[str] | None = None
    callbacks: Sequence[type] = ()
    plan: Plan = field(default_factory=Plan)
    validates: bool = False
    overfits: bool = False
    splits_data: bool = False
    unreplicated: Collection[str] | None = None
    wrapped: frozenset[int] = frozenset()
    data_classes: Sequence[type] = ()
    loop: type | None = None
    unseen: Mapping[type, str] = field(default_factory=dict)


class Host(Protocol):
    """It must not keep the model alive, since a guard is kept for its findings.

    Attributes:
        manual: Whether the user's step calls backward and steps the optimizers itself.
        in_child: Whether the user's own objects stay behind in a parent process.
    """

    manual: bool
    rank: int
    world_size: int
    in_child: bool

    @property
    def device(self) -> torch.device: ...

    def ranks(self) -> Ranks: ...

    def module(self) -> nn.Module | None:
        """None once the model is gone."""

    def setup(self) -> Setup: ...

    def writers(self) -> Mapping[str, Writer]:
        """Where reports go besides the terminal, each under a name for its failure."""

    def optimizers(self) -> Sequence[Optimizer]: ...

    def schedulers(self) -> Schedulers: ...

    def loader(self) -> object: ...

    def logged(self) -> Mapping[str, Any]:
        """The latest value under each logged name."""

    def last_computed(self) -> Mapping[str, Any]:
        """Like ``logged``, but only what the loop has computed by itself."""

    def monitored(self) -> Sequence[str]:
        """The logged names that decide on checkpoints and early stopping."""

    def loss_divisor(self) -> int:
        """What the loss of a batch has been divided by, for accumulation."""

    def loss_scale(self) -> Tensor | None:
        """The scaler's factor, left on the device."""

    def true_shapes(self) -> Mapping[int, Sequence[int]]:
        """By ``id``, the shapes of the parameters that are stored as flat pieces."""

    def shares(self, tensors: Sequence[Tensor]) -> Floats:
        """For each parameter, one over the number of ranks that hold the same piece of it."""

    def reduction_is_unfinished(self) -> bool | None:
        """Whether the ranks still wait for a gradient of the last backward pass; None if there is no telling."""

    def replay(self, beginning: Beginning, recorder: Recorder, passes: int) -> None: ...

    def remarks(self) -> Sequence[str]:
        """Lines for the summary."""

    def reword(self, text: str) -> str:
        """The rules give advice in Lightning's words."""

    def note_errors(self, count: int) -> None:
        """The number of open errors has changed."""

    def any_rank(self, decision: bool) -> bool:
        """A collective, for ranks that cannot exchange objects."""

    def stop(self) -> None:
        """End training after this batch."""
