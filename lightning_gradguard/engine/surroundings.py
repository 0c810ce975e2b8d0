"""Calls the readers of all that happens around the training step: batches, hooks, validations and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from lightning_gradguard.common.devices import is_capturing
from lightning_gradguard.engine.readers import Readers
from lightning_gradguard.evidence.checkpoints import CheckpointReader, Contents, Restored, Saved, compare_restored
from lightning_gradguard.evidence.evaluation_noise import Evaluated, HookCalls, HookReader, NoiseReader
from lightning_gradguard.evidence.inputs import InputReader, InputStatistics
from lightning_gradguard.evidence.optimizers import tensors_of
from lightning_gradguard.evidence.validation import Validation, ValidationReader
from lightning_gradguard.source.modes import hooks_that_evaluate

# Watching a hook slows all Python code meanwhile, the loader's too.
_WATCHED_EPOCHS, _WATCHED_BATCHES = 3, 500
_FIRST_BATCHES, _ROUND = 2, 50


class Surroundings:
    """A reader that no rule needs is None.

    Args:
        readers: Those of the training step.
        deliver: Takes evidence that is judged at once.

    Attributes:
        awaits_step: Whether ``after_step`` has anything to do in this batch.
    """

    def __init__(self, readers: Readers, deliver: Callable[[object], object]) -> None:
        self._readers, self._deliver, self._attempt = readers, deliver, readers.failures.attempt
        self._host, self._planner, wants, module = readers.host, readers.planner, readers.wants, readers.module
        self._validation = ValidationReader() if wants(Validation) else None
        self._noise = NoiseReader(module, self._host.device) if wants(Evaluated) else None
        self._inputs = InputReader(module) if wants(InputStatistics) and readers.setup.validates else None
        kinds = [type(module), *readers.model.callbacks]
        self._hook_names = (self._attempt("hooks", hooks_that_evaluate, kinds) if wants(HookCalls) else None) or set()
        self._hooks = HookReader(module) if self._hook_names else None
        if wants(Saved):
            readers.checkpoints = self._attempt("checkpoints", CheckpointReader, module)
        self._epochs = 0
        self._hooks_are_due = self.awaits_step = False

    def begin_batch(self, data: Any, index: int, last: bool) -> None:
        readers, planner = self._readers, self._planner
        if readers.checkpoints is not None and readers.checkpoints.unexamined is not None:
            self.examine_checkpoint()
        if self._hooks is not None:
            self.examine_hooks()
            self._epochs += last
            # Such hooks run on every batch, or on multiples of a round number.
            is_round = any(not count % _ROUND for count in (planner.step, planner.step + 1, index + 1))
            chosen = planner.batches <= _FIRST_BATCHES or (is_round and planner.batches <= _WATCHED_BATCHES)
            of_batches = chosen and any("batch" in name for name in self._hook_names)
            self._hooks_are_due = of_batches or (last and self._epochs <= _WATCHED_EPOCHS)
        if planner.reads_batch and readers.batches is not None and not is_capturing():
            self._attempt("batches", readers.batches.read, data, planner.step, index)
        if planner.reads_graph and self._inputs is not None:
            self._attempt("inputs", self._inputs.begin_training_batch)
        self.awaits_step = self._hooks_are_due or planner.reads_graph

    def after_step(self) -> None:
        """From here until the next batch, only hooks call the model."""
        if self._inputs is not None:
            self._inputs.release()
        if self._hooks_are_due and self._hooks is not None:
            self._attempt("hooks", self._hooks.watch)

    def begin_validation(self) -> None:
        self.release()
        if self._validation is not None:
            self._attempt("validation", self._validation.begin, self._host.last_computed())

    def begin_validation_batch(self, data: Any, index: int, loader: int) -> None:
        if self._noise is not None:
            self._attempt("noise", self._noise.begin_batch, data, self._planner.can_trace)
        if self._inputs is not None and not loader:
            self._attempt("inputs", self._inputs.begin_validation_batch, index)

    def end_validation_batch(self, outputs: Any) -> None:
        self.release()
        if self._noise is not None:
            self._attempt("noise", self._noise.end_batch)
        if self._validation is not None:
            self._attempt("validation", self._validation.note_batch, outputs)

    def end_validation(self, judged: bool) -> None:
        known = self._host.last_computed(), self._host.monitored(), self._readers.module
        records = [
            self._validation and self._attempt("validation", self._validation.take, *known),
            self._noise and self._attempt("noise", self._noise.take),
            self._inputs and self._attempt("inputs", self._inputs.take),
        ]
        for record in filter(None, records) if judged else ():
            self._deliver(record)
        self.after_step()

    def note_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        if self._readers.checkpoints is not None:
            self._readers.checkpoints.unexamined = checkpoint

    def examine_checkpoint(self) -> None:
        reader = self._readers.checkpoints
        if reader is not None and reader.unexamined is not None:
            if saved := self._attempt("checkpoints", reader.examine, self._readers.table):
                self._deliver(saved)
            reader.unexamined = None

    def examine_hooks(self) -> None:
        if self._hooks is not None and (calls := self._attempt("hooks", self._hooks.take)):
            self._deliver(calls)

    def examine_resume(self, contents: Contents) -> None:
        table = self._readers.table
        held = (index for optimizer in self._host.optimizers() for index in table.indices(tensors_of(optimizer)))
        trained = {table.names[index]: table.tensors[index] for index in held if table.tensors[index].requires_grad}
        exact = all(type(optimizer).__module__.startswith("torch.") for optimizer in self._host.optimizers())
        restored = self._attempt("checkpoints", compare_restored, contents, trained, exact)
        if restored is not None and self._readers.wants(Restored):
            self._deliver(restored)

    def release(self) -> None:
        for reader in (self._noise, self._inputs, self._hooks):
            if reader is not None:
                reader.release()
