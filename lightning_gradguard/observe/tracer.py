"""Decides which batches are traced, and hands their traces to the checks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gradguard.observe.observations import Batch, Run
from lightning_gradguard.observe.parameters import Parameters
from lightning_gradguard.observe.readings import Readings
from lightning_gradguard.observe.replay import Beginning, replay
from lightning_gradguard.observe.schedule import Schedule
from lightning_gradguard.signals import Symptom, failure, untraced
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.operations import tensors_of_batch
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.recorder import Recorder

_MAX_KEPT_BYTES = 64 * 2**20


class Tracer:
    """Serves the requests that checks leave on the run.

    Attributes:
        complaints: Why tracing has been switched off, until someone takes it.
    """

    def __init__(self, trainer: Trainer, run: Run, schedule: Schedule, readings: Readings) -> None:
        self._schedule, self._readings = schedule, readings
        self.complaints: list[Symptom] = []
        self._trainer, self._run = trainer, run
        self._recorder: Recorder | None = None
        self._beginnings: list[Beginning] = []
        self._device = trainer.strategy.root_device
        self._installed = ExitStack()
        self._finished: list[Trace] = []

    def begin_batch(self, batch: Batch, index: int) -> None:
        run = self._run
        if not run.can_trace:
            return
        if run.can_replay:
            # Under accumulation the fault may lie in an earlier batch, but not at any price in memory.
            if self._beginnings and len(self._beginnings) * _bytes_in(batch.data) > _MAX_KEPT_BYTES:
                del self._beginnings[0]
            if self._beginnings:
                batch.earlier = [beginning.data for beginning in self._beginnings]
            # On a step that is not read, only a crash can call for a replay, and that needs no random numbers.
            self._beginnings.append(
                Beginning.of(batch.data, index, self._device if self._schedule.step_is_read else None)
            )
        request = run.trace_request
        if request is None:
            return
        request.batches -= 1
        run.trace_request = request if request.batches > 0 else None
        if request.confirmed:
            batch.eager()
        elif run.compiled:
            return
        self._recorder = self._new_recorder(batch.data, request.deep)
        batch.cleanup.callback(self._end_trace)
        self._installed.enter_context(recording(self._recorder))

    def after_backward(self) -> None:
        """Only a deep trace has a use for the optimizer's operations, which are most of a step's."""
        if self._recorder is not None and not self._recorder.trace.deep and not self._run.manual:
            self._installed.close()

    def end_step(self) -> None:
        self._beginnings.clear()

    def traces_now(self, passes: int, deep: bool, loss: Tensor | None) -> Iterator[Trace]:
        """Traces of the step's batches, the latest first: the one under way if it will do, or else replays.

        Args:
            passes: How many backward passes the batch has begun.
            deep: Whether magnitudes are needed.
            loss: A loss whose backward pass is about to fail.
        """
        beginnings, live = list(self._beginnings), self._recorder
        if live is not None and live.trace.error is None and (live.trace.deep or not deep):
            if loss is not None:
                live.note_loss(loss)
            del beginnings[-1:]
            yield live.trace
        for beginning in reversed(beginnings):
            self._end_trace()  # two tracers at once would hide operations from each other
            recorder = self._new_recorder(beginning.data, deep)
            replay(self._trainer, beginning, recorder, passes)
            if recorder.trace.error is None:
                yield recorder.trace

    def take(self) -> list[Trace]:
        finished, self._finished = self._finished, []
        return finished

    def _new_recorder(self, data: Any, deep: bool) -> Recorder:
        parameters = self._readings.parameters
        # The table may be some steps old, and layers may have been replaced since.
        current = Parameters(self._run.module, dict(zip(parameters.names, parameters.tensors, strict=True)))
        named = dict(zip(reversed(current.names), reversed(current.tensors), strict=True))
        return Recorder(self._run.module, dict(reversed(named.items())), data, self._schedule.step, deep)

    def _end_trace(self) -> None:
        self._installed.close()
        recorder, self._recorder = self._recorder, None
        if recorder is not None and recorder.trace.error is not None:
            error, self._run.can_trace = recorder.trace.error, False
            self.complaints.append(untraced(error) if isinstance(error, OverflowError) else failure("tracer", error))
        elif recorder is not None:
            self._finished.append(recorder.trace)


def _bytes_in(data: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_of_batch(data)) or _MAX_KEPT_BYTES
