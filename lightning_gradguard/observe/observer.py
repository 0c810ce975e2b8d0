"""Turns Lightning's hooks into batches, backward passes and windows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.findings import GradGuardError
from lightning_gradguard.names import clean
from lightning_gradguard.observe import buckets, internals, strategies
from lightning_gradguard.observe.losses import LossCollector
from lightning_gradguard.observe.numerics import correct_underflows, gradient_norms, local
from lightning_gradguard.observe.observations import (
    FROZEN,
    NO_GRADIENT,
    Backward,
    Batch,
    Floats,
    Incident,
    Run,
    Sample,
    Shard,
    Window,
)
from lightning_gradguard.observe.optimizers import Guarded, OptimizerWatch, tensors_of
from lightning_gradguard.observe.parameters import Parameters, realign
from lightning_gradguard.observe.rescue import BufferBackup, drop_update
from lightning_gradguard.observe.schedule import Schedule
from lightning_gradguard.observe.tracer import Tracer
from lightning_gradguard.observe.unregistered import find_unregistered
from lightning_gradguard.observe.weights import Movement, Moves
from lightning_gradguard.signals import Histogram
from lightning_gradguard.tracing.origins import Origins
from lightning_gradguard.tracing.record import Trace

_MAX_SEARCH_INTERVAL = 500
_MAY_MEAN_NAN = re.compile(r"\b(nans?|inf|invalid values|between 0 and 1)\b|finite", re.IGNORECASE)
_NO_GRAPH = "does not require grad"
_UNUSED_UNDER_DDP = (
    "DDP expects a gradient for every parameter, and raises its error about unused ones at the next step"
)


class Observer:
    """Reads each gradient once per step, for all checks.

    Args:
        trainer: The running Trainer.
        run: What checks know of it.
        schedule: When to read.
        listener: Told at once of each reading and incident.
        guarded: Runs the work that optimizers' hooks start.
        origins: Knows where optimizers and schedulers were built.
    """

    def __init__(
        self,
        trainer: Trainer,
        run: Run,
        schedule: Schedule,
        listener: Callable[[Backward | Incident], None],
        guarded: Guarded,
        origins: Origins,
    ) -> None:
        self.run = run
        self.schedule = schedule
        self.parameters = Parameters(run.module)
        self.step = schedule.step
        self.tracer = Tracer(trainer, run, schedule)
        self._trainer = trainer
        self._scales = internals.loss_scale(trainer) is not None
        self._overlooked_by_ddp = None if run.manual else internals.rejects_unused_parameters(trainer)
        self._passes = self._readings = 0
        self._crashing = self._underflows = False
        self._backup = BufferBackup(run.module)
        self._non_finite: Floats | None = None
        self._lost_at: int | None = None
        self._listener, self._guarded = listener, guarded
        self._batch: Batch | None = None
        self._losses = LossCollector(trainer, run)
        self._optimizers = OptimizerWatch(run, guarded, self._before_update, origins)
        self._movement = Movement()
        self._unregistered: dict[str, Tensor] = {}
        self._next_search = 1
        self._unread_backward = False
        self._loss_scale: float | None = None
        self._row: Floats | None = None
        self._rows: list[tuple[int, int, Floats]] = []
        self._idle = 0
        self._samples: list[Sample] = []
        self._window: Window | None = None
        self._moves: Moves | None = None
        self._most_passes = 0
        self._ever_hooked = self._backward_is_direct = False

    def begin_batch(self, data: Any) -> Batch:
        if self._batch is not None:
            self.release()
        self.step = self.schedule.step
        if self.run.drops_non_finite_updates and not self.schedule.continues_step:
            self._backup.save(search=self.schedule.closing)
        batch = self._batch = Batch(self.run, self.step, data)
        self._row, self._passes, self._readings, self._crashing = None, 0, 0, False
        # By hand, optimizers may step only on batches that are never read.
        if (self.schedule.reading or self.run.manual) and not self.run.unreadable:
            self._optimizers.watch(batch, self._trainer.optimizers)
        if self._backward_is_direct and self.schedule.reading:
            # No gradient was found at any step, perhaps because it is cleared before.
            internals.after_each_backward(self.parameters.tensors, partial(self._guarded, self._read), batch.cleanup)
        return batch

    def before_backward(self, loss: Tensor) -> None:
        self._passes += 1
        self._ever_hooked, self._backward_is_direct = True, False
        self._losses.note_backward(
            loss, internals.loss_scale(self._trainer) if self._scales and self.run.manual else None
        )
        for callback in self._batch.on_loss if self._batch else ():
            callback(loss)
        if not loss.requires_grad:
            self._no_graph(loss)

    def on_exception(self, exception: BaseException) -> None:
        if (
            self._batch is None
            or self._crashing
            or not isinstance(exception, RuntimeError | ValueError | AssertionError)
        ):
            return
        # A direct `loss.backward()` passes no hook on its way to this error.
        if _NO_GRAPH in str(exception):
            self._no_graph(None)
        elif _MAY_MEAN_NAN.search(str(exception)) and not isinstance(exception, GradGuardError):
            norms = np.zeros(len(self.parameters))
            self._listener(Incident("exception", self._batch, self.parameters, norms, self._traces_now, self._window))

    def after_backward(self) -> None:
        self._unread_backward = True
        if self.schedule.reading:
            self._read()

    def before_optimizer_step(self) -> None:
        """The last batch of an accumulation may have returned None, leaving the others' gradients unread."""
        if self._row is None and self._unread_backward and self.schedule.reading and not self.run.manual:
            self._read()

    def end_batch(self, outputs: Any) -> Batch | None:
        batch = self._batch
        if self._row is None and self.run.manual:
            self._read_if_any(self.parameters.tensors)
        self.release()
        # A step that meets a NaN may also return None.
        if self.run.drops_non_finite_updates and (self._non_finite is not None or not (self._passes or self._readings)):
            self._backup.restore_spoiled()
        if not self.schedule.accumulating:
            self.tracer.end_step()
            self._non_finite = None
        self._most_passes = max(self._most_passes, self._passes or self._readings)
        self._losses.note_batch(self.step, outputs, self.schedule.closing)
        if not self.schedule.reading:
            self._unread_backward &= self._trainer.accumulate_grad_batches > 1
        elif self._row is None and not self.run.unreadable:
            self._idle += self.schedule.span
            self._backward_is_direct |= self.run.manual and not self._ever_hooked
        self._keep_row()
        return batch

    def note_loss(self, outputs: Any) -> None:
        """For a batch that is otherwise not observed."""
        self.step = self.schedule.step
        self._losses.note_batch(self.step, outputs, closing=False)

    def release(self) -> None:
        """Remove everything that was installed for the present batch."""
        batch, self._batch = self._batch, None
        if batch is not None:
            self._optimizers.release()
            batch.close()

    def close_window(self, final: bool = False) -> Window:
        self._keep_row()
        rows, self._rows = self._rows, []
        idle, self._idle = self._idle, 0
        moves, self._moves = self._moves or Moves.unknown(len(self.parameters)), None
        passes, self._most_passes = self._most_passes, 0
        loss_steps, losses = self._losses.take()
        applied, update_ratios, decaying = self._optimizers.take_inspections(self.parameters)
        self._window = Window(
            run=self.run,
            step=self.step,
            parameters=self.parameters,
            steps=np.array([step for step, _, _ in rows], dtype=np.int64),
            spans=np.array([span for _, span, _ in rows], dtype=np.float64),
            norms=np.array([norms for _, _, norms in rows]).reshape(len(rows), len(self.parameters)),
            idle=idle,
            losses=losses,
            loss_steps=loss_steps,
            loss_name=self._losses.name,
            passes=passes,
            moved=moves.moved,
            moved_share=moves.share,
            still=moves.still,
            applied=applied,
            update_ratios=update_ratios,
            optimizers=self._optimizers.states(self.parameters, self._trainer.lr_scheduler_configs),
            decaying=decaying,
            survivals=self._optimizers.leftovers.survivals(self.parameters) if self.run.watches_leftovers else None,
            leftovers_used_at=self._optimizers.leftovers.stepped_at,
            traces=self.tracer.take(),
            loss_scale=self._loss_scale,
            lost_at=self._lost_at,
            final=final,
        )
        if self.run.sharded:
            self._window.shard = self._shard(self._window)
        return self._window

    def _shard(self, window: Window) -> Shard:
        samples, self._samples = self._samples, []
        shares = strategies.shares_of_whole(self._trainer, self.parameters)
        share_of = dict(zip(self.parameters.names, shares.tolist(), strict=True))
        return Shard(
            shares=shares,
            sizes=np.array([local(tensor).numel() for tensor in self.parameters.tensors], dtype=np.float64),
            norms=window.norms,
            applied=window.applied,
            moved=window.moved,
            still=window.still,
            moved_share=window.moved_share,
            update_ratios=window.update_ratios,
            samples=[replace(sample, weight=sample.weight * share_of.get(sample.name, 1)) for sample in samples],
        )

    def _keep_row(self) -> None:
        if self._row is not None:
            self._rows.append((self.step, self.schedule.span, self._row))
            self._row = None

    def _before_update(self, optimizer: Optimizer) -> bool:
        """A direct ``loss.backward()`` calls no hook of Lightning's, so its gradients first show here."""
        if self.run.manual:
            indices = self._indices(optimizer)
            if self._row is None or not (self._row[indices] >= 0).any():
                self._read_if_any([self.parameters.tensors[index] for index in indices])
        if self._non_finite is not None and not internals.skips_overflows(optimizer):
            return self._non_finite_update(optimizer, self._non_finite)
        return self._row is not None or self._unread_backward or (self.run.manual and not self.schedule.reading)

    def _non_finite_update(self, optimizer: Optimizer, norms: Floats) -> bool:
        """See whether the module's own hooks, which run after ours, have dealt with a NaN."""
        if self._batch is None or np.isfinite(norms[self._indices(optimizer)]).all():
            return True
        remains = not np.isfinite(gradient_norms(tensors_of(optimizer))[0]).all()
        dropped = remains and self.run.drops_non_finite_updates
        if dropped:
            drop_update(optimizer)
            self._backup.restore_spoiled()
        elif remains and self._lost_at is None:
            self._lost_at = self.step
        kind: Literal["update", "discarded"] = "update" if remains else "discarded"
        self._listener(Incident(kind, self._batch, self.parameters, norms, self._traces_now, self._window, dropped))
        return False

    def _indices(self, optimizer: Optimizer) -> list[int]:
        index = self.parameters.index
        return [index[id(tensor)] for tensor in tensors_of(optimizer) if id(tensor) in index]

    def _read_if_any(self, tensors: Sequence[Tensor]) -> None:
        if self.schedule.reading and any(tensor.grad is not None for tensor in tensors):
            self._read()

    def _read(self) -> None:
        if self._batch is None or self.run.unreadable:
            return
        if self._row is None and self.schedule.closing:
            self._refresh_parameters()
            # Taken here, these are the weights that the forward pass used, whatever overwrote them before it.
            self._moves = self._movement.measure(self.parameters)
        scale = internals.loss_scale(self._trainer) if self._scales else None
        norms, factor = gradient_norms(self.parameters.tensors, scale)
        # A second read is spent on zeros once a window, and more often only if that found some to be false.
        if self.schedule.closing or self._underflows:
            self._underflows = correct_underflows(self.parameters.tensors, norms, factor)
        self._loss_scale = None if scale is None else factor
        self._row = norms if self._row is None else np.maximum(self._row, norms)
        self._unread_backward = False
        self._readings += 1
        total = math.hypot(*[norm for norm in norms.tolist() if not norm < 0])
        if not math.isfinite(total):
            self._non_finite, self._optimizers.alert = norms, True
        elif total > 0:
            self._lost_at = None
        backward = Backward(
            self._batch, self.parameters, norms, self._histograms, self._traces_now, total, self._loss_scale
        )
        if self._overlooked_by_ddp is not None and NO_GRADIENT in norms:
            unused = self.parameters.select((norms == NO_GRADIENT) & self.parameters.registered)
            backward.crash = _UNUSED_UNDER_DDP if set(unused) - set(map(clean, self._overlooked_by_ddp)) else ""
        self._listener(backward)

    def _no_graph(self, loss: Tensor | None) -> None:
        if self._batch is not None:
            self._crashing = True
            norms = np.array([NO_GRADIENT if tensor.requires_grad else FROZEN for tensor in self.parameters.tensors])
            traces = partial(self._traces_now, loss=loss)
            crash = f'the loss has no graph, which is why torch raises "element 0 of tensors {_NO_GRAPH}"'
            self._listener(Backward(self._batch, self.parameters, norms, lambda _: [], traces, crash=crash, ran=False))

    def _traces_now(self, deep: bool, loss: Tensor | None = None) -> Iterator[Trace]:
        return self.tracer.traces_now(self.step, self.parameters, max(self._passes, 1), deep, loss)

    def _histograms(self, indices: Sequence[int]) -> list[Histogram]:
        named = ((self.parameters.names[index], self.parameters.tensors[index].grad) for index in indices)
        gradients = {name: gradient for name, gradient in named if gradient is not None}
        split = self.run.sharded and self.run.world_size > 1
        samples = buckets.samples(gradients, self.step, self._loss_scale or 1.0, self.run.world_size if split else 1)
        if split:
            self._samples += samples  # counted when the ranks next meet
        return [] if split else [histogram for _, histogram in buckets.merged(samples)]

    def _refresh_parameters(self) -> None:
        # Sharding keeps tensors of its own beside the parameters.
        if self.schedule.batches >= self._next_search and not self.run.sharded:
            self._next_search = min(2 * self.schedule.batches, self.schedule.batches + _MAX_SEARCH_INTERVAL)
            self._unregistered = find_unregistered(self.run.module)
        old, new = self.parameters, Parameters(self.run.module, self._unregistered)
        if not new.same_as(old):
            self._rows = [(step, span, realign(row, old.names, new.names, FROZEN)) for step, span, row in self._rows]
            self.parameters = new
