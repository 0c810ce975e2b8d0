"""Follows a batch through Lightning's hooks, and decides when its gradients are ready to be read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.observe import crashes, internals
from lightning_gradguard.observe.losses import LossCollector
from lightning_gradguard.observe.numerics import gradient_norms
from lightning_gradguard.observe.observations import FROZEN, NO_GRADIENT, Backward, Batch, Floats, Incident, Run, Window
from lightning_gradguard.observe.optimizers import Guarded, OptimizerWatch, tensors_of
from lightning_gradguard.observe.readings import Readings
from lightning_gradguard.observe.rescue import BufferBackup, drop_update
from lightning_gradguard.observe.schedule import Schedule
from lightning_gradguard.observe.tracer import Tracer
from lightning_gradguard.observe.windows import Windows
from lightning_gradguard.tracing.origins import Origins
from lightning_gradguard.tracing.record import Trace


class Observer:
    """Reads each gradient once per step, for all checks.

    Args:
        trainer: The running Trainer.
        run: What checks know of it.
        schedule: When to read.
        listener: Told at once of each incident, and of each reading that the checks are awake for.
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
        self._trainer, self._run, self._schedule = trainer, run, schedule
        self._listener, self._guarded = listener, guarded
        self._readings = Readings(run, schedule)
        self._losses = LossCollector(trainer, run)
        self._optimizers = OptimizerWatch(run, guarded, self._before_update, origins)
        self.tracer = Tracer(trainer, run, schedule, self._readings)
        self._windows = Windows(trainer, run, self._readings, self._losses, self._optimizers, self.tracer)
        self._backup = BufferBackup(run.module)
        self._scales = internals.loss_scale(trainer) is not None
        self._overlooked_by_ddp = None if run.manual else internals.rejects_unused_parameters(trainer)
        self._batch: Batch | None = None
        self._non_finite: Floats | None = None
        self._last_norm = 0.0
        self._passes = self._reads = 0
        self._crashing = self._unread_backward = self._ever_hooked = self._backward_is_direct = False

    def begin_batch(self, data: Any) -> Batch:
        run, schedule = self._run, self._schedule
        if self._batch is not None:
            self.release()
        if run.drops_non_finite_updates and not schedule.continues_step:
            self._backup.save(search=schedule.closing)
        batch = self._batch = Batch(run, schedule.step, data)
        self._readings.row, self._passes, self._reads, self._crashing = None, 0, 0, False
        # By hand, optimizers may step only on batches that are never read.
        if (schedule.reading or run.manual) and not run.unreadable:
            self._optimizers.watch(batch, self._trainer.optimizers)
        if self._backward_is_direct and schedule.reading:
            # No gradient was found at any step, perhaps because it is cleared before.
            read = partial(self._guarded, self._read)
            internals.after_each_backward(self._readings.parameters.tensors, read, batch.cleanup)
        return batch

    def before_backward(self, loss: Tensor) -> None:
        self._passes += 1
        self._ever_hooked, self._backward_is_direct = True, False
        scale = internals.loss_scale(self._trainer) if self._scales and self._run.manual else None
        self._losses.note_backward(loss, scale)
        for callback in self._batch.on_loss if self._batch else ():
            callback(loss)
        if not loss.requires_grad:
            self._no_graph(loss)

    def after_backward(self) -> None:
        self._unread_backward = True
        self.tracer.after_backward()
        if self._schedule.reading:
            self._read()

    def before_optimizer_step(self) -> None:
        """The last batch of an accumulation may have returned None, leaving the others' gradients unread."""
        if self._readings.row is None and self._unread_backward and self._schedule.reading and not self._run.manual:
            self._read()

    def on_exception(self, exception: BaseException) -> None:
        if self._crashing:
            return
        # A direct `loss.backward()` passes no hook on its way to this error.
        if crashes.means_no_graph(exception):
            self._no_graph(None)
        elif crashes.may_mean_nan(exception):
            self._tell_of_incident("exception", np.zeros(len(self._readings.parameters)))

    def end_batch(self, outputs: Any) -> Batch | None:
        batch, run, schedule, readings = self._batch, self._run, self._schedule, self._readings
        if readings.row is None and run.manual:
            self._read_if_any(readings.parameters.tensors)
        self.release()
        passes = self._passes or self._reads
        # A step that meets a NaN may also return None.
        if run.drops_non_finite_updates and (self._non_finite is not None or not passes):
            self._backup.restore_spoiled()
        if not schedule.accumulating:
            self.tracer.end_step()
            self._non_finite = None
        if passes > self._windows.passes:
            self._windows.passes = passes
        self._losses.note_batch(schedule.step, outputs, schedule.closing)
        if not schedule.reading:
            self._unread_backward &= self._trainer.accumulate_grad_batches > 1
        elif readings.row is None and not run.unreadable:
            self._windows.idle += schedule.span
            self._backward_is_direct |= run.manual and not self._ever_hooked
        readings.keep_row()
        return batch

    def note_loss(self, outputs: Any) -> None:
        """For a batch that is otherwise not observed."""
        self._losses.note_batch(self._schedule.step, outputs, closing=False)

    def release(self) -> None:
        """Remove everything that was installed for the present batch."""
        batch, self._batch = self._batch, None
        if batch is not None:
            self._optimizers.release()
            batch.close()

    def close_window(self, final: bool) -> Window:
        return self._windows.close(self._schedule.step, final)

    def _read(self) -> None:
        if self._batch is None or self._run.unreadable:
            return
        readings = self._readings
        norms, total, _ = readings.read(internals.loss_scale(self._trainer) if self._scales else None)
        self._unread_backward = False
        self._reads += 1
        if not math.isfinite(total):
            self._non_finite, self._optimizers.alert = norms, True
        elif total > 0:
            self._windows.lost_at, self._last_norm = None, total
        overlooked = self._overlooked_by_ddp
        crash = "" if overlooked is None else crashes.coming_under_ddp(readings.parameters, norms, overlooked)
        if self._schedule.awake or crash or not total < self._run.alarming_norm:
            tools = readings.histograms, self._traces_now
            self._listener(Backward(self._batch, readings.parameters, norms, *tools, total, readings.loss_scale, crash))

    def _read_if_any(self, tensors: Sequence[Tensor]) -> None:
        if self._schedule.reading and any(tensor.grad is not None for tensor in tensors):
            self._read()

    def _before_update(self, optimizer: Optimizer) -> bool:
        """Says whether there are gradients to inspect. Those of a direct ``loss.backward()`` first show here."""
        readings = self._readings
        if self._run.manual:
            indices = readings.parameters.indices(tensors_of(optimizer))
            if readings.row is None or not (readings.row[indices] >= 0).any():
                self._read_if_any([readings.parameters.tensors[index] for index in indices])
        if self._non_finite is not None and not internals.skips_overflows(optimizer):
            return self._non_finite_update(optimizer, self._non_finite)
        return readings.row is not None or self._unread_backward or (self._run.manual and not self._schedule.reading)

    def _non_finite_update(self, optimizer: Optimizer, norms: Floats) -> bool:
        """See whether the module's own hooks, which run after ours, have dealt with a NaN."""
        tensors = tensors_of(optimizer)
        if self._batch is None or np.isfinite(norms[self._readings.parameters.indices(tensors)]).all():
            return True
        remains = not np.isfinite(gradient_norms(tensors).each).all()
        dropped = remains and self._run.drops_non_finite_updates
        if dropped:
            drop_update(optimizer)
            self._backup.restore_spoiled()
        elif remains and self._windows.lost_at is None:
            self._windows.lost_at = self._schedule.step
        self._tell_of_incident("update" if remains else "discarded", norms, dropped)
        return False

    def _tell_of_incident(
        self, kind: Literal["update", "discarded", "exception"], norms: Floats, dropped: bool = False
    ) -> None:
        if self._batch is not None:
            parameters, past = self._readings.parameters, (self._windows.last, self._last_norm)
            self._listener(Incident(kind, self._batch, parameters, norms, self._traces_now, *past, dropped))

    def _no_graph(self, loss: Tensor | None) -> None:
        if self._batch is not None:
            self._crashing, parameters = True, self._readings.parameters
            norms = np.array([NO_GRADIENT if tensor.requires_grad else FROZEN for tensor in parameters.tensors])
            traces = partial(self._traces_now, loss=loss)
            self._listener(
                Backward(self._batch, parameters, norms, lambda _: [], traces, crash=crashes.NO_GRAPH, ran=False)
            )

    def _traces_now(self, deep: bool, loss: Tensor | None = None) -> Iterator[Trace]:
        return self.tracer.traces_now(max(self._passes, 1), deep, loss)
