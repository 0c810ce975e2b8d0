"""Follows a batch, and calls each reader at its moment. A reader that fails costs only its own evidence."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.common.devices import is_capturing
from lightning_gradguard.engine.failures import untraced
from lightning_gradguard.engine.incidents import Incidents
from lightning_gradguard.engine.planner import Task
from lightning_gradguard.engine.readers import Readers
from lightning_gradguard.engine.surroundings import Surroundings
from lightning_gradguard.evidence import step_hooks
from lightning_gradguard.evidence.baseline import over_chance
from lightning_gradguard.evidence.model import is_compiled
from lightning_gradguard.evidence.optimizers import tensors_of
from lightning_gradguard.tracing.record import Trace

# A step whose gradient is this large is inspected out of turn, to see what clipping leaves of it.
_LARGE_NORM = 1e3
_LARGER = 1.5
_BASELINE_FROM = 20
# A small model is copied in no time, unless it holds a solver.
_FEW_MODULES, _QUICK_ROUND = 16, 0.5


class Observer:
    """Reads each gradient once per step, for all rules.

    Args:
        readers: What collects the evidence.
        incidents: Told of whatever cannot wait for the end of a window.
        deliver: Takes evidence that is judged at once.

    Attributes:
        around: Follows what happens outside the training step.
    """

    def __init__(self, readers: Readers, incidents: Incidents, deliver: Callable[[object], object]) -> None:
        self._readers, self._incidents, self._deliver = readers, incidents, deliver
        self._host, self._planner, self._failures = readers.host, readers.planner, readers.failures
        self._attempt = self._failures.attempt
        self._manual, self._readable = self._host.manual, not readers.setup.unreadable
        self._may_capture, self._drops = self._host.device.type != "cpu", readers.model.drops_non_finite_updates
        self.around = Surroundings(readers, deliver)
        self._data: Any = None
        self._cleanup = ExitStack()
        self._passes = self._reads = 0
        self._histograms_at = -1
        self._norm = self._inspected_norm = 0.0
        self._in_batch = self._watches_updates = self._captured = False
        self._unread_backward = self._ever_hooked = self._announced = self._backward_is_direct = False

    def begin_batch(self, data: Any, index: int, last: bool) -> None:
        readers, planner, attempt = self._readers, self._planner, self._attempt
        self.around.begin_batch(data, index, last)
        if planner.resting:
            return
        self.release()
        self._data, self._in_batch, self._passes, self._reads, self._captured = data, True, 0, 0, False
        readers.gradients.row, readers.optimizers.managed = None, self._host.optimizers()
        self._watches_updates = self._readable and (planner.reading or self._manual)
        if not self._readable:
            return
        if self._drops:
            attempt("incidents", self._incidents.begin_batch)
        if readers.leftovers is not None and readers.leftovers.persisting:
            attempt("leftovers", readers.leftovers.begin_batch, self._cleanup)
        if readers.passes is not None and planner.follows_passes:
            attempt("passes", readers.passes.begin_batch, readers.table, planner.batches, self._cleanup)
        if readers.probes is not None and not planner.late:
            attempt("probes", readers.probes.next_batch)
        in_round = False
        for task, reader in readers.rounds.items():
            if planner.has_due_task and not planner.late and (turn := planner.take(task)):
                attempt(task, reader.begin_round, turn)
            in_round |= reader.watching
            if reader.watching and not planner.late:
                attempt(task, reader.begin_batch, data, self._cleanup)
        if planner.can_trace:
            attempt("tracer", readers.traces.keep_batch, data, index, planner.continues_step, planner.step_is_read)
            if request := planner.trace_request(self._is_compiled):
                self._cleanup.enter_context(planner.allowance.spending())
                attempt("tracer", readers.traces.begin, readers.table, data, planner.step, request, self._cleanup)
                planner.reads_graph = True  # to tell whether this batch has the sign
        if self._manual and (in_round or planner.reads_graph or (self._backward_is_direct and planner.reading)):
            step_hooks.after_each_backward(readers.table.tensors, self._after_any_backward, self._cleanup)

    def before_backward(self, loss: Tensor) -> None:
        if self._sees_capture():
            return
        self._passes += 1
        self._ever_hooked, self._announced, self._backward_is_direct = True, True, False
        scale = self._host.loss_scale() if self._manual else None
        self._attempt("losses", self._readers.losses.note_backward, loss, scale)
        if not self._in_batch or not self._readable:
            return
        if not loss.requires_grad:
            self._attempt("incidents", self._incidents.no_graph, self._passes, loss)
            return
        self._read_graph(loss)
        planner = self._planner
        if planner.closing and self._passes == 1 and planner.batches >= _BASELINE_FROM and self._readers.compares_loss:
            self._readers.losses.over_chance = self._attempt("baseline", over_chance, loss, self._data)

    def after_backward(self) -> None:
        self._unread_backward, self._announced = True, False
        if not self._manual and self._readers.traces.recorder is not None:
            self._readers.traces.after_last_backward()
        if self._planner.reading:
            self._read()

    def before_optimizer_step(self) -> None:
        """The last batch of an accumulation may have returned None, leaving the others' gradients unread."""
        if self._readers.gradients.row is None and self._unread_backward and self._planner.reading and not self._manual:
            self._read()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._watches_updates and not self._sees_capture():
            self._attempt("GradGuard", self._before_update, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if self.around.awaits_step:
            self._attempt("GradGuard", self.around.after_step)
        if self._watches_updates and not self._sees_capture():
            readers, attempt = self._readers, self._attempt
            inspected = attempt("updates", readers.updates.after_step, optimizer)
            attempt(
                "optimizers", readers.optimizers.stepped, optimizer, self._planner.step, self._passes, bool(inspected)
            )
            if readers.leftovers is not None:
                attempt("leftovers", readers.leftovers.stepped, optimizer)
            if readers.passes is not None and self._planner.follows_passes:
                attempt("passes", readers.passes.stepped, optimizer, readers.table)

    def trains_with(self, optimizer: Optimizer) -> bool:
        return bool(self._readers.table.indices(tensors_of(optimizer)))

    def on_exception(self, exception: BaseException) -> None:
        if self._in_batch and self._readable:
            self._attempt("incidents", self._incidents.on_exception, exception, self._data, self._passes)

    def end_batch(self, outputs: Any) -> None:
        readers, planner, gradients = self._readers, self._planner, self._readers.gradients
        if gradients.row is None and self._manual:
            self._read_if_any(readers.table.tensors)
        self.release()
        passes = self._passes or self._reads
        if self._drops or self._incidents.pending:
            self._attempt("incidents", self._incidents.end_batch, passes > 0)
        readers.optimizers.passes = max(readers.optimizers.passes, passes)
        self.note_loss(None if self._captured else outputs)
        if not planner.accumulating:
            readers.traces.forget_batches()
        if not planner.reading:
            self._unread_backward &= planner.accumulating
        elif gradients.row is None and self._readable and not self._captured:
            gradients.idle += planner.span
            # No gradient was found at any step, perhaps because it is cleared before.
            self._backward_is_direct |= self._manual and not self._ever_hooked
        gradients.keep_row(planner.step, planner.span)
        if planner.closing:
            self._inspected_norm = 0.0
        if readers.traces.recorder is not None:
            self._end_trace(readers.traces.take())
        for task, reader in readers.rounds.items():
            if reader.watching and not planner.late and task not in self._failures.failed:
                self._end_round(task)

    def read_edge_of_epoch(self, begins: bool, ends: bool) -> None:
        if (epochs := self._readers.epochs) is None or self._sees_capture():
            return
        if begins and (change := self._attempt("epochs", epochs.begin, self._readers.table, self._planner.batches)):
            self._deliver(change)
        if ends:
            self._attempt("epochs", epochs.end)

    def note_loss(self, outputs: Any) -> None:
        planner, divisor = self._planner, self._host.loss_divisor()
        self._attempt("losses", self._readers.losses.note_batch, planner.step, outputs, divisor, planner.closing)

    def pause(self) -> None:
        self._cleanup.close()

    def release(self) -> None:
        """Remove everything that was installed for the present batch."""
        if self._in_batch:
            self._data, self._in_batch, self._watches_updates = None, False, False
            self._cleanup.close()

    def _sees_capture(self) -> bool:
        """Whether this batch has captured a CUDA graph. Until that is replayed, its tensors hold no values."""
        self._captured = self._captured or (self._may_capture and is_capturing())
        return self._captured

    def _read(self) -> None:
        readers, planner, attempt = self._readers, self._planner, self._attempt
        if not self._in_batch or not self._readable or self._sees_capture():
            return
        if planner.closing and readers.gradients.row is None:
            readers.refresh_table()
            unfrozen = readers.gradients.unfrozen(len(readers.table.tensors))
            # Taken here, these are the weights that the forward pass used, whatever overwrote them before it.
            attempt("updates", readers.updates.compare_weights, readers.table, unfrozen)
            if readers.modes is not None:
                attempt("modes", readers.modes.read, readers.module)
            if readers.symmetry is not None:
                attempt("symmetry", readers.symmetry.read, readers.table)
        scale = self._host.loss_scale()
        norms = attempt("gradients", readers.gradients.read, readers.table, scale, planner.closing)
        self._unread_backward = False
        self._reads += 1
        if norms is None:
            return
        self._norm = norms.total
        if planner.batches == 1 and (norms.each == 0).any():  # weights that start at zero hide a fault at first
            planner.allowance.second_look = math.inf
        elif planner.batches == 1 and len(readers.model.classes) <= _FEW_MODULES:
            planner.allowance.second_look = max(planner.allowance.second_look, _QUICK_ROUND)
        if readers.histograms is not None and (
            (planner.has_due_task and planner.take("histograms")) or self._histograms_at == planner.step
        ):
            self._histograms_at = planner.step
            with planner.allowance.spending():
                known = readers.table, norms.each, planner.step, norms.scale or 1.0
                attempt("histograms", readers.histograms.read, *known)
        attempt("incidents", self._incidents.note_reading, norms, self._data, self._passes)

    def _read_if_any(self, tensors: list[Tensor]) -> None:
        if self._planner.reading and any(tensor.grad is not None for tensor in tensors):
            self._read()

    def _read_graph(self, loss: Tensor) -> None:
        readers = self._readers
        if readers.probes is not None:
            self._attempt("probes", readers.probes.note_loss, loss)
        if self._planner.reads_graph and readers.graphs is not None:
            self._attempt("graphs", readers.read_graph, loss, self._data)

    def _after_any_backward(self, loss: Tensor | None) -> None:
        if not self._announced:
            if loss is not None:
                self._read_graph(loss)
            if self._backward_is_direct and self._planner.reading:
                self._attempt("GradGuard", self._read)

    def _before_update(self, optimizer: Optimizer) -> None:
        readers, row = self._readers, self._readers.gradients.row
        if self._manual and not (row is not None and self._passes and readers.optimizers.managed == [optimizer]):
            # The gradients of a direct `loss.backward()` first show here.
            indices = readers.table.indices(tensors_of(optimizer))
            if row is not None and (row[indices] >= 0).any():
                pass
            elif row is not None and self._can_read_later():
                self._attempt("gradients", readers.gradients.read_later, readers.table, indices)
            else:
                self._read_if_any([readers.table.tensors[index] for index in indices])
        if self._incidents.pending and self._attempt(
            "incidents", self._incidents.before_update, optimizer, self._data, self._passes
        ):
            return
        large = max(_LARGE_NORM, _LARGER * self._inspected_norm) < self._norm < math.inf
        if optimizer in readers.updates.done and not large:
            return
        unread = self._unread_backward or (self._manual and not self._planner.reading)
        lasts = optimizer in readers.optimizers.managed or optimizer in readers.optimizers.lasting
        if lasts and (unread or readers.gradients.row is not None):
            self._inspected_norm = self._norm
            may_overflow = self._norm > _LARGE_NORM
            self._attempt("updates", readers.updates.before_step, optimizer, self._planner.step, may_overflow)

    def _can_read_later(self) -> bool:
        """Optimizers that step in gradient hooks are many. Only keeping a NaN from each is worth a wait for each."""
        waits = self._host.device.type != "cpu" and step_hooks.inside_backward()
        return waits and not (self._drops or self._incidents.pending)

    def _is_compiled(self) -> bool:
        return is_compiled(self._readers.module)

    def _end_trace(self, trace: Trace) -> None:
        self._planner.can_trace = trace.error is None and "tracer" not in self._failures.failed
        if isinstance(trace.error, OverflowError):
            self._failures.notices.append(untraced(trace.error))
        elif trace.error is not None:
            self._failures.fail("tracer", trace.error)
        elif self._planner.can_trace:
            self._planner.traced(trace)

    def _end_round(self, task: Task) -> None:
        reader, timing, began = self._readers.rounds[task], self._planner.timings[task], time.process_time()
        with self._failures.undisturbed(), self._planner.allowance.spending():
            evidence = self._attempt(task, reader.take, self._planner.step)
            timing.seconds += time.process_time() - began
            if reader.wants_retry:
                self._planner.retry(task)
            if evidence is not None:
                self._deliver(evidence)
