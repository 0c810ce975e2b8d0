"""Gradients that pile up across optimizer steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.ledger import Ledger
from lightning_gradguard.checks.lines import Place, at
from lightning_gradguard.common.settings import positive_int
from lightning_gradguard.observe.observations import Run, Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.source.calls import calls_in

_CODE = "uncleared-gradient"
_PER_EPOCH = ("epoch_start", "epoch_end")
# A gradient is first looked into once it has been the same tensor at two steps.
_STEPS_TO_NOTICE = 2
_CLEAN_BATCHES = 50


class UnclearedGradients(Check):
    """Reports gradients that survive their optimizer's step into the next, under manual optimization.

    Accumulating over several batches before one step is not reported.

    Args:
        patience: How many optimizer steps a gradient must survive.

    Raises:
        ValueError: If ``patience`` is not a whole number of at least 1.

    Example::

        from lightning import Trainer
        from lightning_gradguard import UnclearedGradients

        trainer = Trainer(callbacks=[UnclearedGradients()])
    """

    codes = (_CODE,)

    def __init__(self, *, patience: int = 5) -> None:
        self.patience = positive_int("patience", patience)

    @override
    def start(self, run: Run) -> None:
        overridden = any("optimizer_zero_grad" in vars(kind) for kind in run.own_classes())
        self._applies = run.watches_leftovers = (run.manual or overridden) and not run.sharded
        self._reason = "the model is sharded" if run.sharded else "Lightning clears the gradients itself"
        self._ledger = Ledger()
        self._steps = 0

    @override
    def examine(self, window: Window) -> Iterator[Signal]:
        if window.survivals is None:
            return
        ledger = self._ledger
        ledger.align(window.parameters)
        self._steps += len(window.norms)
        # A gradient that is cleared once an epoch is still at fault in between.
        ledger["clean"] = (ledger["clean"] + window.spans.sum()) * (window.survivals == 0)
        recovered = ledger.flag("reported") & (ledger["clean"] >= _CLEAN_BATCHES)
        if recovered.any():
            ledger["reported"][recovered] = 0
            yield Recovery(_CODE, window.parameters.select(recovered))
        due = (window.survivals >= self.patience) & ~ledger.flag("reported")
        if due.any():
            ledger["reported"][due] = 1
            yield Symptom(
                code=_CODE,
                severity="warning",
                message="the gradient of {subjects} is not cleared between optimizer steps",
                subjects=window.parameters.select(due),
                notes=["each step applies the sum of all gradients since the last `zero_grad()`"],
                hint="call `optimizer.zero_grad()` once for every `optimizer.step()`",
                **_line(window),
            )

    @override
    def progress(self) -> tuple[int, int]:
        return self._steps, self.patience + _STEPS_TO_NOTICE

    @override
    def skipped(self) -> str:
        return "" if self._applies else self._reason

    @override
    def memory(self) -> dict[str, Any]:
        return {"ledger": self._ledger.memory(), "steps": self._steps}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._ledger.recall(memory["ledger"])
        self._steps = int(memory["steps"])


def _line(window: Window) -> Place:
    clearings = calls_in(type(window.run.module), "zero_grad")
    for clearing in (clearing for clearing in clearings if clearing.function.endswith(_PER_EPOCH)):
        return {"location": clearing, "label": "this runs less often than the optimizer steps"}
    return at(window.leftovers_used_at, "this step uses the gradients of earlier steps again")
