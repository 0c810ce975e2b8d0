"""The rule for exploding gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import field
from statistics import median

import numpy as np

from lightning_gradguard.checks.lines import Lines, at
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Floats, Parameters
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.signals import Unchanged
from lightning_gradguard.tracing.scale import first_large_input

_EARLY = 20
_GROWTH = 1e3
_LARGE = 1e5
_HUGE = 1e8
_LARGE_INPUT = 1e3
_LAYER_SPREAD = 1e4
_WILD_UPDATE = 0.5
_STEPS = 3
_CALM_STEPS = 50


class Exploding(Rule):
    """For three steps the gradient norm, unscaled and after clipping, is 1,000 times that of the run's start.

    Or it is above 1e5, with a second sign: huge activations, layers of very different scale, or wild updates.

    - **Usual causes:** too high a rate; inputs or targets that are not standardised.
    - **Fix:** lower the rate, standardise, or set `gradient_clip_val`.
    - **Ignore it** if the loss is in large units and the optimizer is scale-free.

    ```python
    class Broken(Base):
        def forward(self, x):
            return self.head(self.encoder[0](x) * 1e6)  # blamed


    class Repaired(Base):
        def forward(self, x):
            return self.head(self.encoder[0](x))
    ```
    """

    code = "exploding-gradient"
    needs = (Gradients, Updates, Optimizers, Traces, Model)
    early: list[float] = field(default_factory=list)
    high: int = 0
    calm: int = 0
    large_is_harmless: bool = unsaved(bool)

    @property
    def limit(self) -> float:
        """The norm above which it takes a closer look."""
        grown = _GROWTH * max(1.0, median(self.early or [math.inf]))
        return grown if self.large_is_harmless else min(_LARGE, grown)

    def judge(
        self, gradients: Gradients, updates: Updates, optimizers: Optimizers, traces: Traces, model: Model
    ) -> Iterator[Verdict]:
        norms = np.where(gradients.held, np.maximum(gradients.norms, 0), 0)
        worst, limit = None, self.limit
        for row, total in enumerate(_total(norms).tolist()):
            if not math.isfinite(total):
                continue
            self.high, self.calm = (self.high + 1, 0) if total > limit else (0, self.calm + 1)
            worst = row if self.high >= _STEPS else worst
            if len(self.early) < _EARLY and (not self.high or not self.early):
                self.early.append(total)
                limit = self.limit
        if self.reported and self.calm < _CALM_STEPS:
            yield Unchanged()
        elif worst is not None and _total(np.maximum(np.nan_to_num(updates.applied, posinf=0), 0)) > limit:
            yield from self._explain(gradients.parameters, norms[worst], updates, optimizers, traces, model)

    def _explain(
        self,
        parameters: Parameters,
        norms: Floats,
        updates: Updates,
        optimizers: Optimizers,
        traces: Traces,
        model: Model,
    ) -> Iterator[Verdict]:
        usual, total = median(self.early), float(_total(norms))
        message = f"the gradient norm is {total:.1e}, most of it in {{subjects}}"
        subjects = parameters.select(norms >= norms.max() / 100)
        if total > _GROWTH * max(1.0, usual):
            place = Lines(model, optimizers).first_optimizer("its steps may be too large")
            notes = [f"it was about {usual:.2g} at the start"]
            hint = "lower the learning rate, or set `gradient_clip_val`"
            yield self.warning(message, subjects, notes=notes, hint=hint, **place)
            return
        # A loss that is a sum over many elements has a large gradient, and Adam does not mind: it takes a second sign.
        suspicion = Suspicion(deep=True)
        trace = traces.of(suspicion)
        sizes, ratios = parameters.per_element(norms)[norms > 0], updates.ratios[np.isfinite(updates.ratios)]
        uneven = sizes.max() > _LAYER_SPREAD * np.quantile(sizes, 0.25)
        if traces.awaited(suspicion):
            yield suspicion
        elif trace is not None and (found := first_large_input(trace, _LARGE_INPUT)):
            layer, source = found
            named = f"`{layer.site.module}`" if layer.site.module else "this layer"
            hint = "add normalisation, or initialise with smaller weights" if source.real else "standardise the inputs"
            place = at(layer.site.stack, f"{named} is fed values of up to {source.largest:.1e}")
            yield self.warning(message, subjects, hint=hint, **place)
        elif total > _HUGE or uneven or (len(ratios) and np.median(ratios) > _WILD_UPDATE):
            yield self.warning(
                message, subjects, hint="check the scale of the targets, of the loss and of the initial weights"
            )
        else:
            self.large_is_harmless = True


def _total(norms: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(np.sqrt(np.square(norms).sum(axis=-1)))
