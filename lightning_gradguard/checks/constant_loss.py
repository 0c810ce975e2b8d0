"""A loss that does not move."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from torchmetrics import Metric
from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.loss_history import FLAT_AFTER, LossHistory
from lightning_gradguard.checks.stale_lines import StaleLines, at
from lightning_gradguard.observe.observations import Run, Window
from lightning_gradguard.settings import SettingError, positive_int
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.tracing.chance import Standing, standing
from lightning_gradguard.tracing.record import Trace

_CODE = "constant-loss"
_FEWEST_REPEATS = 5
_CREEPING = 1e-5
_REMEMBERED_UPDATES = 5
_AFTER_WARM_UP = 40
_TRACED_BATCHES = 3


class ConstantLoss(Check):
    """Reports a loss that is constant, or flat at a level that shows nothing was learned.

    A loss that is merely flat within its batch noise, as in fine-tuning, is ``info``. It is a warning with a second
    sign: it sits at chance, the outputs barely depend on the input, or the weights barely move.

    Args:
        monitor: A logged name, or a torchmetrics metric or its attribute name, to watch instead of the loss.
        patience: For how many batches a value must be constant.

    Raises:
        ValueError: If an argument is of the wrong kind.

    Example::

        from lightning_gradguard import ConstantLoss, GradGuard

        guard = GradGuard(constant_loss=ConstantLoss(monitor="train_accuracy"))
    """

    codes = (_CODE,)

    def __init__(self, *, monitor: str | Metric | None = None, patience: int = 50) -> None:
        if not (monitor is None or isinstance(monitor, Metric) or (isinstance(monitor, str) and monitor.strip())):
            raise SettingError(f"`monitor` must be a logged name or a torchmetrics metric, not {monitor!r}")
        self.monitor = monitor
        self.patience = positive_int("patience", patience)

    @override
    def start(self, run: Run) -> None:
        run.monitor = self.monitor
        self._history = LossHistory()
        self._update_ratios: list[float] = []
        self._reported = False
        self._traces: list[Trace] = []
        self._traced_level: float | None = None
        self._standing: Standing | None = None

    @override
    def examine(self, window: Window) -> Iterator[Signal]:
        history = self._history
        history.extend(window.loss_steps.tolist(), window.losses.tolist())
        ratios = window.update_ratios[window.applied > 0]
        if len(ratios) and np.isfinite(ratios).all():
            self._update_ratios = [*self._update_ratios[1 - _REMEMBERED_UPDATES :], float(np.median(ratios))]
        if not len(window.losses) or not history.count:
            return
        self._trace_plateau(window)
        symptom = self._constant(window) or self._flat(window)
        if symptom is not None:
            self._reported = True
            yield symptom
        elif self._reported and history.repeats < _FEWEST_REPEATS and self._has_left_plateau():
            self._reported = False
            yield Recovery(_CODE)

    @override
    def progress(self) -> tuple[int, int]:
        count = self._history.count
        if count < self.patience:
            return count, self.patience
        # Clear progress settles the question; otherwise flatness is still to be judged.
        learning = self._history.keeps_progress(self._history.level, either_way=self.monitor is not None)
        return count, count if learning else FLAT_AFTER

    @override
    def skipped(self) -> str:
        if self._history.count:
            return ""
        if isinstance(self.monitor, str):
            return f"no finite value of `{self.monitor}` was logged"
        return "no finite loss was returned or logged" if self.monitor is None else "the metric gave no single number"

    @override
    def memory(self) -> dict[str, Any]:
        return {"history": asdict(self._history), "ratios": list(self._update_ratios), "reported": self._reported}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._history = LossHistory(**memory["history"])
        self._update_ratios, self._reported = list(memory["ratios"]), bool(memory["reported"])

    def _has_left_plateau(self) -> bool:
        return self._history.count < FLAT_AFTER or (self._history.learned and not self._has_learned_nothing())

    def _has_learned_nothing(self) -> bool:
        """The loss has moved, but only to chance: by learning the mean of the targets, or by falling back."""
        history, known = self._history, self._standing or Standing()
        return bool(known.chance) and (
            known.ignores_input or not history.keeps_progress(history.level, either_way=False)
        )

    def _trace_plateau(self, window: Window) -> None:
        """Learn from a few traced batches how a loss that has come to rest compares with chance."""
        history = self._history
        level = history.repeated if history.repeats >= self.patience // 2 else history.level
        if self._traced_level is not None and self._standing is None:
            self._traces += [trace for trace in window.traces if trace.deep]
            if len(self._traces) >= _TRACED_BATCHES:
                self._standing, self._traces = standing(self._traces, level), []
        elif self._traced_level is not None and abs(level - self._traced_level) > 0.15 * abs(self._traced_level):
            self._traced_level = self._standing = None
        resting = history.repeats >= self.patience // 2 or history.at_rest
        # Half of a loss can be lost by learning the mean of the targets alone, but hardly nine tenths.
        doubtful = history.repeats >= self.patience // 2 or abs(level) > abs(history.first[0]) / 10
        if self._traced_level is None and resting and doubtful and level and self.monitor is None:
            self._traced_level = level
            window.run.request_trace(batches=_TRACED_BATCHES, deep=True)

    def _constant(self, window: Window) -> Symptom | None:
        history, value = self._history, self._history.repeated
        lasted = window.loss_steps[-1] - history.repeats_since + 1
        # A value that is logged once an epoch repeats seldom, but over many steps.
        if history.repeats < self.patience and (history.repeats < _FEWEST_REPEATS or lasted < 5 * self.patience):
            return None
        known = self._standing or Standing()
        progressed = history.keeps_progress(value, either_way=self.monitor is not None)
        if history.repeats < history.count and progressed and not known.chance:
            return None
        if history.repeats < history.count and value == 0 and self.monitor is None:
            return None
        if _warming_up(window) and any(window.moved):
            return None
        return Symptom(
            code=_CODE,
            severity="warning",
            message=f"{_name(window)} has been {value:.6g} on every batch since step {history.repeats_since}",
            notes=[known.chance] if known.chance else [],
            hint="check that it is computed from the model's outputs, and that those depend on the input",
            **at(known.stack, "the loss is computed here"),
            follows=("*",),
        )

    def _flat(self, window: Window) -> Symptom | None:
        history = self._history
        adversarial = sum(optimizer.last_step is not None for optimizer in window.optimizers) > 1
        if not history.stalled or history.changes_sign or adversarial or _warming_up(window):
            return None
        known = self._standing or Standing(chance=self._uniform_guess(window))
        if history.learned and not self._has_learned_nothing():
            return None
        flat = f"{_name(window)} has stayed near {history.level:.4g} for {len(history.recent)} batches"
        ratio = max(self._update_ratios, default=math.inf)
        creeping = ratio < _CREEPING and not known.better
        signs = [f"the weights barely move (by {ratio:.1g} of their size per step)"] * creeping
        signs += [known.chance] * bool(known.chance)
        signs += ["the outputs barely depend on the input"] * known.ignores_input
        if not signs:
            hint = "this is normal when fine-tuning a model that is already good, and for diffusion losses"
            return Symptom(code=_CODE, severity="info", message=flat, hint=hint, follows=("*",))
        if creeping:
            place = StaleLines(window, None).rate(window.optimizers[0])
            hint = "check the learning rate in effect; a step usually changes weights by 1e-4 to 1e-2 of their size"
        elif known.broadcast:
            place = at(known.stack, f"shapes {known.broadcast} compare every prediction with every target")
            hint = "give predictions and targets the same shape, with `squeeze` or `unsqueeze`"
        else:
            place = at(known.stack, "the loss is computed here")
            hint = "check that inputs and targets belong together, and try to overfit a single batch"
        message = f"{flat}, and {signs[0]}"
        return Symptom(
            code=_CODE, severity="warning", message=message, notes=signs[1:], hint=hint, follows=("*",), **place
        )

    def _uniform_guess(self, window: Window) -> str:
        """Without a trace, compare with a guess among as many classes as the last layer has outputs."""
        last = window.parameters.tensors[-1] if window.parameters.sizes[-1:].any() else None
        classes = max(2, len(last)) if last is not None and last.ndim else 2
        chance, history = math.log(classes), self._history
        if abs(history.level - chance) > 0.02 * chance or history.uncertainty > 0.02 * chance:
            return ""
        return f"it sits at chance for {classes} classes (ln {classes} = {chance:.4g})"


def _name(window: Window) -> str:
    return f"`{window.loss_name}`" if window.loss_name else "the loss"


def _warming_up(window: Window) -> bool:
    for optimizer in window.optimizers:
        for _, rate in optimizer.groups:
            if rate.rising and window.step - rate.since < _AFTER_WARM_UP:
                return True
            early = rate.rising or optimizer.scheduler_steps == 0
            if (
                optimizer.scheduler_per_epoch
                and not window.run.manual
                and early
                and rate.value < 0.99 * rate.configured
            ):
                return True
    return False
