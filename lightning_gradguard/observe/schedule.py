"""When gradients are read and when windows close. It depends on counts alone, so all ranks agree."""

from __future__ import annotations

from lightning.pytorch import Trainer

from lightning_gradguard.observe import internals

_FIRST_WINDOWS = (1, 2, 3, 5, 10)
_EARLY_BATCHES = 150
_EARLY_LENGTH = 10
_LENGTH = 40
# However far apart readings are, a verdict needs several of them.
_MAX_SPAN = 10
# Traces and probes that a reading calls for take this many batches after it.
_FOLLOW_UP = 6


class Schedule:
    """Windows are short at first, so that a broken start is reported at once, and then longer and cheaper.

    Attributes:
        batches: How many batches have begun.
        step: The present batch's place on the axis of Lightning's scalars.
        continues_step: Whether it adds to the gradients of the batch before.
        accumulating: Whether the present batch has no optimizer step.
        step_is_read: Whether the gradients of the present step are read, after its last batch.
        reading: Whether the gradients of the present batch are read.
        dozing: Whether the present batch is far from any reading, so that its loss is all that matters.
        awake: Whether some check wants to be called in the present batch.
        closing: Whether the present batch ends a window.
        span: How many batches the present reading stands for.
    """

    def __init__(self, every_n_steps: int) -> None:
        self._every_n_steps = every_n_steps
        self._last_reading = 0
        self._next_close = 1
        self.batches = self.step = 0
        self.dozing = self.step_is_read = self.continues_step = self.accumulating = self.reading = self.closing = False
        self.awake = True
        self.span = 1

    def advance(self, trainer: Trainer, checks_sleep_until: float) -> None:
        step, accumulating = internals.logging_step(trainer), internals.accumulates(trainer)
        self.step, self.continues_step = step, self.accumulating
        self.batches += 1
        self.accumulating = accumulating
        self.step_is_read = step % self._every_n_steps == 0
        self.reading = self.step_is_read and not accumulating
        self.closing = self.reading and self.batches >= self._next_close
        self.awake = step >= checks_sleep_until
        self.dozing = (
            not self.step_is_read
            and self.batches > max(_EARLY_BATCHES, self._last_reading + _FOLLOW_UP)
            and trainer.lightning_module.automatic_optimization
        )
        if self.reading:
            self.span, self._last_reading = min(self.batches - self._last_reading, _MAX_SPAN), self.batches
        if self.closing:
            length = _EARLY_LENGTH if self.batches < _EARLY_BATCHES else _LENGTH
            length = max(length, 2 * self._every_n_steps)
            self._next_close = next((end for end in _FIRST_WINDOWS if end > self.batches), self.batches + length)
