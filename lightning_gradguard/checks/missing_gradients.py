"""Parameters that are meant to learn but get no gradient, or a gradient of zero."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.excuses import cancelled_biases, idle_experts
from lightning_gradguard.checks.ledger import Ledger
from lightning_gradguard.observe.observations import FROZEN, NO_GRADIENT, Mask, Run, Window
from lightning_gradguard.settings import positive_int
from lightning_gradguard.signals import Recovery, Signal, Symptom


class MissingGradients(Check):
    """Reports parameters that an optimizer holds but whose gradient is None or all zero.

    Args:
        patience: For how many batches the gradient must be missing; twice as many if there once was one.

    Raises:
        ValueError: If ``patience`` is not a whole number of at least 1.

    Example::

        from lightning import Trainer
        from lightning_gradguard import MissingGradients

        trainer = Trainer(callbacks=[MissingGradients(patience=200)])
    """

    codes = ("no-gradient", "zero-gradient")

    def __init__(self, *, patience: int = 50) -> None:
        self.patience = positive_int("patience", patience)

    @override
    def start(self, run: Run) -> None:
        self._ledger = Ledger()
        self._batches = self._idle = 0

    @override
    def examine(self, window: Window) -> Iterator[Signal]:
        yield from self._without_backward(window)
        if not len(window.norms):
            return
        ledger, norms = self._ledger, window.norms
        ledger.align(window)
        self._batches += int(window.spans.sum())
        missing = ((norms == NO_GRADIENT) | (norms == 0)) & window.held
        flowing = ~(norms <= 0)
        ledger.extend_streak("missing", window, holds=missing, breaks=~missing)
        ledger["alive"] = ledger.flag("alive") | flowing.any(axis=0)
        ledger["gaps"] += window.spans @ missing
        recovered = ledger.flag("reported") & (flowing | (norms == FROZEN)).any(axis=0)
        if recovered.any():
            ledger["reported"][recovered] = 0
            yield from (Recovery(code, window.parameters.select(recovered)) for code in self.codes)
        due = (ledger["missing"] >= self.patience * (1 + ledger["alive"])) & ~ledger.flag("reported")
        if due.any():
            yield from self._judge(window, due)

    @override
    def progress(self) -> tuple[int, int]:
        return self._batches + self._idle, self.patience

    @override
    def memory(self) -> dict[str, Any]:
        return {"ledger": self._ledger.memory(), "batches": self._batches, "idle": self._idle}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._ledger.recall(memory["ledger"])
        self._batches, self._idle = int(memory["batches"]), int(memory["idle"])

    def _without_backward(self, window: Window) -> Iterator[Signal]:
        held = window.parameters.select(window.held)
        if len(window.norms):
            if self._idle >= self.patience:
                yield Recovery("no-gradient", held)
            self._idle = 0
            return
        self._idle += window.idle
        if held and self._idle >= self.patience * (4 if self._batches else 1):
            manual = window.run.manual
            yield Symptom(
                code="no-gradient",
                severity="warning",
                message=f"{{subjects}} {{gets|get}} no gradient: no backward pass has run for {self._idle} batches",
                subjects=held,
                hint="call `self.manual_backward(loss)`" if manual else "return the loss from `training_step`",
                notes=[] if manual else ["Lightning skips the backward pass when `training_step` returns None"],
                cause="no backward",
            )

    def _judge(self, window: Window, due: Mask) -> Iterator[Symptom]:
        ledger = self._ledger
        alive, flowing = ledger.flag("alive"), ledger["missing"] < self.patience
        intermittent = alive & (ledger["gaps"] >= 3)
        absent = window.norms[-1] == NO_GRADIENT
        due &= ~cancelled_biases(window.parameters, due & ~absent, flowing & alive)
        due &= ~idle_experts(window.parameters, due, intermittent & flowing, flowing & alive)
        fed = (window.norms > 0).any(axis=0)
        all_stale = fed.any() and window.still[fed].all()
        if (due & ~absent & alive).any() and not fed.any() and _has_converged(window):
            due &= absent
        ledger["reported"][due] = 1
        for onset in np.unique((ledger["missing_since"] * alive)[due]).astype(int).tolist():
            began = due & (ledger["missing_since"] * alive == onset)
            notes = [f"this began at step {onset}"] if onset else []
            if (began & absent).any():
                yield Symptom(
                    code="no-gradient",
                    severity="warning",
                    message="{subjects} {gets|get} no gradient",
                    subjects=window.parameters.select(began & absent),
                    notes=notes,
                    hint="look for a layer that is never called, a result that is dropped, a `detach` or a `no_grad`",
                )
            if (began & ~absent).any():
                yield Symptom(
                    code="zero-gradient",
                    severity="warning",
                    message="the gradient of {subjects} is exactly zero",
                    subjects=window.parameters.select(began & ~absent),
                    notes=notes,
                    hint="look for a dead ReLU, a saturated clamp, rounding, or a product with zero",
                    follows=("stale-weights",) if all_stale else (),
                )


def _has_converged(window: Window) -> bool:
    """A margin loss that every sample satisfies is zero, and so are its gradients."""
    return len(window.losses) > 0 and bool((np.abs(window.losses) < 1e-6).all())
