"""The rule for a loss that is flat within its noise, and the second signs that make that a fault."""

from __future__ import annotations

import math

import numpy as np

from lightning_gradguard.checks.lines import Lines, at
from lightning_gradguard.checks.loss_history import LossHistory
from lightning_gradguard.checks.rates import crawls, warming_up
from lightning_gradguard.observe.observations import Window
from lightning_gradguard.signals import Symptom
from lightning_gradguard.tracing.chance import Standing, standing
from lightning_gradguard.tracing.record import Trace

CODE = "constant-loss"
_CREEPING = 1e-5
_REMEMBERED_UPDATES = 5
_TRACED_BATCHES = 3
_NEW_LEVEL = 0.15
_STEPS_BETWEEN_TRACES = 100


class FlatLoss:
    """Gathers the evidence about a loss at rest, and judges it.

    Attributes:
        known: How the loss at its present level compares with chance, once that is traced.
        declined: Why a flat loss is not judged.
    """

    def __init__(self) -> None:
        self.known: Standing | None = None
        self.declined = ""
        self._update_ratios: list[float] = []
        self._traces: list[Trace] = []
        self._traced_level: float | None = None
        self._traced_at = 0

    def gather(self, window: Window, level: float, resting: bool, far_fallen: bool) -> None:
        ratios = window.update_ratios[window.applied > 0]
        if len(ratios) and np.isfinite(ratios).all():
            self._update_ratios = [*self._update_ratios[1 - _REMEMBERED_UPDATES :], float(np.median(ratios))]
        if self._traced_level is None:
            if resting and level and window.run.monitor is None:
                self._traced_level, self._traced_at = level, window.step
                # One batch is enough to show that a loss which has fallen far beats chance.
                window.run.request_trace(batches=1 if far_fallen else _TRACED_BATCHES, deep=True)
        elif self.known is None:
            fresh = [trace for trace in window.traces if trace.deep]
            self._traces += fresh
            known = standing(self._traces, level) if fresh else None
            if known is not None and (len(self._traces) >= _TRACED_BATCHES or not (known.chance or known.close)):
                self.known, self._traces = known, []
            elif known is not None:
                window.run.request_trace(batches=_TRACED_BATCHES - len(self._traces), deep=True)
        else:
            change = (level - self._traced_level) / abs(self._traced_level)
            risen = change > _NEW_LEVEL and window.step - self._traced_at > _STEPS_BETWEEN_TRACES
            # A loss that is known to beat chance still does when it falls further.
            if risen or (change < -_NEW_LEVEL and self.known.chance):
                self._traced_level = self.known = None

    def at_chance(self, history: LossHistory) -> bool:
        """Whether a loss that has moved rests at chance all the same, as when only the targets' mean was learned."""
        known = self.known or Standing()
        unmoved = not history.keeps_progress(history.level, either_way=False)
        return bool(known.chance) and (known.close or unmoved) and not history.falling

    def judge(self, window: Window, history: LossHistory) -> Symptom | None:
        self.declined = ""
        known = self.known or Standing(chance=_uniform_guess(window, history))
        if not history.stalled or (history.learned and not self.at_chance(history) and not known.broadcast):
            return None
        self.declined = _reason_to_decline(window, history)
        if self.declined:
            return None
        name = f"`{window.loss_name}`" if window.loss_name else "the loss"
        flat = f"{name} has stayed near {history.level:.4g} for {len(history.recent)} steps"
        ratio = max(self._update_ratios, default=math.inf)
        creeping = ratio < _CREEPING and not known.better
        pace = f"barely move (by {ratio:.1g} of their size per step)" if ratio else "mostly do not move"
        signs = [f"the weights {pace}"] * creeping + [known.chance] * bool(known.chance)
        signs += ["the outputs barely depend on the input"] * known.ignores_input
        # A collapse also falls steadily, towards the margin.
        if history.falling and not (creeping or known.broadcast or known.at_margin):
            return None
        if not signs:
            usual = "this is normal when fine-tuning a model that is already good, and for diffusion losses"
            hint = usual if window.run.monitor is None else "compare it with what a constant prediction would score"
            return Symptom(code=CODE, severity="info", message=flat, hint=hint, follows=("*",))
        rates = [(optimizer, rate) for optimizer in window.optimizers for _, rate in optimizer.groups]
        crawling = [optimizer for optimizer, rate in rates if crawls(optimizer, rate)]
        if creeping or crawling:
            place = Lines(window).rate(next(iter(crawling or window.optimizers), None))
            signs += [f"the learning rate in effect is {max(rate.value for _, rate in rates):.3g}"] if rates else []
            hint = "check the learning rate; a step usually changes weights by 1e-4 to 1e-2 of their size"
            if crawling:
                hint = 'the warm-up advances once an epoch; return the scheduler with `"interval": "step"`'
        elif known.broadcast:
            place = at(known.stack, f"shapes {known.broadcast} compare every prediction with every target")
            hint = "give predictions and targets the same shape, with `squeeze` or `unsqueeze`"
        else:
            place = at(known.stack, "the loss is computed here")
            hint = "check that inputs and targets belong together, and try to overfit a single batch"
        message = f"{flat}, and {signs[0]}"
        return Symptom(
            code=CODE, severity="warning", message=message, notes=signs[1:], hint=hint, follows=("*",), **place
        )


def _reason_to_decline(window: Window, history: LossHistory) -> str:
    steps = [optimizer.last_step for optimizer in window.optimizers if optimizer.last_step is not None]
    if len(steps) > 1 and (window.passes > 1 or len(set(steps)) > 1):
        return "the loss is flat, as is normal when optimizers compete"
    if history.changes_sign:
        return "the loss is flat and changes sign, as a policy's does"
    return "the loss is flat, but the learning rate is still warming up" if warming_up(window) else ""


def _uniform_guess(window: Window, history: LossHistory) -> str:
    """Without a trace, compare with a guess among as many classes as the last layer has outputs."""
    last = window.parameters.tensors[-1] if window.parameters.sizes[-1:].any() else None
    classes = max(2, len(last)) if last is not None and last.ndim else 2
    chance = math.log(classes)
    if abs(history.level - chance) > 0.02 * chance or history.uncertainty > 0.02 * chance:
        return ""
    return f"it sits at chance for {classes} classes (ln {classes} = {chance:.4g})"
