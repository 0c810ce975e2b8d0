"""The rule for vanishing gradients."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lightning_gradguard.checks.lines import Place, at
from lightning_gradguard.common import names
from lightning_gradguard.engine.rule import Rule, Verdict, per_parameter, setting
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Floats, Mask
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.signals import Symptom, Unchanged
from lightning_gradguard.source.calls import calls_in
from lightning_gradguard.tracing.paths import downstream_of, is_bypassed
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.scale import Shrinkage, sees_batch, shrinkage, upstream_of

_TINY = 1e-5
_RECOVERED = 1e-3
_SLOW = 1e-3
_GROWING = 1e-4
_GROWN = 100
_PROGRESS = 0.95
_FEWEST_DIGITS = 2.0
_MAX_WALKS = 8
_RETRY_AFTER = 1000


class Vanishing(Rule):
    """A weight matrix's gradient is below 1e-5 of the largest for 60 batches, and that does harm.

    Either the optimizer does not make up for it, or the loss does not fall and the layers before it get as little.
    Movement by weight decay alone does not count.

    - **Usual causes:** a deep stack of sigmoids; initial weights that are too small; a tiny factor on a branch.
    - **Fix:** add residual connections or normalisation, or use ReLU-like activations.
    - **Ignore it** for a branch that is meant to stay nearly switched off. One under a layer scale that is learning is
      not reported, nor one whose gradient has grown a hundredfold while the loss falls.

    ```python
    class Broken(Base):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(10))

        def block(self, layer, x):
            return layer(x).sigmoid()  # blamed

        def forward(self, x):
            x = self.encoder(x)
            for layer in self.layers:
                x = self.block(layer, x)
            return self.head(x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)


    class Repaired(Broken):
        def block(self, layer, x):
            return x + layer(x).tanh()
    ```
    """

    code = "vanishing-gradient"
    needs = (Gradients, Updates, Optimizers, Traces, Model, Losses | None)
    patience: int = setting(60)
    tiny: Floats = per_parameter()
    tiny_since: Floats = per_parameter()
    next_look: Floats = per_parameter()
    most_digits: Floats = per_parameter()
    once_real: Mask = per_parameter(bool)
    first_loss: float | None = None

    def judge(
        self,
        gradients: Gradients,
        updates: Updates,
        optimizers: Optimizers,
        traces: Traces,
        model: Model,
        losses: Losses | None,
    ) -> Iterator[Verdict]:
        parameters, sizes = gradients.parameters, gradients.relative_sizes
        level = float(losses.values.mean()) if losses is not None and len(losses.values) else math.inf
        if self.first_loss is None and losses is not None and len(losses.values) >= 5:
            self.first_loss = level
        tiny = (sizes < _TINY) & (sizes > 0) & gradients.held
        gradients.extend_streak(self.tiny, self.tiny_since, holds=tiny, breaks=sizes >= _TINY)
        self.once_real |= (sizes > _RECOVERED).any(axis=0)
        self.next_look[self.tiny == 0] = 0
        digits = -np.log10(np.where(tiny, sizes, 1)).min(axis=0) if tiny.any() else 0
        self.most_digits = np.maximum(self.most_digits, digits) * (self.tiny > 0)
        reported = parameters.mask(self.reported) & ~(sizes > _RECOVERED).all(axis=0)
        yield Unchanged(parameters.select(reported))
        suspects = (self.tiny >= np.maximum(self.patience / 2, self.next_look)) & ~reported & parameters.matrices
        if not suspects.any():
            return
        learning = level < _PROGRESS * (self.first_loss or -math.inf)
        # A branch that starts out nearly switched off opens as the network learns.
        opening = learning & (np.nan_to_num(sizes).max(axis=0) > _GROWN * 10**-self.most_digits)
        slow = suspects & _is_slow(gradients, updates) & ~opening
        rising = any(rate.rising and rate.since >= gradients.step - 1 for _, rate in optimizers.rates)
        excused, suspicion = rising or (learning and not slow.any()), Suspicion(deep=True)
        if not excused or suspicion in traces.answers:
            yield suspicion
        due = suspects & (self.tiny >= self.patience)
        if excused or not due.any() or traces.awaited(suspicion):
            return
        self.next_look[due] = self.tiny[due] + _RETRY_AFTER
        trace = traces.of(suspicion)
        found = None if trace is None else self._shrinkage(gradients, updates, trace, due, slow)
        # Without a trace, only the shape of the fault can tell: it reaches from the first layer on.
        first = np.flatnonzero(gradients.held & parameters.matrices)[:2]
        if found is not None or (trace is None and (slow & due)[first].all()):
            guilty = due & (slow if learning or found is None or not found.gradual else True)
            if guilty.any():
                yield _linked(self._symptom(gradients, model, guilty, found), trace)

    def _shrinkage(
        self, gradients: Gradients, updates: Updates, trace: Trace, due: Mask, slow: Mask
    ) -> Shrinkage | None:
        smallest_first = sorted(np.flatnonzero(due).tolist(), key=lambda index: gradients.relative_sizes[-1, index])
        healthy = trace.mask(gradients.parameters.select(gradients.relative_sizes[-1] > _RECOVERED))
        growing = (np.nan_to_num(updates.ratios) > _GROWING) & ~updates.decaying & ~gradients.parameters.matrices
        scales = trace.mask(gradients.parameters.select(growing))
        for index in smallest_first[:_MAX_WALKS]:
            bit = trace.mask([gradients.parameters.names[index]])
            # The gradient gets past this layer another way, and the optimizer makes up for the layer's own.
            if not slow[index] and (upstream_of(trace, bit) & healthy or not sees_batch(trace, bit)):
                continue
            found = shrinkage(trace, bit, scales)
            if found is None or found.digits < _FEWEST_DIGITS:
                continue
            # A layer scale that is learning opens its branch by itself.
            if gradients.relative_sizes[-1, index] * 10**found.scaled_digits >= _TINY and found.scaled_digits > 1:
                continue
            # Attention starts out nearly uniform, and a layer that once learned may simply be done.
            sudden = slow[index] and not self.once_real[index] and not _is_attention(found)
            if (found.gradual and found.count >= 3) or (sudden and not found.gradual):
                return found
        return None

    def _symptom(self, gradients: Gradients, model: Model, guilty: Mask, found: Shrinkage | None) -> Symptom:
        parameters, sizes = gradients.parameters, np.nan_to_num(gradients.relative_sizes[-1])
        layers = {names.parent(name) for name in parameters.select(guilty)}
        subjects = [
            name
            for name, size in zip(parameters.names, sizes, strict=True)
            if names.parent(name) in layers and size < _RECOVERED
        ]
        weakest = parameters.names[min(np.flatnonzero(guilty).tolist(), key=lambda index: sizes[index])]
        strongest = parameters.names[int(np.argmax(sizes * gradients.held))]
        notes = [f"from `{strongest}` to `{weakest}` it shrinks to {sizes[guilty].min():.0e} of its size"]
        return self.warning(
            "the gradient of {subjects} is vanishingly small",
            subjects,
            notes=notes,
            hint="add residual connections or normalisation, use ReLU-like activations, or check the initial scale",
            **(_line(model, found) if found else {}),
        )


def _linked(symptom: Symptom, trace: Trace | None) -> Symptom:
    """Only a zero gradient on its own way explains it."""
    if trace is None:
        return replace(symptom, follows=("zero-gradient",), via=symptom.subjects)
    bits = trace.mask(symptom.subjects)
    via = trace.names(bits | downstream_of(trace, bits))
    return replace(symptom, follows=("zero-gradient",), via=via, contained=is_bypassed(trace, bits))


def _is_slow(gradients: Gradients, updates: Updates) -> Mask:
    """The update is tiny beside that of other layers too, or it is only weight decay."""
    ratios = np.nan_to_num(updates.ratios)
    others = ratios[(gradients.relative_sizes[-1] > _RECOVERED) & gradients.parameters.matrices]
    usual = float(np.median(others)) if len(others) else float(ratios.max(initial=0))
    slow: Mask = ~np.isnan(updates.ratios) & ((ratios < _SLOW * usual) | updates.decaying)
    return slow


def _is_attention(found: Shrinkage) -> bool:
    return any(word in found.value.name for word in ("attention", "softmax", "matmul", "bmm", "einsum"))


def _line(model: Model, found: Shrinkage) -> Place:
    """Where the guilty layers are built, if they are modules of one of torch's classes; or else where they run."""
    operation = f"`{found.value.name}`"
    shrinks = f"{found.count} {operation} operations shrink" if found.count > 1 else f"{operation} shrinks"
    label = f"{shrinks} the gradient by a factor of 1e{found.digits:.0f}"
    classes, name = model.classes, found.value.site.module or ""
    if found.value.site.in_torch_layer and name in classes:
        for owner, _ in reversed(names.owners(name)):
            built = calls_in(classes.get(owner, object), re.escape(classes[name].__name__))
            if len(built) == 1:
                return {"location": built[0], "label": label}
    return at(found.value.site.stack, label)
