"""Traces of steps, which are taken only to settle a suspicion or to explain the end of a run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.parameters import ParameterTable
from lightning_gradguard.evidence.stand_in_weights import can_stand_alone, standing_alone
from lightning_gradguard.probing.randomness import device_state
from lightning_gradguard.tracing.eager import eager
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.operations import tensors_of_batch
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.recorder import Recorder

_MAX_KEPT_BYTES = 64 * 2**20


@record
class Suspicion:
    """What a rule yields to have a step traced. However long it goes on yielding an equal one, that happens once.

    Attributes:
        about: Tells it from the rule's other suspicions.
        deep: Measure the magnitudes of values and gradients too.
        batches: How many batches it takes.
        after: The first step that can settle it.
        certain: There is a fault, so compiled code may run eagerly. Otherwise a compiled model is not traced.
    """

    about: Hashable = None
    deep: bool = False
    batches: int = 1
    after: int = 0
    certain: bool = False


@record
class Traces:
    """What has come of one rule's suspicions. A trace is kept for as long as its suspicion is yielded.

    Attributes:
        answers: The traces of each suspicion that has had its turn, as far as they hold a backward pass.
        possible: Whether any more steps can be traced.
        compiled: Whether compiled code runs in a step.
        only: Under ``explain``, the deep trace of the one pass that there is. It answers every suspicion.
    """

    answers: Mapping[Suspicion, Sequence[Trace]] = field(default_factory=dict)
    possible: bool = False
    compiled: bool = False
    only: Trace | None = None

    def of(self, suspicion: Suspicion) -> Trace | None:
        return next(iter(self.answers.get(suspicion, ())), self.only)

    def awaited(self, suspicion: Suspicion) -> bool:
        """Whether its trace is yet to come."""
        return self.possible and (suspicion.certain or not self.compiled) and suspicion not in self.answers


class Beginning(NamedTuple):
    """A batch, its place in the epoch, and the state of torch's generators before it."""

    data: Any
    place: int
    cpu_generator: Tensor | None
    device_generator: Tensor | None


Replay = Callable[[Beginning, Recorder, int], None]
"""Runs a batch's step again under a recorder, up to the end of so many backward passes."""


class TraceReader:
    """Records a live batch, or replays those of the present step.

    Args:
        module: The model.
        replay: None if that is not allowed.
        device: Where the model trains.
        true_shapes: If the model is sharded, gives the shapes of the parameters that are stored as flat pieces.
        knows_batch: Whether a step has no other data than its batch.

    Attributes:
        recorder: That of the present batch, if it is traced.
    """

    def __init__(
        self,
        module: nn.Module,
        replay: Replay | None,
        device: torch.device,
        true_shapes: Callable[[], Mapping[int, Sequence[int]]] | None = None,
        knows_batch: bool = True,
    ) -> None:
        self._knows_batch = knows_batch
        self._module, self._replay, self._device, self._true_shapes = module, replay, device, true_shapes
        self._beginnings: list[Beginning] = []
        self.recorder: Recorder | None = None
        self._installed = ExitStack()

    @property
    def batches(self) -> list[Any]:
        """Those of the present step, as far as they are kept."""
        return [beginning.data for beginning in self._beginnings]

    def keep_batch(self, data: Any, index: int, continues_step: bool, with_generators: bool) -> None:
        if self._replay is None:
            return
        # Under accumulation the fault may lie in an earlier batch, but not at any price in memory.
        if not continues_step:
            self._beginnings.clear()
        elif len(self._beginnings) * _bytes_in(data) > _MAX_KEPT_BYTES:
            del self._beginnings[0]
        # A step may pop items from its batch.
        if type(data) in (list, dict):
            data = data.copy()
        elif type(data) is not tuple and isinstance(data, Mapping):
            data = copy.copy(data)
        cpu = torch.default_generator.get_state() if with_generators else None
        self._beginnings.append(Beginning(data, index, cpu, device_state(self._device) if with_generators else None))

    def forget_batches(self) -> None:
        self._beginnings.clear()

    def begin(self, table: ParameterTable, data: Any, step: int, request: Suspicion, cleanup: ExitStack) -> None:
        if request.certain:
            cleanup.enter_context(eager())
        self.recorder = self._new_recorder(table, data, step, request.deep)
        cleanup.callback(self._installed.close)
        self._installed.enter_context(recording(self.recorder))

    def after_last_backward(self) -> None:
        """Only a deep trace has a use for the optimizer's operations, which are most of a step's."""
        if self.recorder is not None and not self.recorder.trace.deep:
            self._installed.close()

    def take(self) -> Trace:
        """The trace of the traced batch that has ended."""
        live, self.recorder = self.recorder, None
        assert live is not None
        return live.trace

    def now(self, table: ParameterTable, step: int, passes: int, deep: bool, loss: Tensor | None) -> Iterator[Trace]:
        """Traces of the step's batches, the latest first: the one under way if it will do, or else replays.

        Args:
            table: The parameters.
            step: The step.
            passes: How many backward passes the batch has begun.
            deep: Whether magnitudes are needed.
            loss: A loss whose backward pass is about to fail.
        """
        beginnings, live = list(self._beginnings), self.recorder
        if live is not None and live.trace.error is None and (live.trace.deep or not deep):
            if loss is not None:
                live.note_loss(loss)
            live.read_magnitudes()
            del beginnings[-1:]
            yield live.trace
        # With weights that stand in for sharded ones, a replay can show a cut, but no magnitude.
        shapes = self._true_shapes and self._true_shapes()
        if shapes is not None and (deep or not can_stand_alone(self._module)):
            return
        for beginning in reversed(beginnings):
            assert self._replay is not None
            self._installed.close()  # two tracers at once would hide operations from each other
            with nullcontext() if shapes is None else standing_alone(self._module, shapes):
                recorder = self._new_recorder(table, beginning.data, step, deep)
                self._replay(beginning, recorder, passes)
            trace = recorder.trace
            # Other values may have led the step another way, to a loss that has a graph.
            if trace.error is None and (shapes is None or (trace.passes and not trace.passes[-1].loss.real)):
                yield trace

    def _new_recorder(self, table: ParameterTable, data: Any, step: int, deep: bool) -> Recorder:
        data = data if self._knows_batch else None
        # The table may be some steps old, and layers may have been replaced since.
        return Recorder(self._module, ParameterTable(self._module, table.named()).named(), data, step, deep)


def _bytes_in(data: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_of_batch(data)) or _MAX_KEPT_BYTES
