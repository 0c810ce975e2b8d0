"""Whether, on a copy, one sample's output changes with another's input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.model import modules_of
from lightning_gradguard.evidence.rounds import RoundReader, Turn
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import watchable
from lightning_gradguard.probing.limits import Budget, Inconclusive, OverBudget
from lightning_gradguard.probing.mixing.outermost import MAX_CALLS, outermost_calls
from lightning_gradguard.probing.mixing.search import Unjudged, search
from lightning_gradguard.probing.mixing.trials import fetched
from lightning_gradguard.probing.sandbox import plain_autograd
from lightning_gradguard.probing.watching import obstacle as why_calls_are_unseen
from lightning_gradguard.tracing.mixing import Leak

# Copying so many takes seconds, which a run of a few steps should not pay.
_MANY_MODULES = 2000


@record
class MixingSettings:
    """The arguments of ``BatchMixing``."""

    every_n_steps: int | None
    max_seconds: float


@record
class MixingTrials:
    """The trials of one batch.

    Attributes:
        judged: The modules for which they gave an answer.
        leaks: Where samples meet in those.
        obstacle: Why there are none, or not all that there could be.
    """

    judged: Sequence[str] = ()
    leaks: Sequence[Leak] = ()
    obstacle: str = ""


class MixingReader(RoundReader):
    """``sample_counts`` says how many samples a batch may be read as having."""

    def __init__(
        self, module: nn.Module, sharded: bool, options: MixingSettings, sample_counts: Callable[[Any], list[int]]
    ) -> None:
        super().__init__(module, sharded)
        self._options, self._sample_counts = options, sample_counts
        self._calls: dict[str, Call] = {}
        self._counts: list[int] = []
        self._obstacle = ""
        self._impure: dict[str, str] = {}
        self._has_begun = self._postponed = False

    def begin_round(self, turn: Turn) -> None:
        self.watching = turn is not Turn.REDUCED or self._postponed
        unasked_first = not self._has_begun and self._options.every_n_steps is None
        self._has_begun, self._postponed = True, unasked_first and len(modules_of(self._module)) > _MANY_MODULES

    def begin_batch(self, data: Any, cleanup: ExitStack) -> None:
        self._counts = self._sample_counts(data)
        self._obstacle = self._why_not_watchable() or why_calls_are_unseen()
        self._obstacle = self._obstacle or "the batch has no axis of several samples" * (not self._counts)
        if self._postponed and not self._obstacle:
            self._obstacle = f"a model of over {_MANY_MODULES} modules is left for the second round"
        if not self._obstacle:
            modules = watchable(modules_of(self._module)).items()
            # Without a module that may not be copied, its parts are the outermost.
            pure = {name: each for name, each in modules if name not in self._impure and not isinstance(each, Metric)}
            self._calls = cleanup.enter_context(outermost_calls(pure))

    def take(self, step: int) -> MixingTrials:
        calls, self._calls, self.watching = self._calls, {}, False
        budget, obstacle = Budget(self._options.max_seconds), self._obstacle
        answers: list[tuple[str, Leak | Unjudged | None]] = []
        with plain_autograd():
            for name, call in fetched(calls, budget).items():
                try:
                    answers.extend(search(name, call, self._counts, budget))
                except OverBudget as limit:
                    obstacle = str(limit)
                except Inconclusive as refusal:
                    self._impure[name] = f"`{name or 'forward'}` was not probed, since {refusal}"
        self.wants_retry = not self._impure.keys().isdisjoint(calls)
        judged = [name for name, answer in answers if not isinstance(answer, Unjudged)]
        gaps = [
            obstacle,
            *(f"`{name}` was not probed, since it is a TorchScript module" for name in self._scripted()),
            *reversed(self._impure.values()),
            *(
                f"`{name or 'forward'}` was not judged, since {gap.reason}"
                for name, gap in answers
                if isinstance(gap, Unjudged)
            ),
            f"only the first {MAX_CALLS} modules that the step calls were tried" * (len(calls) >= MAX_CALLS),
            "no copy of a module gave one output for each sample" * (not judged),
        ]
        return MixingTrials(
            judged, [leak for _, leak in answers if isinstance(leak, Leak)], next(filter(None, gaps), "")
        )

    def _scripted(self) -> list[str]:
        return [name for name, each in modules_of(self._module).items() if isinstance(each, torch.jit.ScriptModule)]
