"""Decides which batches are traced, and hands their traces to the checks."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gradguard.observe.observations import Batch, Run
from lightning_gradguard.observe.parameters import Parameters
from lightning_gradguard.observe.replay import Beginning, replay
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.recorder import Recorder


class Tracer:
    """Serves the requests that checks leave on the run.

    Attributes:
        error: Why tracing has been switched off, until someone has reported it.
    """

    def __init__(self, trainer: Trainer, run: Run) -> None:
        self.error: Exception | None = None
        self._trainer, self._run = trainer, run
        self._recorder: Recorder | None = None
        self._beginning: Beginning | None = None
        self._finished: list[Trace] = []

    def begin_batch(self, batch: Batch, index: int, parameters: Parameters) -> None:
        run = self._run
        if not run.can_trace:
            return
        if run.can_replay:
            self._beginning = Beginning.of(batch.data, index, self._trainer.strategy.root_device)
            batch.cleanup.callback(setattr, self, "_beginning", None)
        request = run.trace_request
        if request is None:
            return
        request.batches -= 1
        run.trace_request = request if request.batches > 0 else None
        if request.confirmed:
            batch.eager()
        elif run.compiled:
            return
        self._recorder = self._new_recorder(batch.data, batch.step, parameters, request.deep)
        batch.cleanup.callback(self._end_trace)
        batch.cleanup.enter_context(recording(self._recorder))

    def trace_now(
        self, step: int, parameters: Parameters, passes: int, deep: bool, loss: Tensor | None
    ) -> Trace | None:
        """A trace of the present batch: the one under way if it will do, or else a replay.

        Args:
            step: The step.
            parameters: The parameters.
            passes: How many backward passes the batch has begun.
            deep: Whether magnitudes are needed.
            loss: A loss whose backward pass is about to fail.
        """
        recorder = self._recorder
        if recorder is not None and (recorder.trace.deep or not deep):
            if loss is not None:
                recorder.note_loss(loss)
        elif self._beginning is not None:
            recorder = self._new_recorder(self._beginning.data, step, parameters, deep)
            replay(self._trainer, self._beginning, recorder, passes)
        else:
            return None
        return recorder.trace if recorder.trace.error is None else None

    def take(self) -> list[Trace]:
        finished, self._finished = self._finished, []
        return finished

    def _new_recorder(self, data: Any, step: int, parameters: Parameters, deep: bool) -> Recorder:
        # The table may be some steps old, and layers may have been replaced since.
        current = Parameters(self._run.module, dict(zip(parameters.names, parameters.tensors, strict=True)))
        named = dict(zip(reversed(current.names), reversed(current.tensors), strict=True))
        return Recorder(self._run.module, dict(reversed(named.items())), data, step, deep)

    def _end_trace(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None and recorder.trace.error is not None:
            self.error, self._run.can_trace = recorder.trace.error, False
        elif recorder is not None:
            self._finished.append(recorder.trace)
