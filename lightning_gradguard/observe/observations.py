"""What checks are given: plain records of a run, a batch, a backward pass and a window of steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradguard.common.names import clean
from lightning_gradguard.observe.parameters import Parameters
from lightning_gradguard.signals import Histogram
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.operations import tensors_of_batch
from lightning_gradguard.tracing.record import Trace

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

NO_GRADIENT = -1.0
"""In place of a norm: the parameter requires a gradient and its ``.grad`` is None."""
FROZEN = -2.0
"""In place of a norm: the parameter requires no gradient."""


@dataclass
class TraceRequest:
    batches: int
    deep: bool
    confirmed: bool


@dataclass
class Run:
    """One call of ``fit``, and the requests that checks make of the observer.

    Attributes:
        module: The LightningModule.
        manual: Whether it uses manual optimization.
        takes_histograms: Whether any logger would keep a histogram.
        monitor: Set by a check: the logged name or metric to put in ``Window.losses`` instead of the loss.
        planned_steps: How long training is set to last, if that is known.
        world_size: The number of ranks.
        sharded: Whether parameters are split between them.
        unreadable: Why gradients cannot be read, if so.
        ends_on: Whether an error with this code would end the run.
        drops_non_finite_updates: Set by a check: keep NaN and Inf out of the weights and buffers.
        watches_leftovers: Set by a check: fill ``Window.survivals``.
        inspects_next_update: Set by a check: ``Window.applied`` is to cover the next optimizer step.
        alarming_norm: Set by ``GradientScale`` alone: a larger gradient is told even to checks that sleep.
        can_trace: Whether requests for traces are served.
        can_replay: Whether a batch may be run again to trace it.
    """

    module: nn.Module
    manual: bool = False
    takes_histograms: bool = False
    monitor: str | Metric | None = None
    planned_steps: int | None = None
    world_size: int = 1
    sharded: bool = False
    unreadable: str = ""
    ends_on: Callable[[str], bool] = lambda code: False
    drops_non_finite_updates: bool = False
    watches_leftovers: bool = False
    inspects_next_update: bool = False
    alarming_norm: float = math.inf
    can_trace: bool = False
    can_replay: bool = False
    trace_request: TraceRequest | None = None

    def request_trace(self, *, batches: int = 1, deep: bool = False, confirmed: bool = False) -> None:
        """Have the next batches traced, for the next window.

        Args:
            batches: How many.
            deep: Measure the magnitudes of values and gradients too.
            confirmed: A fault is certain, so compiled code may run eagerly. Otherwise a compiled model is not traced.
        """
        other = self.trace_request or TraceRequest(0, False, False)
        self.trace_request = TraceRequest(max(batches, other.batches), deep or other.deep, confirmed or other.confirmed)

    def modules(self) -> dict[str, nn.Module]:
        """Submodules by name; the root is ``""``. A wrapper gives way to the module that it wraps."""
        return {clean(name): module for name, module in self.module.named_modules()}

    def own_classes(self) -> list[type]:
        """The module's class and its bases, short of Lightning's."""
        return list(takewhile(lambda kind: kind.__name__ != "LightningModule", type(self.module).__mro__))

    @property
    def compiled(self) -> bool:
        """Whether the module or a part of it went through ``torch.compile``."""
        return getattr(self.module, "_compiler_ctx", None) is not None or any(
            "_orig_mod" in module._modules
            or getattr(module, "_compiled_call_impl", None) is not None
            or hasattr(module.forward, "_torchdynamo_orig_callable")
            for module in self.module.modules()
        )


@dataclass
class Batch:
    """A training batch.

    Attributes:
        step: Its place on the axis of Lightning's logged scalars.
        data: What ``training_step`` receives.
        earlier: The earlier batches of the same optimizer step, as far as they are kept.
        on_loss: Each is called with the loss before every backward pass that Lightning runs.
    """

    run: Run
    step: int
    data: Any
    earlier: Sequence[Any] = ()
    on_loss: list[Callable[[Tensor], None]] = field(default_factory=list)

    @cached_property
    def cleanup(self) -> ExitStack:
        """Closed when the batch ends, however it ends."""
        return ExitStack()

    def close(self) -> None:
        if "cleanup" in vars(self):
            self.cleanup.close()

    @cached_property
    def size(self) -> int | None:
        """The length of its first tensor."""
        return next((tensor.shape[0] for tensor in tensors_of_batch(self.data) if tensor.ndim), None)

    def eager(self) -> None:
        """Run this batch uncompiled, so that hooks fire."""
        self.cleanup.enter_context(torch.compiler.set_stance("force_eager"))


@dataclass
class Backward:
    """Fresh gradients, before any clipping.

    Attributes:
        norms: One L2 norm per parameter, free of loss scaling, or ``NO_GRADIENT`` or ``FROZEN``.
        histograms: Counts the unscaled gradients of the parameters at the given indices.
        traces: Gives traces of the batches in this step, the latest first, deep if asked, if need be by replays. It is
            for runs that are lost anyway.
        total_norm: The norm of all gradients together.
        loss_scale: The scaler's factor, if there is one.
        crash: Says which error the missing gradients are about to cause, if any.
        ran: False if the loss has no graph, so that no backward pass could run.
    """

    batch: Batch
    parameters: Parameters
    norms: Floats
    histograms: Callable[[Sequence[int]], list[Histogram]]
    traces: Callable[[bool], Iterator[Trace]]
    total_norm: float = 0.0
    loss_scale: float | None = None
    crash: str = ""
    ran: bool = True

    @property
    def finite(self) -> bool:
        return math.isfinite(self.total_norm)

    def trace(self, deep: bool) -> Trace | None:
        return next(self.traces(deep), None)


@dataclass
class Incident:
    """What became of a NaN or Inf.

    Attributes:
        kind: An optimizer is about to apply it, it was discarded before that, or the step raised and may have met one.
        norms: As ``Backward.norms``, before any clipping spread the NaN.
        traces: As ``Backward.traces``.
        window: The last window before it, if there was one.
        last_norm: The norm of the last gradient that was finite.
        dropped: The update will not happen.
    """

    kind: Literal["update", "discarded", "exception"]
    batch: Batch
    parameters: Parameters
    norms: Floats
    traces: Callable[[bool], Iterator[Trace]]
    window: Window | None
    last_norm: float
    dropped: bool = False


@dataclass
class Rate:
    """The learning rate of one parameter group.

    Attributes:
        configured: The rate that the optimizer was built with.
        recent: The last three distinct values, the present one last.
        peak: The highest value so far.
        since: The step at which it took the present value.
        negligible_since: The step since which it has been below a ten-thousandth of its peak, if it is.
    """

    configured: float
    recent: list[float]
    peak: float
    since: int
    negligible_since: int | None = None

    def change(self, value: float, step: int) -> None:
        self.recent, self.peak, self.since = [*self.recent[-2:], value], max(self.peak, value), step
        if value > self.peak * 1e-4:
            self.negligible_since = None
        elif self.negligible_since is None:
            self.negligible_since = step

    @property
    def value(self) -> float:
        return self.recent[-1]

    @property
    def rising(self) -> bool:
        """Whether the last change was up to a new peak, as in a warm-up."""
        return len(self.recent) > 1 and self.value >= self.peak


@dataclass
class OptimizerState:
    """An optimizer at the end of a window.

    Attributes:
        name: The name of its class.
        managed: Whether ``configure_optimizers`` returned it.
        members: Which of the window's parameters it holds.
        groups: The indices of each group's parameters, and the group's rate.
        strangers: How many tensors it holds that are not in the model.
        last_step: When it last stepped, if ever.
        built_at: Where it was built, if that was seen.
        scheduler_built_at: Where its scheduler was.
        stepped_at: Where an optimizer that Lightning does not manage was stepped.
        scheduler: The name of its scheduler's class, if it has one.
        scheduler_steps: How often the scheduler has advanced.
        scheduler_per_epoch: Whether Lightning advances the scheduler only once an epoch.
    """

    name: str
    managed: bool
    members: Mask
    groups: list[tuple[list[int], Rate]]
    strangers: int
    last_step: int | None
    built_at: Stack = ()
    scheduler_built_at: Stack = ()
    stepped_at: Stack = ()
    scheduler: str = ""
    scheduler_steps: int = 0
    scheduler_per_epoch: bool = False


@dataclass
class Sample:
    """Some values of a gradient, each standing for ``weight`` elements, and its exact extremes."""

    name: str
    step: int
    values: Floats
    extremes: Floats
    weight: float


@dataclass
class Shard:
    """What one rank knows of a window's sharded parameters. Most fields are as in ``Window``.

    Attributes:
        shares: One over the number of ranks that hold the same piece.
        sizes: The number of elements in the piece.
    """

    shares: Floats
    sizes: Floats
    norms: Floats
    applied: Floats
    moved: Mask
    still: Mask
    moved_share: Floats
    update_ratios: Floats
    samples: list[Sample]


@dataclass
class Window:
    """The steps since the last window. Arrays have one row per reading and one column per parameter.

    Attributes:
        step: The last step in the window.
        steps: The step of each row.
        spans: How many batches each row stands for; more than one under accumulation or ``every_n_steps``.
        norms: As ``Backward.norms``; the largest, where a batch had several backward passes.
        idle: How many batches had no backward pass.
        losses: The loss of each batch that had one, or the monitored values.
        loss_steps: The step of each loss.
        loss_name: The logged name that the losses come from, if they were not returned.
        passes: The most backward passes that a batch had.
        moved: The weights differ from those of the last window.
        moved_share: The share of their elements that do, from a sample; NaN if unknown.
        still: The weights are proven identical to those of the last window.
        applied: The gradient norms as one optimizer step found them; NaN where no step was inspected.
        update_ratios: The size of that step's update relative to the weights, from a sample.
        decaying: That update did little but pull the weights towards zero.
        survivals: How many optimizer steps each gradient has lately survived without being cleared, if that is watched.
        leftovers_used_at: Where the latest of those steps was made.
        traces: The traces that were taken.
        loss_scale: The scaler's factor, if there is one.
        lost_at: The step at which a NaN reached the weights, if they have not recovered.
        shard: This rank's part, if the model is sharded.
        histograms: Those of sharded gradients, with their steps.
        final: Training has ended.
    """

    run: Run
    step: int
    parameters: Parameters
    steps: NDArray[np.int64]
    spans: Floats
    norms: Floats
    idle: int
    losses: Floats
    loss_steps: NDArray[np.int64]
    loss_name: str
    passes: int
    moved: Mask
    moved_share: Floats
    still: Mask
    applied: Floats
    update_ratios: Floats
    decaying: Mask
    optimizers: list[OptimizerState]
    survivals: Floats | None = None
    leftovers_used_at: Stack = ()
    traces: Sequence[Trace] = ()
    loss_scale: float | None = None
    lost_at: int | None = None
    shard: Shard | None = None
    histograms: Sequence[tuple[int, Histogram]] = ()
    final: bool = False

    @cached_property
    def held(self) -> Mask:
        """The parameters that some optimizer holds."""
        held = np.zeros(len(self.parameters), dtype=bool)
        for optimizer in self.optimizers:
            held |= optimizer.members
        return held

    @cached_property
    def relative_sizes(self) -> Floats:
        """Each gradient's root mean square as a share of its row's largest; NaN where there is no finite one."""
        finite = np.isfinite(self.norms) & (self.norms >= 0)
        sizes = self.parameters.per_element(np.where(finite, self.norms, 0))
        largest = (sizes * self.held).max(axis=1, keepdims=True, initial=0)
        return np.where(finite, sizes / np.where(largest > 0, largest, 1), np.nan)
