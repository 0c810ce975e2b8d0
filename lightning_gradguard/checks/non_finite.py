"""The first NaN or Inf on its way to the weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

import numpy as np
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.births import CODE, account_of, divergence, symptom_of
from lightning_gradguard.common.names import clean
from lightning_gradguard.common.settings import flag
from lightning_gradguard.observe.observations import Backward, Incident, Run, Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.tracing.nonfinite import find_birth, find_birth_before_exception

_HISTORY = 100
_GROWTH = 1e3
_SKIPS_IN_A_ROW = 10
_COLLAPSED_SCALE = 2.0**-10
_BAD_LOSSES_IN_A_ROW = 25


class NonFinite(Check):
    """Catches the first NaN or Inf before it reaches the weights, and names where it was born.

    To find the line, the batch is run once more under the tracer. A loss scaler's ordinary overflow is no finding, and
    a NaN that your own code discards is ``info``.

    Args:
        skip_step: Drop such an update, put back the buffers that the NaN reached, and go on. The finding is then a
            warning. ``action="stop"`` and ``action="raise"`` protect the model in the same way.

    Raises:
        ValueError: If ``skip_step`` is not a bool.

    Example::

        from lightning_gradguard import GradGuard, NonFinite

        guard = GradGuard(non_finite=NonFinite(skip_step=True))
    """

    codes = (CODE,)

    def __init__(self, *, skip_step: bool = False) -> None:
        self.skip_step = flag("skip_step", skip_step)

    @override
    def start(self, run: Run) -> None:
        run.drops_non_finite_updates = self.skip_step or run.ends_on(CODE)
        self._norms: list[float] = []
        self._explained = self._endless = False
        self._readings = self._skips = self._bad_losses = 0

    @override
    def after_backward(self, backward: Backward) -> Iterable[Signal]:
        self._readings += 1
        if backward.finite:
            self._skips = 0
            if len(self._norms) < _HISTORY:
                self._norms.append(backward.total_norm)
            return ()
        self._skips += 1
        scale = backward.loss_scale
        if scale is None or self._explained:
            return ()
        self._explained = scale < _COLLAPSED_SCALE or (scale < 1 and self._skips >= _SKIPS_IN_A_ROW)
        return [_collapsed_scale(backward, scale)] if self._explained else ()

    @override
    def on_incident(self, incident: Incident) -> Iterator[Signal]:
        subjects = incident.parameters.select(~np.isfinite(incident.norms))
        if incident.kind == "discarded":
            message = "a NaN or Inf reached the gradient of {subjects}, and was discarded before the update"
            yield Symptom(code=CODE, severity="info", message=message, subjects=subjects, cause="discarded")
            return
        endless = self.skip_step and self._skips == _SKIPS_IN_A_ROW and not self._endless
        if self._explained and not endless:
            return
        self._endless |= endless
        find = find_birth_before_exception if incident.kind == "exception" else find_birth
        birth = next(filter(None, map(find, incident.traces(True))), None)
        if birth is None and incident.kind == "exception":
            return
        self._explained = True
        account = account_of(birth, incident.batch, incident.window)
        growth = self._growth(incident.last_norm)
        if incident.window is not None and growth >= _GROWTH and account.may_be_divergence:
            account = divergence(account, growth, incident.window)
        if incident.kind == "exception":
            yield symptom_of(account, "error", f"{account.what} made the step raise", [])
        elif endless:
            yield symptom_of(
                account, "error", f"{account.what} reaches {{subjects}}, so every update is dropped", subjects
            )
        elif self.skip_step and not (birth is not None and birth.place == "weights"):
            message = f"{account.what} reached the gradient of {{subjects}}; such updates are dropped"
            yield symptom_of(account, "warning", message, subjects)
        else:
            outcome = "the update is dropped" if incident.dropped else "the weights are lost with this update"
            yield symptom_of(
                account, "error", f"{account.what} reached the gradient of {{subjects}}; {outcome}", subjects
            )

    @override
    def sleeps_until(self) -> float:
        return 0 if self._skips or len(self._norms) < _HISTORY else math.inf

    @override
    def examine(self, window: Window) -> Iterator[Signal]:
        finite = np.isfinite(window.losses)
        if (window.idle or not finite.all() or not np.isfinite(window.norms).all()) and not window.run.sharded:
            yield from _spoiled_buffers(window)
        if not len(finite) or window.run.monitor is not None or not np.isfinite(window.norms).all():
            return
        if finite.any():
            if not finite.all():
                message = "the loss is NaN or Inf on some batches, though no gradient is"
                hint = "look for a mean over nothing, as when every label of a batch is ignored"
                yield Symptom(code=CODE, severity="info", message=message, hint=hint, cause="loss only")
            if self._bad_losses >= _BAD_LOSSES_IN_A_ROW and not self._explained:
                yield Recovery(CODE)
            self._bad_losses = 0
            return
        if not self._bad_losses:
            window.run.request_trace(deep=True)
        self._bad_losses += len(finite)
        births = [find_birth(trace) for trace in window.traces if trace.deep]
        if self._bad_losses >= _BAD_LOSSES_IN_A_ROW and (births or not window.run.can_trace or window.run.compiled):
            account = account_of(next(filter(None, births), None), None)
            yield symptom_of(account, "warning", f"{account.what} reaches the loss on every batch, but no gradient", [])
        elif self._bad_losses < 2 * _BAD_LOSSES_IN_A_ROW:
            window.run.request_trace(deep=True)

    @override
    def progress(self) -> tuple[int, int]:
        return self._readings, 1

    @override
    def memory(self) -> dict[str, Any]:
        return {"norms": list(self._norms), "readings": self._readings}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._norms, self._readings = [float(norm) for norm in memory["norms"]], int(memory["readings"])

    def _growth(self, norm: float) -> float:
        """How much a norm exceeds those of the first half of the run's early steps."""
        usual = median(self._norms[: max(1, min(len(self._norms), _HISTORY) // 2)]) if self._norms else math.inf
        return norm / usual if 0 < usual < math.inf else 0.0


def _collapsed_scale(backward: Backward, scale: float) -> Symptom:
    births = (find_birth(trace) for trace in backward.traces(True))
    account = account_of(next(filter(None, births), None), backward.batch)
    message = f"the loss scale has collapsed to {scale:.3g}: {account.what} keeps reaching {{subjects}}"
    return symptom_of(account, "error", message, backward.parameters.select(~np.isfinite(backward.norms)))


def _spoiled_buffers(window: Window) -> Iterator[Symptom]:
    """Skipping the update does not undo what the forward pass has put into running statistics."""
    buffers = [(name, buffer) for name, buffer in window.run.module.named_buffers() if not is_lazy(buffer)]
    spoiled = [clean(name) for name, buffer in buffers if not buffer.is_sparse and bool(buffer.isnan().any())]
    if spoiled:
        yield Symptom(
            code=CODE,
            severity="warning",
            message="a NaN from a skipped batch has stayed in {subjects}",
            subjects=spoiled,
            notes=["training does not use running statistics, but evaluation and the checkpoint do"],
            hint="leave such batches out before the forward pass, or use `NonFinite(skip_step=True)`",
            cause="buffers",
        )
