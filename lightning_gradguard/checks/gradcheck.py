"""Does each chosen backward compute the derivative of its forward?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from typing_extensions import override

from lightning_gradguard import settings
from lightning_gradguard.checks.base import Check
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.observe.observations import Batch, Run
from lightning_gradguard.probing.api import investigate, result_of
from lightning_gradguard.probing.capture import Capture
from lightning_gradguard.probing.limits import MAX_ELEMENTS, MAX_SECONDS, Budget
from lightning_gradguard.probing.verdicts import Judgement
from lightning_gradguard.signals import Recovery, Signal, Symptom

_CODE = "wrong-gradient"


class GradCheck(Check):
    """Compares the backward of chosen submodules with float64 finite differences, at their real inputs.

    Each module is probed in the first batch that calls it and then at the interval, on a copy. A compiled model runs
    those batches uncompiled.

    Args:
        modules: Names as in ``named_modules``, or globs over them such as ``"blocks.*.attn"``.
        every_n_steps: How often each module is probed.
        max_seconds: A probe that takes longer ends as inconclusive.
        max_elements: A probe of more weights and inputs than this, or with intermediate results of more than eight
            times as many, ends as inconclusive.

    Raises:
        ValueError: If a setting is out of range or, when training starts, an entry of ``modules`` matches nothing.

    Example::

        >>> from lightning.pytorch import Trainer
        >>> check = GradCheck(modules=["encoder", "blocks.*.attn"], every_n_steps=500)
        >>> trainer = Trainer(callbacks=[check])
    """

    codes = (_CODE,)

    def __init__(
        self,
        *,
        modules: str | Sequence[str] = (),
        every_n_steps: int = 1000,
        max_seconds: float = MAX_SECONDS,
        max_elements: int = MAX_ELEMENTS,
    ) -> None:
        super().__init__()
        self.modules = settings.strings("modules", modules)
        self.every_n_steps = settings.positive_int("every_n_steps", every_n_steps)
        self.max_seconds = settings.positive_number("max_seconds", max_seconds)
        self.max_elements = settings.positive_int("max_elements", max_elements)
        self._forget()

    def _forget(self) -> None:
        self._due_at: dict[str, int] = {}
        self._misses: dict[str, int] = {}
        self._culprits: dict[str, str] = {}
        self._captures: dict[str, Capture] = {}
        self._probed: set[str] = set()
        self._decided = False

    @override
    def start(self, run: Run) -> None:
        self._forget()
        names = [name for name in run.modules() if name]
        for pattern in self.modules:
            matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
            if not matches:
                nearest = settings.suggestion(pattern, names)
                raise settings.SettingError(f"`{pattern}` in `modules` matches no submodule{nearest}")
            self._due_at.update(dict.fromkeys(matches, 0))

    @override
    def before_batch(self, batch: Batch) -> None:
        self._captures = {}
        due = [name for name, step in self._due_at.items() if step <= batch.step]
        if not due:
            return
        batch.eager()
        modules = batch.run.modules()
        for name in due:
            if name in modules:
                capture = Capture(modules[name], self.max_elements, batch.size)
                self._captures[name] = batch.cleanup.enter_context(capture)
            else:
                self._postpone(name, batch.step)

    @override
    def after_batch(self, batch: Batch) -> Iterator[Signal]:
        captures, self._captures = self._captures, {}
        for name, capture in captures.items():
            if capture.call is None and not capture.obstacle:
                self._postpone(name, batch.step)
                if name not in self._probed:  # an earlier verdict says more than this one
                    reason = f"it was not called at step {batch.step}, and is tried again later"
                    yield ProbeResult(subject=name, verdict="inconclusive", reason=reason, seconds=0.0)
                continue
            self._misses.pop(name, None)
            self._probed.add(name)
            self._due_at[name] = (batch.step // self.every_n_steps + 1) * self.every_n_steps
            yield from self._probe(name, capture, batch.size)

    @override
    def skipped(self) -> str:
        if not self.modules:
            return "no `modules` are named"
        return "" if self._decided else "no probe reached a verdict"

    @override
    def memory(self) -> dict[str, Any]:
        return {"due_at": dict(self._due_at), "culprits": dict(self._culprits), "decided": self._decided}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        # The resumed run may name other modules.
        self._due_at.update({name: step for name, step in memory["due_at"].items() if name in self._due_at})
        self._culprits = dict(memory["culprits"])
        self._decided = memory["decided"]

    def _postpone(self, name: str, step: int) -> None:
        """Wait ever longer, since each try costs a compiled model a slow batch; odd waits meet alternating branches."""
        misses = self._misses[name] = self._misses.get(name, 0) + 1
        self._due_at[name] = step + min(2**misses - 1, self.every_n_steps)

    def _probe(self, name: str, capture: Capture, batch_size: int | None) -> Iterator[Signal]:
        budget = Budget(self.max_seconds, self.max_elements)
        if capture.call is None:
            judgement = Judgement("inconclusive", capture.obstacle)
        else:
            judgement = investigate(capture.call, budget, batch_size)
        if judgement.module:
            judgement = replace(judgement, module=f"{name}.{judgement.module}")
        yield result_of(name, judgement, budget.seconds)
        self._decided |= judgement.verdict != "inconclusive"
        if judgement.verdict == "failed":
            self._culprits[name] = judgement.module or name
            yield _symptom(self._culprits[name], judgement)
        elif judgement.verdict == "passed" and name in self._culprits:
            yield Recovery(_CODE, [self._culprits.pop(name)])


def _symptom(culprit: str, judgement: Judgement) -> Symptom:
    if judgement.function:
        label = f"the backward of `{judgement.function}` is not the derivative of its forward"
        action = "derive this backward again, and test it with `probe()`"
    else:
        label = "autograd does not see all that this forward does"
        action = "look for a write through `.data` or under `no_grad`, or for a hook on a tensor"
    return Symptom(
        code=_CODE,
        severity="error",
        message="the backward of {subjects} disagrees with finite differences",
        subjects=[culprit],
        location=judgement.location,
        label=label,
        notes=judgement.reason.split("; "),
        hint=f'{action}; if the difference is meant, add "{_CODE}:{culprit}" to `ignore`',
    )
