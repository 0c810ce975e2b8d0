"""Does one sample's output depend on another's input?"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torchmetrics import Metric
from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.rounds import Rounds
from lightning_gradguard.common import settings
from lightning_gradguard.observe.observations import Batch, Run
from lightning_gradguard.observe.sample_counts import sample_counts
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import hookable
from lightning_gradguard.probing.limits import Budget, OverBudget
from lightning_gradguard.probing.mixing.blame import Leak
from lightning_gradguard.probing.mixing.outermost import outermost_calls
from lightning_gradguard.probing.mixing.search import search
from lightning_gradguard.probing.sandbox import plain_autograd
from lightning_gradguard.signals import Signal, Symptom
from lightning_gradguard.source.frames import user_frame
from lightning_gradguard.source.locate import locate_frame, locate_stack
from lightning_gradguard.source.search import definition_of

_CODE = "batch-mixing"
# The first batch builds lazy layers and compiles helper functions, which should not meet a hook.
_FIRST_BATCH = 1

_LABELS_AND_HINTS = {
    "reshape": (
        "`{}` deals one sample's values out to others",
        "a reshape keeps the order of the values; move the batch axis with `permute` or `transpose` first",
    ),
    "normalisation": ("`{}` normalises across the samples", "give it the axis of the features or of the time steps"),
    "sequence": (
        "this layer reads the samples as the steps of one sequence",
        "build the layer with `batch_first=True`, or transpose its input",
    ),
    "statistic": ("`{}` is taken across the samples", "if each sample should have its own, leave out the batch axis"),
}


class BatchMixing(Check):
    """Changes one sample's input, on a copy in eval mode, and names the line through which the others' outputs change.

    A reshape, a softmax or a sequence layer across the batch is a warning, and a statistic of the batch is ``info``.
    BatchNorm, similarities between samples and time-first models are no finding. Compiled and sharded models are
    skipped.

    Args:
        every_n_steps: How often to look, besides the second and the 101st batch. An interval of 1,000 or more is
            stretched where a look would take over 0.1% of the time.
        max_seconds: A look that takes longer is given up.

    Raises:
        ValueError: If a setting is out of range.

    Example::

        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[BatchMixing(every_n_steps=5000)])
    """

    codes = (_CODE,)

    def __init__(self, *, every_n_steps: int = 1000, max_seconds: float = 10.0) -> None:
        super().__init__()
        self.every_n_steps = settings.positive_int("every_n_steps", every_n_steps)
        self.max_seconds = settings.positive_number("max_seconds", max_seconds)
        self._forget()

    def _forget(self) -> None:
        self._rounds = Rounds(_FIRST_BATCH, self.every_n_steps)
        self._calls: dict[str, Call] | None = None
        self._counts: list[int] = []
        self._obstacle = ""
        self._decided = False

    @override
    def start(self, run: Run) -> None:
        self._forget()
        self._obstacle = self._rounds.obstacle(run)

    @override
    def before_batch(self, batch: Batch) -> None:
        self._calls = None
        if not (self._rounds.due(batch.step) and self._rounds.affordable):
            return
        self._counts = sample_counts(batch)
        self._obstacle = self._rounds.obstacle(batch.run) or (
            "" if self._counts else "the batch has no axis of several samples"
        )
        if not self._obstacle:
            modules = {name: module for name, module in batch.run.modules().items() if not isinstance(module, Metric)}
            self._rounds.note_hooks(batch)
            self._calls = batch.cleanup.enter_context(outermost_calls(hookable(modules)))

    @override
    def after_batch(self, batch: Batch) -> Iterable[Signal]:
        calls, self._calls = self._calls, None
        if calls is None:
            return ()
        with self._rounds.charging():
            return [_symptom(leak, batch.run) for leak in self._leaks(calls)]

    @override
    def sleeps_until(self) -> float:
        return self._rounds.sleeps_until()

    @override
    def progress(self) -> tuple[int, int]:
        return (0, 0) if self._decided else (self._rounds.batches, _FIRST_BATCH + 1)

    @override
    def skipped(self) -> str:
        return "" if self._decided else self._obstacle

    @override
    def memory(self) -> dict[str, Any]:
        return {"decided": self._decided}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._decided = memory["decided"]

    def _leaks(self, calls: dict[str, Call]) -> list[Leak]:
        budget = Budget(self.max_seconds)
        leaks = []
        self._obstacle = "no copy of a module gave one output for each sample"
        try:
            with plain_autograd():
                for name, call in calls.items():
                    for _, leak in search(name, call, self._counts, budget):
                        self._decided = True
                        if leak is not None and leak.kind != "deliberate":
                            leaks.append(leak)
        except OverBudget as limit:
            self._obstacle = str(limit)
        return leaks


def _symptom(leak: Leak, run: Run) -> Symptom:
    label, hint = _LABELS_AND_HINTS[leak.kind]
    own = user_frame(leak.stack)
    return Symptom(
        code=_CODE,
        severity="info" if leak.kind == "statistic" else "warning",
        message=f"in {'{subjects}' if leak.module else '`forward`'}, one sample's output depends on the other samples",
        subjects=[leak.module] if leak.module else [],
        # One of torch's layers that the step calls directly has no line of its own but where it is built.
        location=locate_stack(leak.stack) or definition_of(leak.module, {k: type(v) for k, v in run.modules().items()}),
        call=locate_frame(own) if own is not None and own is not leak.stack[0] else None,
        label=label.format(leak.operation),
        notes=["on a copy in eval mode, replacing one sample changed the outputs of others"],
        hint=hint,
    )
