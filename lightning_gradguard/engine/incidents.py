"""What cannot wait for the end of a window: a NaN on its way to the weights, and a run that is about to crash.

Only here is a step replayed, and only when its update or the whole run is lost anyway.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.engine.readers import Readers
from lightning_gradguard.engine.rescue import BufferBackup, drop_update
from lightning_gradguard.evidence import crashes
from lightning_gradguard.evidence.crashes import Crash
from lightning_gradguard.evidence.non_finite import DiscardedGradient, Fate, NonFiniteStep, NormHistory, bad_fields
from lightning_gradguard.evidence.numerics import NO_GRADIENT, Norms, gradient_norms
from lightning_gradguard.evidence.optimizers import Optimizers, tensors_of
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.tracing.nonfinite import find_birth, find_birth_before_exception
from lightning_gradguard.tracing.record import Trace

# Each step that is told of costs a replay, and a source of NaNs may strike on every other batch.
_FREE_REPLAYS = 5
_BATCHES_PER_REPLAY = 100
_MAX_KINDS = 50


class Incidents:
    """Turns each into evidence at once.

    Args:
        readers: The readers of the run.
        deliver: Takes the evidence, and whether the run ends before another window closes. Says whether ``ignore``
            drops all that the rules make of it.
        ignores: Whether it drops a NaN in these parameters or buffers. None if updates are dropped regardless.

    Attributes:
        pending: Whether the present step's gradients were not finite when they were read.
        lost_at: The step at which a NaN reached the weights, if they have not recovered.
        optimizers: As of the last window.
    """

    def __init__(
        self, readers: Readers, deliver: Callable[[object, bool], bool], ignores: Callable[[Sequence[str]], bool] | None
    ) -> None:
        self.pending = False
        self.lost_at: int | None = None
        self.optimizers: Optimizers | None = None
        self._readers, self._planner, self._deliver = readers, readers.planner, deliver
        self._backup = BufferBackup(readers.module) if readers.model.drops_non_finite_updates else None
        self._history = NormHistory()
        self._norms: Floats = np.zeros(0)
        self._told: set[Fate] = set()
        self._ignores, self._told_at, self._replays = ignores, 0, 0
        self._kinds: set[tuple[str, ...]] = set()
        self._unapplied, self._crashing_at = False, 0

    def begin_batch(self) -> None:
        """Needed only if updates are dropped."""
        if self._backup is not None and not self._planner.continues_step:
            self._backup.save(search=self._planner.closing)

    def note_reading(self, norms: Norms, data: Any, passes: int) -> None:
        readers, scale = self._readers, self._readers.gradients.loss_scale
        self._history.note(norms.total)
        if not math.isfinite(norms.total):
            self.pending, self._norms, self._unapplied = True, norms.each, scale is None
            if scale is not None and self._history.has_collapsed(scale):
                self._tell("collapsed scale", data, passes)
        elif norms.total > 0:
            self.lost_at = None
            if self._unapplied and len(self._norms) == len(norms.each):
                self._deliver(DiscardedGradient(self._reached), False)
            self._unapplied = False
        overlooked, parameters = readers.setup.overlooked, readers.table.parameters
        # DDP does not know of a parameter that was unfrozen after it wrapped the model.
        unused = overlooked is not None and crashes.are_unused(parameters, norms.each, overlooked)
        if unused and readers.host.reduction_is_unfinished() is not False:
            self._crash(crashes.UNUSED, parameters.select(norms.each == NO_GRADIENT), passes, None)

    def before_update(self, optimizer: Optimizer, data: Any, passes: int) -> bool:
        """See whether the module's own hooks, which run after ours, have dealt with a NaN. Says if there was one."""
        tensors, table, self._unapplied = tensors_of(optimizer), self._readers.table, False
        # A scaler tells a fused optimizer to skip the step by itself.
        if getattr(optimizer, "found_inf", None) is not None or np.isfinite(self._norms[table.indices(tensors)]).all():
            return False
        if np.isfinite(gradient_norms(tensors).each).all():
            self._deliver(DiscardedGradient(self._reached), False)
        elif self._rescue(data, passes):
            drop_update(optimizer)
        elif self.lost_at is None:
            self.lost_at = self._planner.step
            self._tell("applied", data, passes)
        return True

    def no_graph(self, passes: int, loss: Tensor | None) -> None:
        self._crashing_at = self._planner.batches
        self._crash(crashes.NO_GRAPH, self._readers.table.trainable(), passes, loss)

    def on_exception(self, exception: BaseException, data: Any, passes: int) -> None:
        if self._crashing_at == self._planner.batches:
            return
        # A direct `loss.backward()` passes no hook on its way to this error.
        if crashes.means_no_graph(exception):
            self.no_graph(passes, None)
        elif crashes.may_mean_nan(exception) and self.lost_at is None:
            self._tell("raised", data, passes)

    def end_batch(self, had_backward: bool) -> None:
        """Needed only if updates are dropped, or one is ``pending``."""
        # A step that meets a NaN may also return None.
        if self._backup is not None and (self.pending or not had_backward) and self.lost_at is None:
            self._backup.restore_spoiled(but=lambda name: self._is_ignored([name]))
        self.pending &= self._planner.accumulating

    @property
    def explain_validation(self) -> bool:
        """Whether the weights are lost, or the last step's NaN was told of and is likely to strike there too."""
        return self.lost_at is not None or ("dropped" in self._told and self._history.bad_in_a_row > 0)

    @property
    def _reached(self) -> list[str]:
        return self._readers.table.parameters.select(~np.isfinite(self._norms))

    def _is_ignored(self, names: Sequence[str]) -> bool:
        return self._ignores is not None and self._ignores(names)

    def _rescue(self, data: Any, passes: int) -> bool:
        """Put the buffers back if the update is to be dropped. A NaN that is ignored must take its course."""
        if self._backup is None or self.lost_at is not None or self._is_ignored(self._reached):
            return False
        undo = self._backup.restore_spoiled()
        ignored = self._tell("always dropped" if self._history.turns_endless else "dropped", data, passes)
        # Only the rank that bore it knows its line, with a comment that ignores it, and all must do the same.
        if ignored and self._ignores is not None and self._readers.model.world_size == 1:
            undo()
            return False
        return True

    def _crash(self, reason: str, missing: list[str], passes: int, loss: Tensor | None) -> None:
        if self._readers.wants(Crash):
            with self._readers.failures.undisturbed():
                self._deliver(Crash(reason, missing, next(self._traces(passes, False, loss), None)), True)

    def _may_be_news(self, fate: Fate, data: Any) -> bool:
        """While updates are dropped, the weights are intact, so a later NaN may have a source of its own."""
        batches, sharded = self._planner.batches, self._readers.setup.sharded
        if self._told & {"applied", "collapsed scale"} or (self._told_at == batches and fate != "raised"):
            return False
        if sharded:  # the ranks look for one birth together
            return fate not in self._told if fate == "always dropped" else not self._told
        if fate != "dropped":
            return True
        kind = (*self._reached, *bad_fields([data]))
        if kind not in self._kinds and len(self._kinds) < _MAX_KINDS:
            self._kinds.add(kind)
            return True
        if self._replays >= _FREE_REPLAYS + batches // _BATCHES_PER_REPLAY:
            return False
        self._replays += 1
        return True

    def _tell(self, fate: Fate, data: Any, passes: int) -> bool:
        """Says whether it was told of, and ignored."""
        readers = self._readers
        if not readers.wants(NonFiniteStep) or not self._may_be_news(fate, data):
            return False
        self._told_at = self._planner.batches
        with readers.failures.undisturbed():
            find = find_birth_before_exception if fate == "raised" else find_birth
            birth = next(filter(None, map(find, self._traces(passes, True, None))), None)
            if birth is None and fate == "raised":
                return False
            self._told.add(fate)
            reached = [] if fate == "raised" else self._reached
            fields = bad_fields([data, *readers.traces.batches]) if birth is None or birth.place == "batch" else []
            past = self._history.growth, self.optimizers, readers.gradients.loss_scale
            return self._deliver(NonFiniteStep(fate, reached, birth, fields, *past), fate == "raised")

    def _traces(self, passes: int, deep: bool, loss: Tensor | None) -> Iterator[Trace]:
        return self._readers.traces.now(self._readers.table, self._planner.step, max(passes, 1), deep, loss)
