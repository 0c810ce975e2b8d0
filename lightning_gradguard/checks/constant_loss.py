"""A loss that does not move."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from torchmetrics import Metric
from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.flat_loss import CODE, FlatLoss
from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.loss_history import FLAT_AFTER, LossHistory
from lightning_gradguard.checks.rates import warming_up
from lightning_gradguard.common.settings import SettingError, positive_int
from lightning_gradguard.observe.observations import Run, Window
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.tracing.chance import Standing

_FEWEST_REPEATS = 5
_SELDOM = 5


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

    codes = (CODE,)
    needs_gradients = False

    def __init__(self, *, monitor: str | Metric | None = None, patience: int = 50) -> None:
        if not (monitor is None or isinstance(monitor, Metric) or (isinstance(monitor, str) and monitor.strip())):
            raise SettingError(f"`monitor` must be a logged name or a torchmetrics metric, not {monitor!r}")
        self.monitor = monitor
        self.patience = positive_int("patience", patience)

    @override
    def start(self, run: Run) -> None:
        run.monitor = self.monitor
        self._history, self._flat = LossHistory(), FlatLoss()
        self._reported = False
        self._steps = 0

    @override
    def examine(self, window: Window) -> Iterator[Signal]:
        history = self._history
        history.extend(window.loss_steps.tolist(), window.losses.tolist())
        if not len(window.losses) or not history.count:
            return
        self._steps = window.step + 1
        repeating = history.repeats >= max(_FEWEST_REPEATS, self.patience // 2)
        level = history.repeated if repeating else history.level
        self._flat.gather(window, level, repeating or history.at_rest, far_fallen=level < history.first[0] / 2)
        symptom = self._constant(window) or self._flat.judge(window, history)
        moving = history.count < FLAT_AFTER or (history.learned and not self._flat.at_chance(history))
        if symptom is not None:
            self._reported = True
            yield symptom
        elif self._reported and history.repeats < _FEWEST_REPEATS and moving:
            self._reported = False
            yield Recovery(CODE)

    @override
    def progress(self) -> tuple[int, int]:
        history = self._history
        # Clear progress settles the question; otherwise flatness is still to be judged.
        learning = history.count and history.keeps_progress(history.level, either_way=self.monitor is not None)
        if history.total < self.patience and self._steps < _SELDOM * self.patience:
            seldom = self._steps > 2 * history.total
            return (self._steps, _SELDOM * self.patience) if seldom else (history.total, self.patience)
        return history.count, history.count if learning else FLAT_AFTER

    @property
    def saw_nothing(self) -> bool:
        return not self._history.count

    @override
    def skipped(self) -> str:
        if self._history.count:
            return self._flat.declined
        if isinstance(self.monitor, str):
            return f"no finite value of `{self.monitor}` was logged"
        return "no finite loss was returned or logged" if self.monitor is None else "the metric gave no single number"

    @override
    def memory(self) -> dict[str, Any]:
        return {"history": asdict(self._history), "reported": self._reported}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._history, self._reported = LossHistory(**memory["history"]), bool(memory["reported"])

    def _constant(self, window: Window) -> Symptom | None:
        history, value = self._history, self._history.repeated
        lasted = window.loss_steps[-1] - history.repeats_since + 1
        # A value that is logged once an epoch repeats seldom, but over many steps.
        if history.repeats < self.patience and (history.repeats < _FEWEST_REPEATS or lasted < _SELDOM * self.patience):
            return None
        known = self._flat.known or Standing()
        progressed = history.keeps_progress(value, either_way=self.monitor is not None) and not known.chance
        if history.repeats < history.total and (progressed or (value == 0 and self.monitor is None)):
            return None
        if warming_up(window) and window.moved.any():
            return None
        name = f"`{window.loss_name}`" if window.loss_name else "the loss"
        return Symptom(
            code=CODE,
            severity="warning",
            message=f"{name} has been {value:.6g} on every batch since step {history.repeats_since}",
            notes=[known.chance] if known.chance else [],
            hint="check that it is computed from the model's outputs, and that those depend on the input",
            follows=("*",),
            **at(known.stack, "the loss is computed here"),
        )
