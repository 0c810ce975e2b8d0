"""The rule for exploding gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

import numpy as np

from lightning_gradguard.checks.lines import Lines, at
from lightning_gradguard.observe.observations import Backward, Floats, Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.tracing.scale import first_large_input

EXPLODING = "exploding-gradient"
_EARLY = 20
_GROWTH = 1e3
_LARGE = 1e5
_HUGE = 1e8
_LARGE_INPUT = 1e3
_LAYER_SPREAD = 1e4
_WILD_UPDATE = 0.5
_STEPS = 3
_CALM_STEPS = 50


@dataclass
class _State:
    early: list[float] = field(default_factory=list)
    high: int = 0
    calm: int = 0
    reported: bool = False


class Explosions:
    """Judges the norm of the whole gradient as the optimizer gets it: unscaled, and after any clipping.

    Attributes:
        limit: The norm above which it takes a closer look.
    """

    def __init__(self) -> None:
        self._state = _State()
        self.limit = _LARGE
        self._inspected = self._traced = self._cleared = False

    def notice(self, backward: Backward) -> None:
        if self.limit < backward.total_norm < math.inf and not self._inspected:
            self._inspected = backward.batch.run.inspects_next_update = True

    def examine(self, window: Window) -> Iterator[Signal]:
        state, self._inspected = self._state, False
        norms = np.where(window.held, np.maximum(window.norms, 0), 0)
        totals = _total(norms)
        worst = None
        for row, total in enumerate(totals.tolist()):
            if not math.isfinite(total):
                continue
            high = total > self.limit
            state.high, state.calm = (state.high + 1, 0) if high else (0, state.calm + 1)
            worst = row if state.high >= _STEPS else worst
            if len(state.early) < _EARLY and (not high or not state.early):
                state.early.append(total)
                self._set_limit()
        if state.reported and state.calm >= _CALM_STEPS:
            state.reported = self._traced = False
            yield Recovery(EXPLODING)
        applied = float(_total(np.maximum(np.nan_to_num(window.applied, posinf=0), 0)))
        if worst is not None and not state.reported and applied > self.limit:
            symptom = self._judge(window, norms[worst], float(totals[worst]))
            if symptom is not None:
                state.reported = True
                yield symptom

    def memory(self) -> dict[str, Any]:
        return asdict(self._state)

    def recall(self, memory: dict[str, Any]) -> None:
        self._state = _State(**memory)
        self._set_limit()

    def _set_limit(self) -> None:
        grown = _GROWTH * max(1.0, median(self._state.early or [math.inf]))
        self.limit = grown if self._cleared else min(_LARGE, grown)

    def _judge(self, window: Window, norms: Floats, total: float) -> Symptom | None:
        usual = median(self._state.early)
        subjects = window.parameters.select(norms >= norms.max() / 100)
        message = f"the gradient norm is {total:.1e}, most of it in {{subjects}}"
        common: dict[str, Any] = {"code": EXPLODING, "severity": "warning", "message": message, "subjects": subjects}
        if total > _GROWTH * max(1.0, usual):
            place = Lines(window).optimizer(window.optimizers[0], "its steps may be too large")
            notes = [f"it was about {usual:.2g} at the start"]
            return Symptom(**common, notes=notes, hint="lower the learning rate, or set `gradient_clip_val`", **place)
        # A loss that is a sum over many elements has a large gradient, and Adam does not mind: it takes a second sign.
        traces = [trace for trace in window.traces if trace.deep]
        if not traces and not self._traced and window.run.can_trace and not window.run.compiled and not window.final:
            self._traced = True
            window.run.request_trace(deep=True)
            return None
        if found := next(filter(None, (first_large_input(trace, _LARGE_INPUT) for trace in traces)), None):
            layer, source = found
            named = f"`{layer.site.module}`" if layer.site.module else "this layer"
            from_batch = not source.real
            hint = "standardise the inputs" if from_batch else "add normalisation, or initialise with smaller weights"
            place = at(layer.site.stack, f"{named} is fed values of up to {source.largest:.1e}")
            return Symptom(**common, hint=hint, **place)
        sizes = window.parameters.per_element(norms)[norms > 0]
        uneven = sizes.max() > _LAYER_SPREAD * np.quantile(sizes, 0.25)
        ratios = window.update_ratios[np.isfinite(window.update_ratios)]
        if total > _HUGE or uneven or (len(ratios) and np.median(ratios) > _WILD_UPDATE):
            return Symptom(**common, hint="check the scale of the targets, of the loss and of the initial weights")
        self._cleared = True
        self._set_limit()
        return None


def _total(norms: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(np.sqrt(np.square(norms).sum(axis=-1)))
