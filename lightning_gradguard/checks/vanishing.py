"""The rule for vanishing gradients."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_gradguard.checks.excuses import matrices
from lightning_gradguard.checks.ledger import Ledger
from lightning_gradguard.checks.lines import Place, at
from lightning_gradguard.common import names
from lightning_gradguard.observe.observations import Mask, Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.source.calls import calls_in
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.scale import Shrinkage, shrinkage, upstream_of

VANISHING = "vanishing-gradient"
_TINY = 1e-5
_RECOVERED = 1e-3
_SLOW = 1e-3
_PROGRESS = 0.95
_FEWEST_DIGITS = 2.0
_MAX_WALKS = 8
_RETRY_AFTER = 1000


class Vanishing:
    """Judges weight matrices whose gradient is tiny beside the largest, by what the optimizer makes of it."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._ledger = Ledger()
        self._first_loss: float | None = None
        self._trace: Trace | None = None

    def examine(self, window: Window) -> Iterator[Signal]:
        ledger, sizes = self._ledger, window.relative_sizes
        ledger.align(window.parameters)
        if self._first_loss is None and len(window.losses) >= 5:
            self._first_loss = float(window.losses.mean())
        tiny = (sizes < _TINY) & (sizes > 0) & window.held
        ledger.extend_streak("tiny", window, holds=tiny, breaks=sizes >= _TINY)
        ledger["once_real"] = ledger.flag("once_real") | (sizes > _RECOVERED).any(axis=0)
        recovered = ledger.flag("reported") & (sizes > _RECOVERED).all(axis=0)
        if recovered.any():
            ledger["reported"][recovered] = 0
            yield Recovery(VANISHING, window.parameters.select(recovered))
        ledger["next_look"][~ledger.flag("tiny")] = 0
        suspects = (ledger["tiny"] >= np.maximum(self._patience / 2, ledger["next_look"])) & ~ledger.flag("reported")
        if suspects.any() and (suspects := suspects & matrices(window.parameters)).any():
            yield from self._judge(window, suspects)
        else:
            self._trace = None

    def memory(self) -> dict[str, Any]:
        return {"ledger": self._ledger.memory(), "first_loss": self._first_loss}

    def recall(self, memory: dict[str, Any]) -> None:
        self._ledger.recall(memory["ledger"])
        self._first_loss = None if memory["first_loss"] is None else float(memory["first_loss"])

    def _judge(self, window: Window, suspects: Mask) -> Iterator[Symptom]:
        ledger, run = self._ledger, window.run
        slow = suspects & _is_slow(window)
        learning = self._first_loss is not None and bool(len(window.losses))
        learning = learning and window.losses.mean() < _PROGRESS * (self._first_loss or 0)
        warming_up = any(
            rate.rising and rate.since >= window.step - 1 for o in window.optimizers for _, rate in o.groups
        )
        if (learning and not slow.any()) or warming_up:
            return
        self._trace = next((trace for trace in window.traces if trace.deep and trace.passes), self._trace)
        traceable = run.can_trace and not run.compiled
        if self._trace is None and traceable and not window.final:
            run.request_trace(deep=True)
        due = suspects & (ledger["tiny"] >= self._patience)
        if not due.any() or (self._trace is None and traceable and not window.final):
            return
        ledger["next_look"][due] = ledger["tiny"][due] + _RETRY_AFTER
        found = self._shrinkage(window, due, slow)
        if found is None:
            # Without a trace, only the shape of the fault can tell: it reaches from the first layer on.
            first = np.flatnonzero(window.held & matrices(window.parameters))[:2]
            if self._trace is not None or not (slow & due)[first].all():
                return
        guilty = due & (slow if learning or found is None or not found.gradual else True)
        ledger["reported"][guilty] = 1
        yield self._symptom(window, guilty, found)

    def _shrinkage(self, window: Window, due: Mask, slow: Mask) -> Shrinkage | None:
        trace = self._trace
        if trace is None:
            return None
        smallest_first = sorted(np.flatnonzero(due), key=lambda index: window.relative_sizes[-1, index])
        healthy = trace.mask(window.parameters.select(window.relative_sizes[-1] > _RECOVERED))
        for index in smallest_first[:_MAX_WALKS]:
            bit = trace.mask([window.parameters.names[index]])
            # The gradient gets past this layer another way, and the optimizer makes up for the layer's own.
            if not slow[index] and upstream_of(trace, bit) & healthy:
                continue
            found = shrinkage(trace, bit)
            if found is None or found.digits < _FEWEST_DIGITS:
                continue
            # Attention starts out nearly uniform, and a layer that once learned may simply be done.
            sudden = slow[index] and not self._ledger["once_real"][index] and not _is_attention(found)
            if (found.gradual and found.count >= 3) or (sudden and not found.gradual):
                return found
        return None

    def _symptom(self, window: Window, guilty: Mask, found: Shrinkage | None) -> Symptom:
        parameters, sizes = window.parameters, np.nan_to_num(window.relative_sizes[-1])
        layers = {names.parent(name) for name in parameters.select(guilty)}
        subjects = [
            name
            for name, size in zip(parameters.names, sizes, strict=True)
            if names.parent(name) in layers and size < _RECOVERED
        ]
        self._ledger["reported"][np.isin(parameters.names, subjects)] = 1
        weakest = parameters.names[min(np.flatnonzero(guilty), key=lambda index: sizes[index])]
        strongest = parameters.names[int(np.argmax(sizes * window.held))]
        notes = [f"from `{strongest}` to `{weakest}` it shrinks to {sizes[guilty].min():.0e} of its size"]
        return Symptom(
            code=VANISHING,
            severity="warning",
            message="the gradient of {subjects} is vanishingly small",
            subjects=subjects,
            notes=notes,
            hint="add residual connections or normalisation, use ReLU-like activations, or check the initial scale",
            follows=("zero-gradient",),
            **(_line(window, found) if found else {}),
        )


def _is_slow(window: Window) -> Mask:
    """The update is tiny beside that of other layers too, or it is only weight decay."""
    ratios = np.nan_to_num(window.update_ratios)
    others = ratios[(window.relative_sizes[-1] > _RECOVERED) & matrices(window.parameters)]
    usual = float(np.median(others)) if len(others) else float(ratios.max(initial=0))
    slow: Mask = ~np.isnan(window.update_ratios) & ((ratios < _SLOW * usual) | window.decaying)
    return slow


def _is_attention(found: Shrinkage) -> bool:
    return any(word in found.value.name for word in ("attention", "softmax", "matmul", "bmm", "einsum"))


def _line(window: Window, found: Shrinkage) -> Place:
    """Where the guilty layers are built, if they are modules of one of torch's classes; or else where they run."""
    many = (
        f"{found.count} `{found.value.name}` operations shrink" if found.count > 1 else f"`{found.value.name}` shrinks"
    )
    label = f"{many} the gradient by a factor of 1e{found.digits:.0f}"
    modules, name = window.run.modules(), found.value.site.module
    if name and name in modules and found.value.site.callee.endswith("call_impl"):
        for owner, _ in reversed(names.owners(name)):
            built = calls_in(type(modules.get(owner)), type(modules[name]).__name__)
            if len(built) == 1:
                return {"location": built[0], "label": label}
    return at(found.value.site.stack, label)
